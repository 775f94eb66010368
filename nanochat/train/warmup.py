"""Kernel trials and compilation, in a worker process, while this one fetches and packs the data."""

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import torch

from nanochat.config import NEVER, Experiment
from nanochat.data.loader import host_rows, inputs_and_targets
from nanochat.device.compile_cache import CompileCache
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import Runtime
from nanochat.errors import Interrupted
from nanochat.model.kernels.choice import Kernels, choose_kernels
from nanochat.model.kernels.trial import Trials
from nanochat.model.kernels.worker import Worker, WorkerFailed, unfinished
from nanochat.plan import Plan, model_config, rates_at
from nanochat.stop import Stop
from nanochat.store.storage import Store
from nanochat.train.job import Job
from nanochat.train.setup import new_state, rows_per_pass

WARM_VARIABLE = "NANOCHAT_WARM"  # set by a worker once this process has trained, and so compiled, a run like this

log = logging.getLogger(__name__)


class Warmup:
    """Each machine's first rank does the work, since a machine's ranks share their GPU type and one cache folder."""

    def __init__(self, job: Job, shared: Store | None) -> None:
        self._job, self._local_rank = job, int(os.environ.get("LOCAL_RANK", "0"))
        self._worker, self._data_ready = Worker(), threading.Event()
        self._chosen: Future[Kernels | None] = Future()
        self.cache = CompileCache(shared, job.runtime, asdict(model_config(job.experiment)))
        self.cache.activate()
        if self._local_rank == 0:
            rows = rows_per_pass(job.experiment, job.plan, job.runtime)
            # Not a daemon: Python aborts if it exits while such a thread is inside torch.
            threading.Thread(target=self._work, args=(rows,)).start()
        else:
            self._chosen.set_result(None)

    def kernels(self, stop: Stop) -> Kernels:
        """Wait for the trials, but not for the compiling: what the worker has not got to, the first step compiles."""
        ranks = self._job.runtime.ranks
        with ranks.together(patient=True), stop.interruptible():
            self._data_ready.set()
            chosen = self._chosen.result()
            self._worker.close(patient=True)
        kernels = ranks.gather(chosen)[ranks.rank - self._local_rank]
        assert kernels is not None
        return kernels

    def close(self) -> None:
        self._worker.close()

    def _work(self, rows: int) -> None:
        job = self._job
        try:
            self.cache.fetch()
            kernels = choose_kernels(Trials(model_config(job.experiment), job.runtime, rows, self._worker))
        except BaseException as error:
            self._chosen.set_exception(error)
            return
        self._chosen.set_result(kernels)
        is_warm = WARM_VARIABLE in os.environ
        if job.runtime.compile and not (is_warm or self._data_ready.is_set()):
            alone = replace(job.runtime, ranks=Ranks(), device_batch_size=rows, cuda_graphs=False)
            parts = job.execution.eval_every != NEVER, job.runtime.ranks.size == 1
            with suppress(Interrupted, WorkerFailed):  # cut short, or a fault that training will meet and report itself
                self._worker.call(rehearse, job.experiment, job.plan, alone, kernels, *parts)
                log.info("The model was compiled while the data was being prepared.")


def rehearse(
    experiment: Experiment, plan: Plan, runtime: Runtime, kernels: Kernels, evaluation: bool, optimizer: bool
) -> None:
    """Run what training will, once, for the sake of the compile cache. Several ranks compile their own optimizers."""
    torch._dynamo.on_compile_start(lambda _: unfinished.acquire())  # type: ignore[arg-type]
    torch._dynamo.on_compile_end(lambda _: unfinished.release())
    state, _ = new_state(experiment, plan, runtime, kernels)
    rows = host_rows(np.zeros((state.passes.rows, experiment.max_seq_len + 1)), runtime.device)
    inputs, targets = inputs_and_targets(rows, runtime.device)
    state.passes.accumulate(inputs, targets, torch.ones((), device=runtime.device))
    if evaluation:
        with torch.no_grad():
            state.model.token_losses(state.model(inputs), targets)
    if optimizer:
        state.optimizer.step(0, rates_at(0, experiment, plan))
