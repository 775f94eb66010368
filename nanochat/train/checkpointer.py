"""A run's checkpoints: writing them in the background, trying again, pruning, and finding one to resume."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from nanochat import checkpoint
from nanochat.checkpoint import Checkpoint, Damaged, Snapshot
from nanochat.config import AUTO, NEVER, Execution
from nanochat.device.context import RankContext
from nanochat.errors import Diverged, RunFailed, StoreUnavailable, UserError
from nanochat.model.probe import Prober
from nanochat.store import clock
from nanochat.store.attempt import Attempt
from nanochat.store.records import CheckpointMeta
from nanochat.store.storage import LocalStore, free_bytes, json_bytes, retry
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.state import Tensors, TrainState

KEEP = 2
SAVE_PATIENCE_S = 300  # for a save that must succeed: the last, or one before stopping
RESUME_PATIENCE_S, HURRIED_PATIENCE_S = 120, 10
KEPT_PATIENCE_S = LONGEST_RETRY_PAUSE_S = 60
RESERVE_FROM_BYTES = 2**29  # a larger state keeps the memory for its copy, since faulting it in would hold up the loop
UNSAVED_INTERVALS, LEAST_UNSAVED_MINUTES, USUAL_UNSAVED_MINUTES = 3, 1, 15

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank makes each call, and the first alone touches the store."""

    def __init__(
        self, context: RankContext, state: TrainState, open_writer: Callable[[Attempt], "CheckpointWriter"]
    ) -> None:
        self._state, self._ranks = state, context.ranks
        if writer := context.on_leader(open_writer):
            self.writer = writer

    def want(self) -> None:
        if self._ranks.leader:
            self.writer.wanted = True

    def due(self, must: bool) -> bool:
        """Whether to start a save now: one that `must` be made, is wanted, or has failed before."""
        return self._ranks.from_leader(self._ranks.leader and self.writer.due(self._state.step, must))

    def start(self, patience_s: float = 0) -> None:
        """Copy the state and return; the copy is written in the background."""
        tensors = self._state.tensors()
        if self._ranks.leader:
            self.writer.start(tensors, self._state.step, patience_s)

    def save_now(self, patience_s: float | None = None) -> None:
        """Return only once the present step is in the store."""
        with self._ranks.together():
            lacking = self._ranks.leader and self.writer.make_way_for(self._state.step)
        if self._ranks.from_leader(lacking):
            self.start(SAVE_PATIENCE_S if patience_s is None else patience_s)
            with self._ranks.together():
                self.wait(must_succeed=True)

    def wait(self, must_succeed: bool = False) -> None:
        if self._ranks.leader:
            self.writer.wait(must_succeed)


def _snapshots_for(tensors: Tensors) -> dict[str, Snapshot]:
    return {file: Snapshot(named) for file, named in tensors.items()}


