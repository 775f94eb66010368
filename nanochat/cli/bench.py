"""Measure a training step on this machine; downloads nothing."""

import argparse
import itertools
from collections.abc import Mapping
from typing import Any

from nanochat.cli.flags import add_settings, add_switch, read_settings, whole_number
from nanochat.config import Execution, Experiment, user_path
from nanochat.device.processes import hand_over_if_many
from nanochat.errors import UserError
from nanochat.results.figures import figure
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=whole_number, default=10, metavar="N", help="steps to time (default: 10)")
    parser.add_argument("--profile", nargs="?", const="trace.json", metavar="FILE", help="write a trace of one step")
    add_switch(parser, "--variants", "also time other kernels, and FP8 against bf16 (default: on)", default=True)
    add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    experiment, execution = read_settings(arguments)
    if arguments.steps < 1:
        raise UserError("--steps must be at least 1.")
    if arguments.profile and not user_path(arguments.profile).parent.is_dir():
        raise UserError(f"The folder of --profile {arguments.profile} does not exist. Create it.")
    hand_over_if_many(arguments.argv, execution, arguments.stop)
    return _measure(arguments, experiment, execution, terminal)


def _measure(
    arguments: argparse.Namespace, experiment: Experiment, execution: Execution, terminal: Terminal
) -> dict[str, Any]:
    from nanochat.device.ranks import joined
    from nanochat.footprint import check_memory
    from nanochat.hardware.bench import VARIED, Bench, matmul_ceiling
    from nanochat.plan import make_plan
    from nanochat.train.job import runtime_for

    with joined(execution.device) as ranks:
        plan = make_plan(experiment)
        runtime = runtime_for(experiment, plan, execution, ranks)
        if execution.check_fit:
            check_memory(experiment, plan, runtime)
        ceiling = sum(ranks.gather(matmul_ceiling(runtime.device, runtime.dtype)))
        bench = Bench(experiment, plan, runtime)
        terminal.say(f"model      depth {experiment.depth}, {plan.total_batch_size:,} tokens a step")
        terminal.on_event({"type": "runtime", **bench.choices})
        result = bench.measure(arguments.steps)
        later = sum(ranks.gather(matmul_ceiling(runtime.device, runtime.dtype)))
        ceiling = max(ceiling, later)  # shared machines drift
        result |= {"matmul_ceiling_flops": ceiling, "ceiling_share": result["flops_per_sec"] / ceiling}
        result |= {"split_s": bench.split(min(arguments.steps, 3)), "runtime": bench.choices}
        if arguments.profile:
            bench.profile(user_path(arguments.profile))
            terminal.say(f"Wrote {arguments.profile}; open it in Perfetto or chrome://tracing.")
        chosen = {key: bench.choices.get(key) for key in VARIED} | {"tok_per_sec": result["tok_per_sec"]}
        _print(result, terminal)  # before the variants, each of which compiles again
        result["variants"] = []
        for each in itertools.chain([chosen], bench.variants(min(arguments.steps, 3)) if arguments.variants else []):
            result["variants"].append(each)
            speed = each.get("problem") or f"{each['tok_per_sec']:,.0f} tok/s"
            terminal.say(
                f"{each['attention']:<36} FP8 {'on ' if each['fp8'] else 'off'}  {speed}; fused: {each['kernels']}"
            )
        return result


def _print(result: dict[str, Any], terminal: Terminal) -> None:
    split = result["split_s"]
    terminal.fields(
        {
            "ceiling": f"{result['matmul_ceiling_flops'] / 1e12:,.3f} TFLOP/s on large products",
            "speed": f"{result['tok_per_sec']:,.0f} tok/s, {result['step_s']:.3f} s a step",
            "share": f"{result['ceiling_share']:.1%} of the ceiling; MFU {figure(result['mfu'], '.1%', 'unknown')}",
            "memory": f"{result['peak_memory_gb']:.2f} GB at the peak",
            "warm-up": f"{result['warmup_s']:.1f} s",
            "split": ", ".join(f"{part} {seconds / sum(split.values()):.0%}" for part, seconds in split.items()),
        }
    )
    terminal.say("")
    terminal.trials(result["runtime"])
    terminal.say("\nWhole steps:")
