"""Times the very step that `train` runs, on random tokens."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanochat.config import ATTENTION_KERNELS, Execution, Experiment
from nanochat.data.loader import Loader
from nanochat.device.ranks import joined
from nanochat.device.runtime import Runtime, fp8_obstacle, peak_memory_bytes, synchronize
from nanochat.errors import first_line
from nanochat.footprint import check_memory
from nanochat.model.kernels.choice import obstacle
from nanochat.optim import Lap, no_lap
from nanochat.plan import Plan, make_plan, rates_at
from nanochat.results.tables import figure
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import runtime_for
from nanochat.train.setup import new_state, settle_fp8
from nanochat.train.step import train_step
from nanochat.train.trainer import collector_off

WARMUP_STEPS = 2
CEILING_S = 0.5  # for each size of product
RING_STEPS = 8  # of distinct batches
PARTS = ("data", "forward", "backward", "communication", "optimizer")
VARIED = ("attention", "kernels", "fp8")
MATMUL_SIDES = {"cuda": (4096, 8192), "mps": (2048, 4096), "cpu": (1024, 2048)}


def run_bench(
    experiment: Experiment, execution: Execution, terminal: Terminal, steps: int, profile: Path | None, variants: bool
) -> dict[str, Any]:
    with joined(execution.device) as ranks:
        plan = make_plan(experiment)
        runtime = runtime_for(experiment, plan, execution, ranks)
        if execution.check_fit:
            check_memory(experiment, plan, runtime)
        ceiling, bench = matmul_ceiling(runtime), Bench(experiment, plan, runtime)
        terminal.say(f"model      depth {experiment.depth}, {plan.total_batch_size:,} tokens a step")
        terminal.on_event({"type": "runtime", **bench.choices})
        result = bench.measure(steps)
        ceiling = max(ceiling, matmul_ceiling(runtime))  # shared machines drift
        result |= {"matmul_ceiling_flops": ceiling, "ceiling_share": result["flops_per_sec"] / ceiling}
        result |= {"split_s": bench.split(min(steps, 3)), "runtime": bench.choices, "variants": []}
        if profile:
            bench.profile(profile)
            terminal.say(f"Wrote {profile}; open it in Perfetto or chrome://tracing.")
        _print(result, terminal)  # before the variants, each of which compiles again
        chosen = {key: bench.choices.get(key) for key in VARIED} | {"tok_per_sec": result["tok_per_sec"]}
        for each in itertools.chain([chosen], bench.variants(min(steps, 3)) if variants else []):
            result["variants"].append(each)
            fp8, speed = "on" if each["fp8"] else "off", each.get("problem") or f"{each['tok_per_sec']:,.0f} tok/s"
            terminal.say(f"{each['attention']:<36} FP8 {fp8:<3}  {speed}; fused: {each['kernels']}")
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


def matmul_ceiling(runtime: Runtime) -> float:
    """FLOP/s that the devices together sustain on large square products."""
    device, dtype, best = runtime.device, runtime.dtype, 0.0
    for side in MATMUL_SIDES[device.type]:
        a, b, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
        torch.mm(a, b, out=out)
        synchronize(device)
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < CEILING_S:
            torch.mm(a, b, out=out)
            synchronize(device)
            count += 1
        best = max(best, count * 2 * side**3 / (time.perf_counter() - began))
    return sum(runtime.ranks.gather(best))


class Bench:
    def __init__(self, experiment: Experiment, plan: Plan, runtime: Runtime) -> None:
        self._experiment, self._plan, self._runtime = experiment, plan, runtime
        self._state, self.choices = new_state(experiment, plan, runtime)
        settle_fp8(self._state, self.choices, experiment, plan)
        rows = plan.total_batch_size // experiment.max_seq_len
        shape = (RING_STEPS * rows, experiment.max_seq_len + 1)
        tokens = (experiment.vocab_size ** np.random.default_rng(0).random(shape)).astype(np.uint32) - 1  # Zipf's law
        self._loader = Loader(tokens, rows, runtime.device, runtime.ranks)

    def measure(self, steps: int) -> dict[str, Any]:
        began = time.perf_counter()
        self._seconds(WARMUP_STEPS)
        warmup_s, seconds = time.perf_counter() - began, statistics.median(self._seconds(steps))
        tok_per_sec = self._plan.total_batch_size / seconds
        flops, peak = tok_per_sec * self._flops_per_token, self.choices["peak_flops"]
        return {
            "tok_per_sec": tok_per_sec,
            "step_s": seconds,
            "flops_per_sec": flops,
            "mfu": peak and flops / peak,
            "warmup_s": warmup_s,
            "micro_batch_rows": self._state.passes.rows,
            "peak_memory_gb": peak_memory_bytes(self._runtime.device) / 1e9,
        }

    def split(self, steps: int) -> dict[str, float]:
        """Seconds a step in each part. Waiting for the device after each makes their sum exceed a real step."""
        totals, last = defaultdict[str, float](float), time.perf_counter()

        def lap(part: str) -> None:
            nonlocal last
            synchronize(self._runtime.device)
            totals[part] += (now := time.perf_counter()) - last
            last = now

        self._seconds(steps, lap)
        return {part: totals[part] / steps for part in PARTS}

    def profile(self, path: Path) -> None:
        with torch.profiler.profile() as profiler:
            self._seconds(1)
        if self._runtime.ranks.leader:
            profiler.export_chrome_trace(str(path))

    def variants(self, steps: int) -> Iterator[dict[str, Any]]:
        """Whole steps with each later attention kernel in the order, with nothing fused, and with FP8 switched."""
        state, runtime = self._state, self._runtime
        chosen, fp8, batch_rows = runtime.ranks.from_leader(state.kernels), state.model.fp8, state.passes.rows
        later = ATTENTION_KERNELS[ATTENTION_KERNELS.index(chosen.attention) + 1 :]
        cases = [(replace(chosen, attention=name), fp8) for name in later if not obstacle(name, runtime)]
        if chosen.unfused() != chosen:
            cases.append((chosen.unfused(), fp8))
        if not fp8_obstacle(runtime.device, runtime.dtype):
            cases.append((chosen, not fp8))
        for case in cases:
            state.passes.rows, used = batch_rows, case[0].describe() | {"fp8": case[1]}
            try:
                state.use(*case)
                outcome = {"tok_per_sec": self.measure(steps)["tok_per_sec"]}
            except Exception as error:  # a finding, which must not cost the others
                outcome = {"tok_per_sec": None, "problem": first_line(error)}
            yield {key: used.get(key) for key in VARIED} | outcome
        state.use(chosen, fp8)

    def _seconds(self, steps: int, lap: Lap = no_lap) -> list[float]:
        times, state = [], self._state
        with collector_off():
            for _ in range(steps):
                began = time.perf_counter()
                rates = rates_at(state.step % self._plan.num_iterations, self._experiment, self._plan)
                samples = self._loader.samples(state.step % RING_STEPS, rates.vocab_share, self._experiment.vocab_size)
                train_step(state, *self._loader.batch(state.step % RING_STEPS), rates, samples, lap)
                self._flops_per_token = self._plan.flops_per_token_at(rates)
                synchronize(self._runtime.device)
                times.append(time.perf_counter() - began)
        return times