class CheckpointWriter:
    def __init__(
        self,
        attempt: Attempt,
        tensors: Tensors,
        tokenizer: Tokenizer,
        meta: CheckpointMeta,
        execution: Execution,
        prober: Prober,
    ) -> None:
        self._attempt, self._execution, self._prober = attempt, execution, prober
        self._tokenizer_json = tokenizer.to_json()
        self._meta: CheckpointMeta = {"format": checkpoint.FORMAT, "run": attempt.run.name, **meta}
        self._meta["record"] = attempt.history().record
        large = sum(tensor.nbytes for named in tensors.values() for tensor in named.values()) >= RESERVE_FROM_BYTES
        self._reserved = _snapshots_for(tensors) if large else None
        self._writer, self._overtaken = ThreadPoolExecutor(2), threading.Event()
        self._writing: Future[None] | None = None
        self._spare = attempt.spare
        self._damaged: set[Checkpoint] = set()
        self._taken_step = attempt.history().first_step
        self._failures: list[float] = []  # when each save failed, since the last that did not
        self.saved_step = self._taken_step  # the first step needs no saving, as the seed or the parent gives it
        self.wanted = False  # a save, as soon as none is under way
        self._kept_every = attempt.history().kept_every()

    def resume(self, tensors: Tensors, fill_initial: Callable[[Tensors], int]) -> tuple[int, int]:
        """Fill the tensors from the newest checkpoint that verifies, or else as the job says.

        Returns the step, and how many steps the optimizer's moments had taken before step 0.
        """
        if not (step := retry(lambda: self._resume(tensors), RESUME_PATIENCE_S)):
            step, self._meta["earlier_steps"] = self.saved_step, retry(lambda: fill_initial(tensors), RESUME_PATIENCE_S)
        return step, self._meta["earlier_steps"]

    def _resume(self, tensors: Tensors) -> int:
        run = self._attempt.run
        found = checkpoint.list_checkpoints(run.store, run.folder) | checkpoint.list_checkpoints(
            self._spare, run.folder
        )
        for candidate in sorted(filter(found.get, found), key=lambda each: each.order, reverse=True):
            try:
                return self._load(candidate, tensors)
            except Damaged as error:
                log.warning("Passing over the damaged checkpoint %s: %s.", candidate.uri, error)
                self._damaged.add(candidate)
        if self._damaged:
            raise UserError(
                f"Every checkpoint of {run.name} is damaged. Restore one in {run.store.uri}/{run.folder}/checkpoints, "
                "or give another --run-name to train from step 0."
            )
        return 0

    def _load(self, source: Checkpoint, tensors: Tensors) -> int:
        meta = source.meta()
        source.tokenizer()
        weights_sha256, history = source.weights_sha256(), self._attempt.history()
        journalled = {event["folder"]: event["weights_sha256"] for event in history.events("checkpoint")}
        if journalled.get(source.folder, weights_sha256) != weights_sha256 or meta["step"] != source.order[1]:
            raise Damaged("it is not the checkpoint that the journal and its folder name")
        own, moved = self._meta["experiment"], ("data", "val_data")
        if changed := [
            key for key, value in meta["experiment"].items() if own.get(key, value) != value and key not in moved
        ]:
            raise Damaged(f"it belongs to a run with other settings ({', '.join(changed)})")
        if changed := [name for name, value in meta["data"].items() if self._meta["data"].get(name) != value]:
            raise UserError(
                f"The tokenizer or the packed rows are not those that {source.uri} was trained with "
                f"({', '.join(changed)} changed). Restore the data, or start a run under a new name."
            )
        weights = source.load_into(checkpoint.MODEL, tensors[checkpoint.MODEL])
        if not self._execution.mix_code and source.matches(partial(self._prober, weights)) is False:
            raise checkpoint.OtherCode(
                f"The model's mathematics have changed since {source.uri} was saved. {source.how_to_restore()} "
                "Or add --mix-code to go on with yours."
            )
        source.load_into(checkpoint.OPTIMIZER, tensors[checkpoint.OPTIMIZER])
        self._meta["earlier_steps"] = meta.get("earlier_steps", 0)
        if (last := history.latest("checkpoint")) and last["step"] > meta["step"]:
            log.warning(
                "%s is damaged or missing, so the steps since %d are trained again.", last["folder"], meta["step"]
            )
        if source.store is self._spare:
            self.wanted = True
        else:
            self._taken_step = self.saved_step = meta["step"]
        self._attempt.journal.append("resume", step=meta["step"], folder=source.folder, weights_sha256=weights_sha256)
        return int(meta["step"])

    def due(self, step: int, must: bool) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        self._limit_unsaved_work()
        if step == self._taken_step:
            return False
        if must or self._is_kept(step):
            return True
        if failures := self._failures:  # tried again at once, and then after pauses that double
            self.wanted |= time.monotonic() - failures[-1] >= min(failures[-1] - failures[0], LONGEST_RETRY_PAUSE_S)
        return self._writing is None and self.wanted  # these can wait for a slow store rather than hold up the loop

    def _is_kept(self, step: int) -> bool:
        return any(step % every == 0 for every in self._kept_every)

    def _limit_unsaved_work(self) -> None:
        limit, between = self._execution.max_unsaved_minutes, self._execution.save_minutes or NEVER
        if limit == AUTO:
            limit = max(UNSAVED_INTERVALS * between, LEAST_UNSAVED_MINUTES) if between > 0 else USUAL_UNSAVED_MINUTES
        # With few saves, the journal is the first to find the store away.
        away_s = time.monotonic() - since if (since := self._attempt.store_away_since) else 0
        failing_s = failures[-1] - failures[0] if (failures := self._failures) else 0
        if max(away_s, failing_s) > 60 * limit:
            self._attempt.stop.in_a_hurry = True
            self._attempt.stop.request(f"no save has reached the store for {limit:g} minutes (--max-unsaved-minutes)")

    def start(self, tensors: Tensors, step: int, patience_s: float) -> None:
        self.wait()
        self.wanted = False
        snapshots = self._reserved or _snapshots_for(tensors)
        for file, named in tensors.items():
            snapshots[file].take(named)
        self._taken_step = step
        patience_s = max(patience_s, KEPT_PATIENCE_S * self._is_kept(step))  # no later save can stand in for it
        self._writing = self._writer.submit(self._write, snapshots, step, patience_s, self._overtaken)

    def wait(self, must_succeed: bool = False) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except OSError as error:
            self._failures.append(time.monotonic())
            message = f"Step {self._taken_step} was not saved to {self._attempt.run.store.uri}: {error}"
            if not must_succeed:
                log.warning("%s. The save is tried again.", message)
            elif isinstance(error, StoreUnavailable):
                raise StoreUnavailable(message) from error
            else:
                raise RunFailed(f"{message}. Mend that, then run the same command to resume.") from error

    def make_way_for(self, step: int) -> bool:
        """Ends the save that is under way. Returns whether this step still needs one."""
        self._attempt.check_is_writer()
        may_give_way = self._taken_step != step and not self._is_kept(self._taken_step)
        if self._attempt.stop.reason and self._attempt.run.store.remote and may_give_way:
            self._overtaken.set()  # a notice leaves time for one save, so an older one gives way
            self._writing, self._overtaken = None, threading.Event()
        self.wait()
        return self.saved_step != step

    def _write(self, snapshots: dict[str, Snapshot], step: int, patience_s: float, overtaken: threading.Event) -> None:
        def check() -> None:
            if overtaken.is_set():  # and the snapshots may hold a later step by now
                raise CancelledError

        if not snapshots[checkpoint.MODEL].is_finite():
            raise Diverged.at("A weight is not finite", step)
        attempt, started = self._attempt, time.perf_counter()
        files: dict[str, bytes | memoryview] = {name: snapshot.file for name, snapshot in snapshots.items()}
        meta = self._meta | {"step": step}
        with suppress(Exception):  # a model that runs only on a GPU is known by its source instead
            meta["probe"] = self._prober(snapshots[checkpoint.MODEL].tensors)
        files |= {checkpoint.TOKENIZER: self._tokenizer_json, checkpoint.META: json_bytes(meta)}
        target = checkpoint.checkpoint_at(attempt.run.store, attempt.run.folder, attempt.number, step)

        size, keep_spare = sum(map(len, files.values())), cache(partial(self._write_spare, target, files, check))

        def write() -> str:
            check()
            attempt.keep_spare = keep_spare if target.store.remote else lambda: None
            try:
                self._make_room(target, size)
                # The journal goes before the manifest, since a resume never repeats the steps before its checkpoint.
                return target.write(files, attempt.flush, check)
            except OSError:
                if target.store.remote:
                    keep_spare()
                else:
                    target.delete()
                clock.beat()  # an outage has limits of its own
                raise
            finally:
                if not overtaken.is_set():
                    attempt.keep_spare = None

        def give_up() -> bool:
            return attempt.stop.in_a_hurry and time.perf_counter() - started > HURRIED_PATIENCE_S

        weights_sha256 = retry(write, patience_s, give_up)
        check()
        self.saved_step, self._failures = step, []
        attempt.journal.append(
            "checkpoint",
            step=step,
            folder=target.folder,
            weights_sha256=weights_sha256,
            bytes=size,
            seconds=round(time.perf_counter() - started, 3),
        )
        self._spare.delete("")
        try:
            self._prune(target, KEEP)
        except OSError as error:
            log.warning("Older checkpoints were not removed: %s", error)

    def _make_room(self, target: Checkpoint, size: int) -> None:
        if isinstance(target.store, LocalStore) and (self._failures or free_bytes(target.store.root) < size):
            self._prune(target, 1)
            if (free := free_bytes(target.store.root)) < size:
                raise OSError(f"a checkpoint needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")

    def _write_spare(self, target: Checkpoint, files: dict[str, bytes | memoryview], check: Callable[[], None]) -> None:
        spare = Checkpoint(self._spare, target.folder)
        try:
            spare.write(files, check=check)
            self._prune(spare, 1)
        except OSError as error:
            spare.delete()
            log.warning("No spare checkpoint could be written to the local disk either: %s", error)

    def _prune(self, newest: Checkpoint, keep: int) -> None:
        """Touches only what is older than `newest`, so never a later attempt's work."""
        found = checkpoint.list_checkpoints(newest.store, self._attempt.run.folder)
        whole = [each for each, committed in found.items() if committed and each not in self._damaged]
        kept = [each for each in whole if each.order <= newest.order][:keep]
        kept += {each.order[1]: each for each in reversed(whole) if self._is_kept(each.order[1])}.values()
        journalled = {event["folder"] for event in self._attempt.history().events("checkpoint")}
        for each in found:
            if each.order < newest.order and each not in kept and _is_understood(each, each.folder in journalled):
                each.delete()
        newest.store.abandon_uploads(newest.folder)  # of a first try that failed


def _is_understood(found: Checkpoint, was_saved: bool) -> bool:
    """Whether it is a checkpoint that this version can read, or a write of ours that never finished."""
    names = set(found.store.sizes(found.folder))
    if checkpoint.MANIFEST not in names:
        return not names or (not was_saved and names <= checkpoint.FILES)
    try:
        return names <= {checkpoint.MANIFEST, *found.files()}
    except (Damaged, UserError):
        return False
