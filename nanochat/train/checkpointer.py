"""Saves a run: copies its state between two steps, and writes the copy to the store while the training goes on.

After a preemption notice, the path is `Checkpointer.save_now`, and then the writer's methods in the order below:
`make_way_for`, `start`, `_write` in the background, and `wait`.
A spare is a copy on this machine's disk, written when a remote store fails.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from nanochat import checkpoint
from nanochat.checkpoint import Checkpoint, Contents, Snapshot
from nanochat.config import AUTO, NEVER, Execution
from nanochat.device.context import RankContext
from nanochat.errors import Diverged, RunFailed, StoreUnavailable
from nanochat.model.probe import Prober
from nanochat.stop import clock
from nanochat.store.attempt import Attempt
from nanochat.store.records import CheckpointMeta
from nanochat.store.storage import LocalStore, free_bytes, json_bytes, retry
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.resume import load_newest
from nanochat.train.step import Tensors, TrainState

KEEP = 2  # the newest checkpoints, besides those of --keep-every
RESERVE_FROM_BYTES = 2**29  # a larger state keeps the memory for its copy, since faulting it in would hold up the loop

# How long a store that is away is waited for.
SAVE_PATIENCE_S = 300  # by a save that must succeed: the last, or one before stopping
KEPT_PATIENCE_S = 60  # by one for --keep-every, since no later save can stand in for it
HURRIED_PATIENCE_S = 10  # by any save, once the budget or --max-unsaved-minutes has been passed
RESUME_PATIENCE_S = 120
LONGEST_RETRY_PAUSE_S = 60

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank makes each call, since the ranks share the optimizer's state. Only the leader has a writer."""

    def __init__(
        self, context: RankContext, state: TrainState, open_writer: Callable[[Attempt], "CheckpointWriter"]
    ) -> None:
        self._state, self._ranks = state, context.ranks
        if writer := context.on_leader(open_writer):
            self.writer = writer

    def save_now(self, patience_s: float | None = None) -> None:
        """Return only once the present step is in the store."""
        with self._ranks.together():
            is_unsaved = self._ranks.leader and self.writer.make_way_for(self._state.step)
        if self._ranks.from_leader(is_unsaved):
            self.start(SAVE_PATIENCE_S if patience_s is None else patience_s)
            with self._ranks.together():
                self.wait(must_succeed=True)

    def start(self, patience_s: float = 0) -> None:
        """Copy the state and return; the copy is written in the background."""
        tensors = self._state.tensors()
        if self._ranks.leader:
            self.writer.start(tensors, self._state.step, patience_s)

    def wait(self, must_succeed: bool = False) -> None:
        if self._ranks.leader:
            self.writer.wait(must_succeed)

    def want(self) -> None:
        if self._ranks.leader:
            self.writer.wanted = True

    def due(self, must: bool) -> bool:
        """Whether to start a save now: one that `must` be made, is wanted, or has failed before."""
        return self._ranks.from_leader(self._ranks.leader and self.writer.due(self._state.step, must))


