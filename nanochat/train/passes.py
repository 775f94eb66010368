"""A step's forward and backward passes, in micro-batches that fit the device."""

import gc
import itertools
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from nanochat.data.loader import Samples
from nanochat.errors import RunFailed, is_out_of_memory
from nanochat.model.gpt import GPT
from nanochat.optim import Lap, no_lap
from nanochat.stop import clock
from nanochat.train.randomness import training

T = TypeVar("T")
Result = tuple[Tensor, Any]  # a pass's loss, and the gradient of any n-gram rows that it read
log = logging.getLogger(__name__)


def forward_and_backward(
    model: GPT, inputs: Tensor, targets: Tensor, weight: Tensor, lap: Lap = no_lap, samples: Samples = None
) -> Result:
    """One micro-batch. It adds to the gradients."""
    hidden = model(inputs)
    if samples:  # sampled softmax: neighbouring rows share a part of the vocabulary
        chunks = [list(rows) for _, rows in itertools.groupby(samples, id)]
        parts = zip(*(x.split(list(map(len, chunks))) for x in (hidden, targets)), chunks, strict=True)
        loss = torch.stack([model.summed_loss(h, t, chunk[0]) for h, t, chunk in parts]).sum()
    else:
        loss = model.summed_loss(hidden, targets)
    lap("forward")
    loss.backward(weight)
    lap("backward")
    read = model.ngrams.last_read if model.ngrams else None
    return loss.detach(), None if read is None else read.grad


def micro_batch_rows(rows: int, device_batch_size: int) -> int:
    """The most even split that stays within the device batch."""
    return math.ceil(rows / math.ceil(rows / device_batch_size)) if rows else 1


class Passes:
    def __init__(self, model: GPT, rows: int, cuda_graphs: bool = False, seed: tuple[int, ...] = ()) -> None:
        self.model, self.rows, self._cuda_graphs, self._seed = model, rows, cuda_graphs, seed
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        self.ngram_grads: Tensor | None = None  # of what each position has read, (B, T, tables, columns)
        self.after_compile_error: Callable[[Exception], bool] = lambda error: False  # True to try again

    def accumulate(
        self, inputs: Tensor, targets: Tensor, weight: Tensor, lap: Lap = no_lap, samples: Samples = None, step: int = 0
    ) -> Tensor:
        """Set the gradients to those of `weight` times the summed loss, and return that sum unweighted."""
        if (ngrams := self.model.ngrams) and (self.ngram_grads is None or len(self.ngram_grads) != len(inputs)):
            self.ngram_grads = ngrams.weight.new_empty(*inputs.shape, *ngrams.weight.shape[::2])

        def with_rows(rows: int) -> Tensor:
            if grads := [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]:
                torch._foreach_zero_(grads)
            total, size = torch.zeros((), device=self.model.device), micro_batch_rows(len(inputs), rows)
            for own in (slice(start, start + size) for start in range(0, len(inputs), size)):
                batch = inputs[own], targets[own], weight
                graph = self._graph_for(*batch) if self._cuda_graphs else None  # first, since recording draws numbers
                with training(self.model, *self._seed, step, own.start):
                    if graph:
                        loss, read = graph(*batch)
                    else:
                        loss, read = forward_and_backward(self.model, *batch, lap, samples and samples[own])
                total += loss
                if self.ngram_grads is not None:
                    self.ngram_grads[own] = read
                clock.beat()
            return total

        return self.fitted(with_rows)

    def fitted(self, work: Callable[[int], T]) -> T:
        """Do work that can be started again, halving its rows for good each time that memory runs out."""
        while True:
            try:
                return work(self.rows)
            except Exception as error:
                compiling = isinstance(error, torch._dynamo.exc.TorchDynamoException) and not is_out_of_memory(error)
                if compiling and self.after_compile_error(error):
                    continue
                if not is_out_of_memory(error):
                    raise
            if self.rows == 1:
                raise RunFailed("Not even one row fits in memory. Use a larger GPU, or lower --depth or --max-seq-len.")
            message = "A device batch of %d does not fit. Going on with %d; each step keeps its rows."
            log.warning(message, self.rows, self.rows // 2)
            self.rows //= 2
            self.forget_graphs()
            gc.collect()  # out here, where the error no longer holds on to the activations
            torch.cuda.empty_cache()

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def _graph_for(self, inputs: Tensor, targets: Tensor, weight: Tensor) -> "_Graph":
        if (key := (len(inputs), self.model.fp8)) not in self._graphs:
            with training(self.model, 0):
                self._graphs[key] = _Graph(partial(forward_and_backward, self.model), inputs, targets, weight)
        return self._graphs[key]


class _Graph:
    """One pass, recorded as a CUDA graph. It adds into the gradients, which therefore must never move."""

    def __init__(self, run: Callable[..., Result], inputs: Tensor, targets: Tensor, weight: Tensor) -> None:
        self._arguments = inputs.clone(), targets.clone(), torch.zeros_like(weight)  # so that warming up adds nothing
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                run(*self._arguments)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._result = run(*self._arguments)

    def __call__(self, *arguments: Tensor) -> Result:
        for fixed, argument in zip(self._arguments, arguments, strict=True):
            fixed.copy_(argument)
        self._graph.replay()
        return self._result
