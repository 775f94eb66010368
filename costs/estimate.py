"""Projected time and dollars of a run that has not happened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from costs.ledger import CONTROLLER_IDLE_S, Overheads, dollars, total
from costs.prices import Offer, is_card
from costs.saving import CRASHES_PER_HOUR, NOTICE_S, USUAL_INTERVAL_S, Saving
from costs.transfer import NOT_METERED, route

# The community's d12 baseline, not reproduced by us: dense bf16 peak, and MFU with and without short windows.
# On the A100 only full windows were published.
PUBLISHED = {"H100": (989e12, {True: 0.419, False: 0.463}), "A100": (312e12, {False: 0.59})}
# The mean step on one H100 with FlashAttention 3, by preset and FP8, as benchmarks/whole_step.py projects it.
PROJECTED_STEP_S = {
    ("h100_d12", False): 0.804,
    ("h100_d12", True): 0.677,
    ("h100_d12_fast", False): 0.745,
    ("h100_d12_fast", True): 0.637,
}
UNMEASURED = "no GPU run has been measured"
# Assumptions, wherever the user has measured nothing.
VM_SETUP_S, COMPILE_S, SAVE_S = 300.0, 90.0, 15.0
WARM_START_S = 15.0  # from one run to the next on the same machine
DOWNLOAD_BYTES_PER_S = {"vm": 1e8, "own": 2e7}
TOKENIZER_CHARS_PER_S = {"vm": 25e6, "own": 10e6}  # the second is near what two cores measured
PACKED_TOKENS_PER_S = {"vm": 8e6, "own": 3e6}
MANY_GPU_EFFICIENCY = 0.9
EVAL_SHARE = 1 / 3  # of a training token's time: no backward pass
COMPILE_CACHE_BYTES = 5e7
ALIKE_WITHIN = 4  # times the FLOPs a token; a model further off says little of this one's speed


@dataclass(frozen=True)
class TextWork:
    """What a new machine has to do before it has its rows."""

    download_bytes: float = 0.0
    from_s3: bool = False  # which charges for that download
    tokenizer_chars: float = 0.0
    packed_tokens: float = 0.0
    stored_bytes: float = 0.0  # of rows that it fetches from the store


@dataclass(frozen=True)
class Workload:
    steps: int
    batch_tokens: int
    flops_per_token: int
    full_flops_per_token: int  # if every layer saw the whole context
    eval_tokens: int  # in all passes
    save_every_s: float | None  # None for the cheapest
    checkpoint_bytes: float = 0.0
    rows_bytes: float = 0.0
    saves_by_step: int = 0  # before the last
    text: TextWork = TextWork()
    projected_flops_per_s: float | None = None  # on one H100, if the projection covers these settings
    overheads: Overheads = field(default_factory=Overheads)
    runs: int = 1  # like this one,
    workers: int = 1  # shared among so many machines


@dataclass(frozen=True)
class Speed:
    hardware: str
    gpus: int
    flops_per_s: float
    basis: str
    flops_per_token: int = 0  # of the model that was measured
    eval_share: float = EVAL_SHARE
    setup_s: float = VM_SETUP_S
    compile_s: float = COMPILE_S
    save_s: float = SAVE_S
    price_per_hour: float | None = None


def published_speed(gpu: str, gpus: int, work: Workload) -> Speed | None:
    if (card := gpu.removesuffix("-80GB")) not in PUBLISHED:
        return None
    peak, mfus = PUBLISHED[card]
    windowed = work.flops_per_token < work.full_flops_per_token
    mfu = mfus.get(windowed, mfus[False])
    speed = Speed(gpu, 1, peak * mfu, f"published d12 MFU of {mfu:.1%}")
    if windowed not in mfus:  # credit the windows with no saving
        speed = replace(speed, flops_per_s=speed.flops_per_s * work.flops_per_token / work.full_flops_per_token)
    return _on_gpus(speed, gpus)


def projected_speed(gpu: str, gpus: int, work: Workload) -> Speed | None:
    if gpu.removesuffix("-80GB") != "H100" or not work.projected_flops_per_s:
        return None
    return _on_gpus(Speed(gpu, 1, work.projected_flops_per_s, f"projected; {UNMEASURED}"), gpus)


def project(
    work: Workload, speed: Speed, price: float | None, preemptions_per_hour: float, cloud: str | None = None
) -> dict[str, Any]:
    """The expected bill. With a cloud, for a managed job there whose store is in S3."""
    token_s, way = work.flops_per_token / speed.flops_per_s, route(cloud)
    saving = Saving(work.checkpoint_bytes, way, price, preemptions_per_hour, NOTICE_S.get(str(cloud), 0))
    training_s = work.steps * work.batch_tokens * token_s
    every_s = work.save_every_s or (saving.interval_s if cloud else USUAL_INTERVAL_S)
    saves = max(math.ceil(training_s / every_s - (1 if work.save_every_s else 1.5)), 0)  # before the last
    if work.saves_by_step > saves:
        saves, every_s = work.saves_by_step, training_s / (work.saves_by_step + 1)
    text, where = work.text, "vm" if cloud else "own"
    packing_s, tokenizer_s = (
        text.packed_tokens / PACKED_TOKENS_PER_S[where],
        text.tokenizer_chars / TOKENIZER_CHARS_PER_S[where],
    )
    rows_s = text.download_bytes / DOWNLOAD_BYTES_PER_S[where] + packing_s + text.stored_bytes / way.bytes_per_s
    rows_fetched = text.stored_bytes + text.download_bytes * text.from_s3
    runs = work.runs / work.workers  # on one machine
    parts = {
        "setup": speed.setup_s,
        "data": tokenizer_s + rows_s,
        "compile": max(speed.compile_s - tokenizer_s - rows_s, 0.0),  # it goes on beside the data
        "training": runs * training_s,
        "evaluation": runs * work.eval_tokens * token_s * speed.eval_share,
        "checkpointing": runs * (speed.save_s + saves * saving.pause_s),
    }

    # What a new machine must make again, and what it fetches instead. The tokenizer is always shared.
    shared, fetched_again, compile_s = 0.0, rows_fetched, speed.compile_s
    if packing_s and way.worth_sharing(work.rows_bytes, packing_s, price):
        shared, fetched_again, rows_s = work.rows_bytes, work.rows_bytes, work.rows_bytes / way.bytes_per_s
    if way.worth_sharing(COMPILE_CACHE_BYTES, compile_s, price):
        shared, fetched_again, compile_s = shared + COMPILE_CACHE_BYTES, fetched_again + COMPILE_CACHE_BYTES, 0.0
    restart_s = speed.setup_s + max(rows_s, compile_s)

    # A stretch between saves is begun again after each loss, and a start-up after any interruption.
    loss_rate = saving.losses_per_hour / 3600 if cloud else 0.0
    rate = (preemptions_per_hour + CRASHES_PER_HOUR) / 3600 if cloud else 0.0
    stretches = [every_s] * saves + [training_s - saves * every_s]
    redone_s = runs * sum(_with_retries(each, loss_rate) - each for each in stretches)
    start_s = parts["setup"] + parts["data"] + parts["compile"]
    parts["setup"] += max(runs - 1, 0) * WARM_START_S
    restarts = rate * (sum(parts.values()) - start_s + redone_s)
    parts["lost"] = redone_s + _with_retries(start_s, rate) - start_s + restarts * _with_retries(restart_s, rate)

    noticed = restarts * (1 - CRASHES_PER_HOUR / 3600 / rate) if saving.notice_s else 0.0
    resumes = noticed * saving.fits_notice
    resumes += (restarts - resumes) * (1 - stretches[0] / training_s)  # in the first stretch there is no checkpoint
    sent = (runs * (1 + saves) + noticed) * work.checkpoint_bytes + shared
    fetched = rows_fetched + restarts * fetched_again + resumes * work.checkpoint_bytes
    transfer_usd = way.dollars(work.workers * sent, work.workers * fetched)

    parts = {name: work.workers * seconds for name, seconds in parts.items()}
    machine_s = sum(parts.values())
    wall_s = machine_s / work.workers * (math.ceil(runs) / runs)
    overheads = Overheads(0, 0) if cloud in NOT_METERED else work.overheads
    controller_usd = (wall_s + CONTROLLER_IDLE_S) / 3600 * overheads.controller_per_hour
    disk_usd = machine_s / 3600 * overheads.disk_per_hour
    return {
        "step_s": round(work.batch_tokens * token_s, 12),
        "wall_s": wall_s,
        "cost_usd": total([dollars(machine_s, price), transfer_usd or 0.0, disk_usd, controller_usd]),
        "transfer_usd": transfer_usd,
        "transfer_gb": work.workers * (sent + fetched) / 1e9 if cloud else 0.0,
        "transfer_source": way.source,
        "disk_usd": disk_usd,
        "controller_usd": controller_usd,
        "price_per_hour": price,
        "lost_usd": dollars(parts["lost"], price),
        "save_minutes": every_s / 60,
        "save_fits_notice": saving.fits_notice,
        "parts_s": parts,  # over all machines
        "basis": speed.basis,
    }


def _with_retries(seconds: float, rate: float) -> float:
    """The expected time to get through so many seconds unbroken, when breaks come at this rate."""
    return math.expm1(min(rate * seconds, 30)) / rate if rate else seconds


def estimate(
    work: Workload, offers: Sequence[Offer], measured: Sequence[Speed], preemptions_per_hour: float
) -> list[dict[str, Any]]:
    """A row for each kind of machine and market, in its cheapest region, and for each machine that was measured."""
    rows: list[dict[str, Any]] = []
    for market in ("spot", "on-demand"):
        priced = sorted(
            (each for each in offers if each.price(market) is not None), key=lambda each: each.price(market) or 0
        )
        cheapest = {offer.key: offer for offer in reversed(priced)}
        rows += filter(None, (quote(work, each, market, measured, preemptions_per_hour) for each in cheapest.values()))
    for hardware, gpus in dict.fromkeys((speed.hardware, speed.gpus) for speed in measured):
        speed = next(each for each in measured if (each.hardware, each.gpus) == (hardware, gpus))
        where = {"cloud": "yours", "gpu": hardware, "gpus": gpus, "market": "as measured", "price_source": "that run's"}
        rows.append(where | project(work, speed, speed.price_per_hour, 0))
    return sorted(rows, key=lambda row: (row["cost_usd"] is None, row["cost_usd"] or 0, row["wall_s"]))


def quote(
    work: Workload, offer: Offer, market: str, measured: Sequence[Speed], preemptions_per_hour: float
) -> dict[str, Any] | None:
    """None if no price or no speed is known. `measured` has the most apt first."""
    assumed = projected_speed(offer.gpu, offer.gpus, work) or published_speed(offer.gpu, offer.gpus, work)
    own = [each for each in measured if is_card(offer.gpu, each.hardware)]
    if assumed:
        own = [each for each in own if 1 / ALIKE_WITHIN <= each.flops_per_token / work.flops_per_token <= ALIKE_WITHIN]
    speed = _on_gpus(min(own, key=lambda each: each.gpus != offer.gpus), offer.gpus) if own else assumed
    if not speed or offer.price(market) is None:
        return None
    where = {name: getattr(offer, name) for name in ("cloud", "region", "instance_type", "gpu", "gpus")}
    on_vm = replace(speed, setup_s=max(speed.setup_s, VM_SETUP_S), compile_s=max(speed.compile_s, COMPILE_S))
    bill = project(work, on_vm, offer.price(market), preemptions_per_hour * (market == "spot"), offer.cloud)
    return where | {"market": market, "price_source": offer.dated_source} | bill


def _on_gpus(speed: Speed, gpus: int) -> Speed:
    if gpus == speed.gpus:
        return speed
    factor = gpus / speed.gpus * (MANY_GPU_EFFICIENCY if gpus > speed.gpus else 1)
    return replace(
        speed,
        gpus=gpus,
        flops_per_s=speed.flops_per_s * factor,
        basis=f"{speed.basis}, scaled from {speed.gpus} GPU(s)",
    )
