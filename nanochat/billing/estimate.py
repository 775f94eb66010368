"""Projects a run's time and cost, from the store's own runs where it can."""

import math
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from costs.budget import Budget
from costs.estimate import EVAL_SHARE, PROJECTED_STEP_S, Speed, TextWork, Workload, estimate
from costs.prices import Offer
from costs.saving import PREEMPTIONS_PER_HOUR
from nanochat.billing.pricing import offers
from nanochat.config import AUTO, NEVER, Branch, Execution, Experiment, first_step, read_fields
from nanochat.data import shards
from nanochat.data.corpus import CorpusSplit
from nanochat.data.sources import Source, is_local
from nanochat.device.runtime import repays_compiling
from nanochat.evals.bpb import INTERIM_TOKENS
from nanochat.footprint import checkpoint_bytes
from nanochat.plan import make_plan
from nanochat.presets import PRESETS
from nanochat.results.summary import Summary, trained_attempts
from nanochat.text.tokenizer import TRAINING_CHARS

CORE_TOKENS_PER_EXAMPLE = 5.8e6 / 500  # distinct tokens over the 22 tasks, for each example allowed
CORE_EXAMPLES_IN_FULL = 5000  # roughly; the tasks differ in length
SPOT_HOURS_TO_TRUST = 5


def estimate_run(
    experiment: Experiment, execution: Execution, runs: list[Summary], count: int = 1, workers: int = 1
) -> dict[str, Any]:
    work = replace(workload(experiment, execution), runs=count, workers=min(workers, count))
    machines = [at_given_price(each, execution) for each in offers()]
    preemptions, basis = preemption_rate(execution, runs)
    rows = estimate(work, machines, measured_speeds(work, execution, runs), preemptions)
    budget = Budget(execution.max_dollars, execution.max_hours)
    return {
        "workload": asdict(work),
        "preemptions_per_hour": preemptions,
        "preemptions_basis": basis,
        "estimates": [row | {"over_budget": budget.passed(row["cost_usd"], row["wall_s"])} for row in rows],
    }


def at_given_price(offer: Offer, execution: Execution) -> Offer:
    price = execution.price_per_hour
    return offer if price is None else replace(offer, on_demand=price, spot=price, date="", source="--price-per-hour")


def measured_speeds(work: Workload, execution: Execution, runs: list[Summary]) -> list[Speed]:
    """Those of the runs that are most like this work come first."""
    flops = work.steps * work.batch_tokens * work.flops_per_token

    def took_another_path(run: Summary) -> bool:
        _, used = trained_attempts(run)[-1]
        compiles = repays_compiling(used["device"], flops) if execution.compile is None else execution.compile
        same_dtype = execution.dtype in ("auto", used["dtype"])
        return not (same_dtype and used["compile"] == compiles and used["fp8"] == bool(execution.fp8))

    def unlikeness(run: Summary) -> tuple[float, bool, float]:
        size = abs(math.log(run["plan"]["flops_per_token"] / work.flops_per_token))
        return round(size, 1), took_another_path(run), -run["created"]

    usable = [run for run in runs if run["attempts"] and run["attempts"][-1]["step_s"]]
    return [_speed(run, work, took_another_path(run), execution) for run in sorted(usable, key=unlikeness)]


def preemption_rate(execution: Execution, runs: list[Summary]) -> tuple[float, str]:
    """For each hour on spot, and where that figure comes from."""
    if execution.preemptions_per_hour is not None:
        return execution.preemptions_per_hour, "as given"
    spot = [attempt for run in runs for attempt in run["attempts"] if attempt["billing"]["market"] == "spot"]
    if (hours := sum(attempt["wall_s"] for attempt in spot) / 3600) < SPOT_HOURS_TO_TRUST:
        return PREEMPTIONS_PER_HOUR, "assumed"
    return sum(attempt["status"] == "interrupted" for attempt in spot) / hours, f"from your {hours:.0f} spot hours"


