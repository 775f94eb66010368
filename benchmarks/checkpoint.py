"""Times saves of a real d12 state: python benchmarks/checkpoint.py s3://BUCKET/PREFIX"""

import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

from nanochat.config import Execution, Experiment
from nanochat.device.context import RankContext
from nanochat.device.runtime import choose_runtime
from nanochat.model.probe import Prober
from nanochat.plan import make_plan
from nanochat.stop import Stop
from nanochat.store.attempt import Attempt, attempt_info
from nanochat.store.locations import open_store
from nanochat.store.run import Run
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.checkpointer import Checkpointer, CheckpointWriter
from nanochat.train.setup import new_state


def resident_gb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e9


def main(location: str) -> None:
    execution, stop = Execution(dtype="bfloat16", compile=False), Stop()
    state, _ = new_state(Experiment(), make_plan(Experiment()), choose_runtime(execution, 0))
    for tensor in state.optimizer.tensors().values():
        tensor.normal_()
    run = Run(open_store(location, for_writing=True), f"benchmark-{uuid.uuid4().hex}")
    run.create(experiment={}, plan={})
    attempt, samples = Attempt(run, stop, attempt_info(time.time(), execution)), [resident_gb()]

    def sample_memory() -> None:
        while True:
            samples.append(resident_gb())
            time.sleep(0.02)

    threading.Thread(target=sample_memory, daemon=True).start()
    tokenizer = Tokenizer([bytes([byte]) for byte in range(256)])
    checkpointer = Checkpointer(
        RankContext(attempt.stop, attempt.run.store, attempt),
        state,
        lambda _: CheckpointWriter(attempt, state.tensors(), tokenizer, {}, execution, Prober(state.model, 0)),
    )
    with stop.on_signals():
        for in_flight in (False, True) * 3:
            state.step += 1
            began = time.perf_counter()
            checkpointer.start()
            held = time.perf_counter() - began
            if not in_flight:
                checkpointer.wait()
            state.step += 1
            began = time.perf_counter()
            signal.raise_signal(signal.SIGTERM)
            checkpointer.save_now()
            stop.forget()
            case = "just after a periodic save began" if in_flight else "with no save in flight"
            print(
                f"periodic save held the loop {held:.2f} s; stop to durable {time.perf_counter() - began:.1f} s {case}"
            )
    size = next(event["bytes"] for event in attempt.journal.events if event["type"] == "checkpoint")
    print(f"state {size / 1e9:.2f} GB; saving added {max(samples) - samples[0]:.2f} GB of memory at most")
    run.store.delete(run.folder)


if __name__ == "__main__":
    main(sys.argv[1])
