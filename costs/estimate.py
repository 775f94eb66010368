"""Projected time and dollars of a run that has not happened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from costs.ledger import dollars
from costs.prices import Offer, is_card

# The community's d12 baseline, not reproduced by us: dense bf16 peak, and MFU with and without short windows.
# On the A100 only full windows were published.
PUBLISHED = {"H100": (989e12, {True: 0.419, False: 0.463}), "A100": (312e12, {False: 0.59})}
# Assumptions, wherever the user has measured nothing.
VM_SETUP_S, COMPILE_S, SAVE_S = 300.0, 90.0, 15.0
PACKED_TOKENS_PER_S = {"vm": 8e6, "own": 3e6}
MANY_GPU_EFFICIENCY = 0.9
EVAL_SHARE = 1 / 3  # of a training token's time: no backward pass
PREEMPTIONS_PER_HOUR = 0.2
ALIKE_WITHIN = 4  # times the FLOPs a token; a model further off says little of this one's speed


@dataclass(frozen=True)
class Workload:
    steps: int
    batch_tokens: int
    flops_per_token: int
    full_flops_per_token: int  # if every layer saw the whole context
    eval_tokens: int  # in all passes
    save_every_s: float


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


def project(
    work: Workload, speed: Speed, price: float | None, preemptions_per_hour: float, machine: str = "vm"
) -> dict[str, Any]:
    token_s = work.flops_per_token / speed.flops_per_s
    parts = {
        "setup": speed.setup_s,
        "data": work.steps * work.batch_tokens / PACKED_TOKENS_PER_S[machine],
        "compile": speed.compile_s,
        "training": work.steps * work.batch_tokens * token_s,
        "evaluation": work.eval_tokens * token_s * speed.eval_share,
        "checkpointing": speed.save_s,
    }
    # Each preemption costs a new machine and, if it comes without notice, half a save interval.
    each_s = speed.setup_s + min(work.save_every_s, parts["training"]) / 2
    parts["lost"] = sum(parts.values()) / 3600 * preemptions_per_hour * each_s
    wall_s = sum(parts.values())
    figures = {"step_s": work.batch_tokens * token_s, "wall_s": wall_s, "cost_usd": dollars(wall_s, price)}
    return figures | {
        "price_per_hour": price,
        "lost_usd": dollars(parts["lost"], price),
        "parts_s": parts,
        "basis": speed.basis,
    }


def estimate(
    work: Workload, offers: Sequence[Offer], measured: Sequence[Speed], preemptions_per_hour: float
) -> list[dict[str, Any]]:
    """A row for each offer and market, and for each machine that was measured. `measured` has the most apt first."""
    rows = [*_offered(work, offers, measured, preemptions_per_hour)]
    for hardware, gpus in dict.fromkeys((speed.hardware, speed.gpus) for speed in measured):
        speed = next(each for each in measured if (each.hardware, each.gpus) == (hardware, gpus))
        where = {"cloud": "yours", "gpu": hardware, "gpus": gpus, "market": "as measured", "price_source": "that run's"}
        rows.append(where | project(work, speed, speed.price_per_hour, 0, "own"))
    return sorted(rows, key=lambda row: (row["cost_usd"] is None, row["cost_usd"] or 0, row["wall_s"]))


def _offered(
    work: Workload, offers: Sequence[Offer], measured: Sequence[Speed], preemptions: float
) -> Iterator[dict[str, Any]]:
    for offer in offers:
        published = published_speed(offer.gpu, offer.gpus, work)
        own = [each for each in measured if is_card(offer.gpu, each.hardware)]
        if published:
            own = [
                each for each in own if 1 / ALIKE_WITHIN <= each.flops_per_token / work.flops_per_token <= ALIKE_WITHIN
            ]
        speed = _on_gpus(min(own, key=lambda each: each.gpus != offer.gpus), offer.gpus) if own else published
        for market, price in (("spot", offer.spot), ("on-demand", offer.on_demand)):
            if speed and price is not None:
                where = {
                    "cloud": offer.cloud,
                    "gpu": offer.gpu,
                    "gpus": offer.gpus,
                    "market": market,
                    "price_source": offer.source,
                }
                on_vm = replace(speed, setup_s=max(speed.setup_s, VM_SETUP_S))
                yield where | project(work, on_vm, price, preemptions if market == "spot" else 0)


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