def workload(experiment: Experiment, execution: Execution, source: Source | None = None) -> Workload:
    plan = make_plan(experiment)
    text = _text_work(experiment, plan.tokens, source)  # a branch packs its parent's rows too
    plan = replace(plan, num_iterations=plan.num_iterations - first_step(experiment))

    def passes(every: int) -> int:
        return 0 if every == NEVER else math.ceil(plan.num_iterations / every)

    interim, limit = passes(execution.eval_every), execution.core_metric_max_per_task  # step 0 in, the last one out
    eval_tokens = interim and interim * min(experiment.eval_tokens, INTERIM_TOKENS) + experiment.eval_tokens
    eval_tokens += int(
        passes(execution.core_metric_every) * CORE_TOKENS_PER_EXAMPLE * (CORE_EXAMPLES_IN_FULL if limit < 0 else limit)
    )
    full = make_plan(replace(experiment, window_pattern="L")).flops_per_token
    minutes, step = execution.save_minutes, (plan.num_iterations, plan.total_batch_size, plan.flops_per_token)
    save_every_s = 1e9 if minutes == NEVER else minutes and 60 * minutes
    size = checkpoint_bytes(plan, 2 if execution.dtype in ("auto", "bfloat16") else 4)
    rows = (2 if experiment.vocab_size <= 2**16 else 4) * text.packed_tokens
    by_step = max(passes(execution.keep_every), passes(execution.save_every), 1) - 1
    projected = None
    if False not in (execution.kernels, execution.compile) and execution.dtype in ("auto", "bfloat16"):
        preset = "h100_d12_fast" if experiment.recipe == "fast" else "h100_d12"
        projected = _step_flops(preset) / PROJECTED_STEP_S[preset, bool(execution.fp8)]
    return Workload(*step, full, eval_tokens, save_every_s, size, rows, by_step, text, projected)


@cache
def _step_flops(preset: str) -> int:
    plan = make_plan(read_fields(Experiment, PRESETS[preset]))
    return plan.total_batch_size * plan.flops_per_token


def _text_work(experiment: Experiment, tokens: int, source: Source | None) -> TextWork:
    """Text that has not been listed is taken to be as much as the run needs."""
    data, given = experiment.data, experiment.num_data_shards
    if data in shards.NAMED_SETS:
        count: float = max(shards.shards_for(tokens), shards.TOKENIZER_SHARDS) if given == AUTO else given
    elif source and isinstance(source.train, shards.Shards):
        count = sum(file.size for file in source.train.files) / shards.SHARD_BYTES
    else:
        count = min(tokens / shards.TOKENS_PER_SHARD, math.inf if given == AUTO else given)
    size = (count + (data in shards.NAMED_SETS)) * shards.SHARD_BYTES  # with a named set's validation shard
    chars = count * shards.SHARD_CHARS
    if source and isinstance(source.train, CorpusSplit):
        size = chars = source.train.corpus.size
    tokenizer_chars = 0 if isinstance(experiment, Branch) else min(chars, TRAINING_CHARS)
    download = 0 if is_local(data) else size
    return TextWork(download, data.startswith("s3://"), tokenizer_chars, tokens + experiment.eval_tokens)


def _speed(run: Summary, work: Workload, other_path: bool, execution: Execution) -> Speed:
    (attempt, used), plan = trained_attempts(run)[-1], run["plan"]
    token_s, parts = attempt["step_s"] / plan["total_batch_size"], attempt["parts_s"]
    caveats = ", another size" if plan["flops_per_token"] != work.flops_per_token else ""
    caveats += ", another precision or compile setting" if other_path else ""
    price = attempt["billing"]["price_per_hour"] if execution.price_per_hour is None else execution.price_per_hour
    return Speed(
        hardware=used["hardware"],
        gpus=used["processes"],
        flops_per_s=plan["flops_per_token"] / token_s,
        basis=f"your run {run['name']}{caveats}",
        flops_per_token=plan["flops_per_token"],
        eval_share=min(attempt["eval_token_s"] / token_s, 1) if attempt["eval_token_s"] else EVAL_SHARE,
        setup_s=parts["setup"],
        compile_s=parts["compile"],
        save_s=parts["checkpointing"],
        price_per_hour=price and price * attempt["billing"]["nodes"],
    )
