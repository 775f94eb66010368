"""A run's checkpoints: when to save, saving in the background, pruning, and resuming."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from nanochat import checkpoint
from nanochat.attempt import Attempt
from nanochat.checkpoint import Checkpoint, Damaged, Snapshot
from nanochat.config import NEVER, Execution
from nanochat.errors import RunFailed, UserError
from nanochat.storage import json_bytes
from nanochat.tokenizer import Tokenizer
from nanochat.train.meter import Diverged
from nanochat.train.state import TrainState

KEEP = 2

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        attempt: Attempt,
        state: TrainState,
        tokenizer: Tokenizer,
        meta: dict[str, Any],
        execution: Execution,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._attempt, self._state, self._execution, self._clock = attempt, state, execution, clock
        self._tokenizer_json = tokenizer.to_json()
        self._meta = {"format": checkpoint.FORMAT, "model": asdict(state.model.config), **meta}
        self._snapshots = {name: Snapshot(tensors) for name, tensors in state.tensors().items()}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._damaged: set[Checkpoint] = set()
        self._taken_step, self._taken_at = 0, clock()
        self.saved_step = 0  # in the store; step 0 needs no saving, as the seed gives it

    def resume(self) -> None:
        """Load the newest checkpoint that verifies, if there is any."""
        run = self._attempt.run
        for candidate, committed in checkpoint.list_checkpoints(run.store, run.folder).items():
            if committed:
                try:
                    return self._load(candidate)
                except Damaged as error:
                    log.warning("Passing over the damaged checkpoint %s: %s.", candidate.uri, error)
                    self._damaged.add(candidate)
        if self._damaged:
            raise UserError(
                f"Every checkpoint of {run.name} is damaged. Restore one, or remove "
                f"{run.store.uri}/{run.folder}/checkpoints to train again from step 0."
            )

    def _load(self, source: Checkpoint) -> None:
        meta = source.meta()
        source.tokenizer()
        if changed := [name for name, value in meta["data"].items() if self._meta["data"].get(name) != value]:
            raise UserError(
                f"The tokenizer or the packed rows are not those that {source.uri} was trained with "
                f"({', '.join(changed)} changed). Restore the data, or start a run under a new name."
            )
        for name, tensors in self._state.tensors().items():
            source.load_into(name, tensors)
        self._state.step = self._taken_step = self.saved_step = meta["step"]
        weights_sha256 = source.files()[checkpoint.MODEL]["sha256"]
        self._attempt.journal.append("resume", step=meta["step"], folder=source.folder, weights_sha256=weights_sha256)

    def due(self) -> bool:
        step, every, minutes = self._state.step, self._execution.save_every, self._execution.save_minutes
        if self._writing and self._writing.done():
            self.wait()
        if step == self._taken_step:
            return False
        if every != NEVER and step % every == 0:
            return True
        by_clock = minutes != NEVER and self._clock() - self._taken_at >= 60 * minutes
        # Unlike --save-every, these can wait for a slow store rather than hold up the loop.
        return self._writing is None and (by_clock or self._attempt.stop.save_wanted.is_set())

    def start(self) -> None:
        """Copy the state and return; the copy is written in the background."""
        self.wait()
        self._attempt.stop.save_wanted.clear()
        for name, tensors in self._state.tensors().items():
            self._snapshots[name].take(tensors)
        self._taken_step, self._taken_at = self._state.step, self._clock()
        self._writing = self._writer.submit(self._write, self._state.step)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except OSError as error:
            log.warning("The checkpoint of step %d was not saved: %s", self._taken_step, error)

    def save_now(self) -> None:
        """Return only once the present step is in the store."""
        self.wait()
        if self.saved_step != self._state.step:
            self.start()
            self.wait()
        if self.saved_step != self._state.step:
            raise RunFailed(
                f"Step {self._state.step} could not be saved to {self._attempt.run.store.uri}. "
                f"Mend the store, then run the same command to resume from step {self.saved_step}."
            )

    def _write(self, step: int) -> None:
        if not self._snapshots[checkpoint.MODEL].is_finite():
            raise Diverged("A weight", step)
        attempt, started = self._attempt, time.perf_counter()
        files: dict[str, bytes | memoryview] = {name: snapshot.file for name, snapshot in self._snapshots.items()}
        files |= {checkpoint.TOKENIZER: self._tokenizer_json, checkpoint.META: json_bytes({**self._meta, "step": step})}
        target = checkpoint.checkpoint_at(attempt.run.store, attempt.run.folder, attempt.number, step)
        # The journal goes first, since a resume never repeats the steps before its checkpoint.
        weights_sha256 = target.write(files, before_commit=attempt.flush)
        self.saved_step = step
        attempt.journal.append(
            "checkpoint",
            step=step,
            folder=target.folder,
            weights_sha256=weights_sha256,
            bytes=sum(map(len, files.values())),
            seconds=round(time.perf_counter() - started, 3),
        )
        self._prune(target)

    def _prune(self, newest: Checkpoint) -> None:
        found = checkpoint.list_checkpoints(newest.store, self._attempt.run.folder)
        whole = [each for each, committed in found.items() if committed and each not in self._damaged]
        kept = [each for each in whole if each.order <= newest.order][:KEEP]
        for each in found:
            if each.order < newest.order and each not in kept:
                each.store.delete(each.folder)
