"""Compiles a whole training step for an H100, counts its bytes and FLOPs, and projects its time. It needs no GPU.

    python benchmarks/whole_step.py --preset h100_d12 [--fp8] [--kernels 0] [--json]

It takes `train`'s flags, and runs the real evaluation and `train_step` on fake tensors, so it shows no numbers and
measures nothing. It fails on a graph break, a recompilation, a host sync, or a kernel that cannot launch.
"""

import argparse
import json
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import counting
import lowering
import numpy as np
import torch
from counting import Counting, Work
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from nanochat.cli.flags import parse_settings
from nanochat.config import AUTO, Execution, Experiment
from nanochat.data.loader import Loader
from nanochat.device.runtime import configure_compiler
from nanochat.errors import UserError
from nanochat.model import attention, sampled_softmax
from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT
from nanochat.model.kernels.choice import CHUNKED, FUSIONS, LOSS, Kernels, definition
from nanochat.model.kernels.matching import matches
from nanochat.optim import Optimizer
from nanochat.plan import make_plan, model_config, rates_at
from nanochat.train.passes import Passes
from nanochat.train.step import TrainState, train_step

CPU, META = torch.device("cpu"), torch.device("meta")


class Compiler:
    """A backend for torch.compile. What it returns computes nothing, and notes the work that it stands for."""

    def __init__(self, mode: Counting) -> None:
        self._mode, self.graphs, self.binaries = mode, list[str](), dict[str, Any]()

    def __call__(self, graph: Any, inputs: list[Any]) -> Any:
        region = torch._guards.TracingContext.get_traced_code()[0].co_qualname  # type: ignore[index]
        return compile_fx.compile_fx(graph, inputs, partial(self._compile, region))

    def launch(self, binary: Any, arguments: dict[str, Any]) -> None:
        self.binaries[binary.hash] = binary
        self._mode.launch(binary, arguments)

    def _compile(
        self,
        region: str,
        graph: Any,
        inputs: list[Any],
        is_backward: bool = False,
        is_inference: bool = False,
        **_: Any,
    ) -> Any:
        self.graphs.append(name := region + " backward" * is_backward)
        nodes, binaries = lowering.lower(graph, inputs, is_backward, is_inference)
        self.binaries |= {each.hash: each for each in binaries}
        works, outputs = self._mode.scheduled(name, nodes), graph.graph.output_node().args[0]
        places = {node: index for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        layouts = [x and (tuple(x.meta["val"].shape), x.meta["val"].stride(), x.meta["val"].dtype) for x in outputs]
        if (context := torch._guards.TracingContext.try_get()) and context.output_strides is not None:
            context.output_strides.extend(layout and layout[1] for layout in layouts)

        def run(*args: Any) -> list[Any]:
            self._mode.works += works
            fresh = [x and torch.empty_strided(x[0], x[1], dtype=x[2]) for x in layouts]
            return [args[places[node]] if node in places else new for node, new in zip(outputs, fresh, strict=True)]

        return make_boxed_func(run)


def tuned_model(experiment: Experiment, execution: Execution, mode: Counting) -> GPT:
    """As on an H100 where every kernel that matches the model has won its trial."""
    config, fused = model_config(experiment), execution.kernels is not False
    name = "flex" if execution.attention == "flex" else "torch-flash"  # which is called as FlashAttention 3 is
    stand_ins = {
        path: kernel if fused else CHUNKED
        for kernel in (FUSIONS if fused else [LOSS])
        for match in matches(config, torch.bfloat16, *FUSIONS[kernel], partial(definition, kernel))
        for path in match.modules
        if not match.problem
    }
    with META:
        model = GPT(config).place(META, torch.bfloat16, sdpa)
    fill_with_fakes(model, mode)
    configure_compiler()
    model.use_fp8(bool(execution.fp8))
    patch.object(attention, "cudnn", attention.torch_flash).start()  # a CPU build cannot trace it
    Kernels(name, stand_ins, compile=True).install(model)
    return model


def fill_with_fakes(model: GPT, mode: Counting) -> None:
    with mode:
        for module in model.modules():
            for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(x.shape, dtype=x.dtype)
                setattr(module, name, torch.nn.Parameter(fake) if isinstance(x, torch.nn.Parameter) else fake)


def count(experiment: Experiment, execution: Execution) -> dict[str, Any]:
    mode, plan, config = Counting(), make_plan(experiment), model_config(experiment)
    compiler, rows = Compiler(mode), plan.total_batch_size // config.context
    lowering.pretend_to_have_an_h100()
    lowering.compile_launches_for(90, compiler.launch)
    patch.dict("nanochat.model.loss.CHUNK_LOGITS", cpu=2**29).start()
    patch("torch.compile", partial(torch.compile, backend=compiler)).start()
    model = tuned_model(experiment, execution, mode)

    loader, phases, problems = Loader(np.zeros((rows, config.context + 1), int), rows, CPU), [], list[str]()
    shares = sampled_softmax.SHARES if plan.sampled_head_flops else {1.0: 1.0}
    with mode:
        optimizer = Optimizer(model, experiment, plan.batch_lr_scale)
        model.compile_regions()
        optimizer.compile()
        state = TrainState(model, optimizer, Passes(model, execution.device_batch_size), True)
        inputs, targets = (torch.empty(rows, config.context, dtype=torch.long) for _ in range(2))

        def step(share: float) -> list[Work]:
            samples = loader.samples(0, share, config.vocab_size)
            mode.works, mode.on = counting.attention(config, rows, -(-rows // state.passes.rows)), True
            train_step(state, inputs, targets, rates_at(state.step, experiment, plan), samples)
            works, mode.works, mode.on = mode.works, [], False
            with torch.no_grad():
                model.token_losses(model(inputs[: state.passes.rows]), targets[: state.passes.rows])
            return works

        try:
            step(next(iter(shares.values())))
            at_first = len(compiler.graphs)
            phases = [(end - start, shares[end], step(shares[end])) for start, end in pairwise([0, *shares])]
            problems += [f"a recompilation of {name}" for name in compiler.graphs[at_first:]]
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            problems.append(f"a host sync in {error.func}")

    problems += [f"a graph break: {reason.splitlines()[0]}" for reason in counters["graph_break"]]
    binaries = compiler.binaries.values()
    problems += [f"{each.name} cannot launch" for each in binaries if not lowering.can_launch(each)]
    mean, largest = defaultdict[str, float](float), defaultdict[str, float](float)
    for weight, _, works in phases:
        for key, value in counting.totals(works).items():
            mean[key] += weight * value
        for work in works:
            largest[f"{work.part} {work.name}"] += weight * work.bytes / 1e9 * (work.part in ("other", "ours"))
    return _rounded(mean) | {
        "by_vocabulary_share": {share: _rounded(counting.totals(works)) for _, share, works in phases},
        "largest_gb": _rounded({key: gb for key, gb in Counter(largest).most_common() if gb >= 0.3}),
        "graphs": len(compiler.graphs),
        "binaries": len(binaries),
        "problems": problems,
    }


def _rounded(figures: Any) -> dict[str, Any]:
    return {key: round(value, 3) for key, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    arguments, flags = parser.parse_known_args()
    warnings.simplefilter("ignore")
    try:
        experiment, execution = parse_settings(flags)
        if execution.attention not in ("auto", "flex", "torch-flash") or execution.device_batch_size == AUTO:
            raise UserError("Give --attention flex or torch-flash, and a number as --device-batch-size.")
        result = count(experiment, execution)
    except UserError as error:
        parser.error(str(error))
    if arguments.json:
        print(json.dumps(result))
    elif "projected_step_s" in result:
        for name, gb in result["largest_gb"].items():
            print(f"{gb:7.1f} GB  {name}")
        for part in ("products", "attention", "ours", "other"):
            print(f"{part:<10}{result.get(f'{part}_gb', 0):7.0f} GB {1000 * result.get(f'{part}_s', 0):5.0f} ms")
        print(", ".join(f"{result[f'{name}_tflop']:.0f} TFLOP in {name}" for name in counting.FLOPS_PER_S))
        print(f"The mean step projects to {result['projected_step_s']:.3f} s. That is not a measurement.")
    sys.exit("\n".join(f"error: {problem}" for problem in result["problems"]) or 0)


if __name__ == "__main__":
    main()