class Cancellation(threading.Event):
    def check(self) -> None:
        if self.is_set():
            raise CancelledError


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
        self._attempt, self._run, self._history = attempt, attempt.run, attempt.history()
        self._execution, self._prober, self._tokenizer_json = execution, prober, tokenizer.to_json()
        self._meta = meta | {"format": checkpoint.FORMAT, "run": self._run.name, "record": self._history.record}
        size = sum(tensor.nbytes for named in tensors.values() for tensor in named.values())
        self._reserved = _snapshots_for(tensors) if size >= RESERVE_FROM_BYTES else None
        self._threads = ThreadPoolExecutor(2)  # since a save that was cancelled may still hold one
        self._writing: Future[None] | None = None
        self._cancellation = Cancellation()
        self._failures: list[float] = []  # when each save failed, since the last that did not
        self._damaged: list[Checkpoint] = []
        # The first step needs no saving, as the seed or the parent gives it.
        self._copied_step = self._saved_step = self._history.first_step
        self.wanted = False  # a save, as soon as none is under way

    def make_way_for(self, step: int) -> bool:
        """End the save that is under way. Returns whether this step still needs one."""
        self._attempt.check_is_writer()
        is_needless = self._copied_step != step and not self._history.keeps(self._copied_step)
        if is_needless and self._attempt.stop.reason and self._run.store.remote:
            self._cancellation.set()  # a notice leaves time for only one upload
            self._writing, self._cancellation = None, Cancellation()
        self.wait()
        return self._saved_step != step

    def start(self, tensors: Tensors, step: int, patience_s: float) -> None:
        self.wait()
        snapshots = self._reserved or _snapshots_for(tensors)
        for file, named in tensors.items():
            snapshots[file].take(named)
        self._copied_step, self.wanted = step, False
        if self._history.keeps(step):
            patience_s = max(patience_s, KEPT_PATIENCE_S)
        self._writing = self._threads.submit(self._write, snapshots, step, patience_s, self._cancellation)

    def _write(self, snapshots: dict[str, Snapshot], step: int, patience_s: float, cancellation: Cancellation) -> None:
        """Store the checkpoint, record it in the journal, and remove older ones."""
        attempt, started = self._attempt, time.perf_counter()
        target = checkpoint.checkpoint_at(self._run.store, self._run.folder, attempt.number, step)
        files = self._files(snapshots, step)
        size = sum(map(len, files.values()))
        keep_spare = cache(partial(self._write_spare, target, files, cancellation))  # once, however many tries fail

        def try_once() -> str:
            cancellation.check()
            attempt.keep_spare = keep_spare  # for the watchdog, should the store hang
            try:
                self._make_room(target, size)
                # The journal goes before the manifest, since a resume never repeats the steps before its checkpoint.
                return target.write(files, before_commit=attempt.flush, check=cancellation.check)
            except OSError:
                keep_spare()
                if not target.store.remote:
                    target.delete()
                clock.beat()  # an outage has limits of its own
                raise
            finally:
                if not cancellation.is_set():
                    attempt.keep_spare = None

        def give_up() -> bool:
            return attempt.stop.in_a_hurry and time.perf_counter() - started > HURRIED_PATIENCE_S

        weights_sha256 = retry(try_once, patience_s, give_up)
        cancellation.check()
        self._saved_step, self._failures = step, []
        seconds = round(time.perf_counter() - started, 3)
        attempt.journal.append(
            "checkpoint", step=step, folder=target.folder, weights_sha256=weights_sha256, bytes=size, seconds=seconds
        )
        attempt.spare.delete("")
        try:
            self._prune(target, KEEP)
        except OSError as error:
            log.warning("Older checkpoints were not removed: %s", error)

    def wait(self, must_succeed: bool = False) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except OSError as error:
            self._failures.append(time.monotonic())
            message = f"Step {self._copied_step} was not saved to {self._run.store.uri}: {error}"
            if not must_succeed:
                log.warning("%s. The save is tried again.", message)
            elif isinstance(error, StoreUnavailable):
                raise StoreUnavailable(message) from error
            else:
                raise RunFailed(f"{message}. Mend that, then run the same command to resume.") from error

    def due(self, step: int, must: bool) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        self._limit_unsaved_work()
        if step == self._copied_step:
            return False
        if must or self._history.keeps(step):
            return True
        if failures := self._failures:  # tried again at once, and then after pauses that double
            self.wanted |= time.monotonic() - failures[-1] >= min(failures[-1] - failures[0], LONGEST_RETRY_PAUSE_S)
        return self._writing is None and self.wanted  # these can wait for a slow store rather than hold up the loop

    def resume(self, tensors: Tensors, fill_initial: Callable[[Tensors], int]) -> tuple[int, int]:
        """Fill the tensors from the newest checkpoint that verifies, or else as the job says.

        Returns the step, and how many steps the optimizer's moments had taken before step 0.
        """
        prober = None if self._execution.mix_code else self._prober
        if found := retry(lambda: load_newest(self._attempt, tensors, self._meta, prober), RESUME_PATIENCE_S):
            step, earlier_steps, self._damaged = found.step, found.earlier_steps, found.passed_over
            self.wanted = found.is_spare  # which the store lacks
            if not found.is_spare:
                self._copied_step = self._saved_step = step
        else:
            step, earlier_steps = self._saved_step, retry(lambda: fill_initial(tensors), RESUME_PATIENCE_S)
        self._meta["earlier_steps"] = earlier_steps
        return step, earlier_steps

    def _files(self, snapshots: dict[str, Snapshot], step: int) -> Contents:
        weights, meta = snapshots[checkpoint.MODEL], self._meta | {"step": step}
        if not weights.is_finite():
            raise Diverged.at("A weight is not finite", step)
        with suppress(Exception):  # a model that runs only on a GPU is known by its source instead
            meta["probe"] = self._prober(weights.tensors)
        small = {checkpoint.TOKENIZER: self._tokenizer_json, checkpoint.META: json_bytes(meta)}
        return {**small, **{name: snapshot.file for name, snapshot in snapshots.items()}}

    def _limit_unsaved_work(self) -> None:
        limit, between = self._execution.max_unsaved_minutes, self._execution.save_minutes or NEVER
        if limit == AUTO:  # three saves' worth, and at least a minute; 15 minutes if no clock decides when to save
            limit = max(3 * between, 1) if between > 0 else 15
        # With few saves, the journal is the first to find the store away.
        away_s = time.monotonic() - since if (since := self._attempt.store_away_since) else 0
        failing_s = failures[-1] - failures[0] if (failures := self._failures) else 0
        if max(away_s, failing_s) > 60 * limit:
            self._attempt.stop.in_a_hurry = True
            self._attempt.stop.request(f"no save has reached the store for {limit:g} minutes (--max-unsaved-minutes)")

    def _make_room(self, target: Checkpoint, size: int) -> None:
        if isinstance(target.store, LocalStore) and (self._failures or free_bytes(target.store.root) < size):
            self._prune(target, 1)
            if (free := free_bytes(target.store.root)) < size:
                raise OSError(f"a checkpoint needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")

    def _write_spare(self, target: Checkpoint, files: Contents, cancellation: Cancellation) -> None:
        """What a remote store will not take goes to this machine's disk, where a resume finds it."""
        if not target.store.remote:
            return
        spare = Checkpoint(self._attempt.spare, target.folder)
        try:
            spare.write(files, check=cancellation.check)
            self._prune(spare, 1)
        except OSError as error:
            spare.delete()
            log.warning("No spare checkpoint could be written to the local disk either: %s", error)

    def _prune(self, newest: Checkpoint, keep: int) -> None:
        checkpoint.prune(newest, keep, self._run.folder, self._history, self._damaged)


def _snapshots_for(tensors: Tensors) -> dict[str, Snapshot]:
    return {file: Snapshot(named) for file, named in tensors.items()}
