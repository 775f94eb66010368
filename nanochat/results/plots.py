"""Plots, as PNG bytes."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from nanochat.results.compare import Group, costs_from_scratch, why_unusable
from nanochat.results.scaling import Law, point_of
from nanochat.results.series import Point
from nanochat.results.summary import Summary

_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}
MOST_LABELS = 20


@rc_context(_STYLE)
def curves(points: Sequence[Point]) -> bytes:
    series = {
        name: {point.step: point.value for point in points if point.name == name}
        for name in ("loss", "val_bpb", "cost_usd", "wall_s")
    }
    spent = "cost_usd" if series["cost_usd"] else "wall_s"
    steps = [step for step in series["val_bpb"] if step in series[spent]]
    figure = Figure((10, 3), layout="constrained")
    loss, by_step, by_spend = figure.subplots(1, 3)
    loss.plot(list(series["loss"]), list(series["loss"].values()), linewidth=0.8)
    by_step.plot(list(series["val_bpb"]), list(series["val_bpb"].values()), marker="o")
    by_spend.plot([series[spent][step] for step in steps], [series["val_bpb"][step] for step in steps], marker="o")
    loss.set(xlabel="step", ylabel="training loss")
    by_step.set(xlabel="step", ylabel="val_bpb")
    by_spend.set(xlabel="dollars" if spent == "cost_usd" else "seconds", ylabel="val_bpb")
    by_spend.locator_params(axis="x", nbins=5)
    return _png(figure)


@rc_context(_STYLE)
def frontier(points: Sequence[tuple[float, float, Group]]) -> bytes:
    """Takes the result of `compare.priced`."""
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    for mean_cost, mean_bpb, group in points:
        bpb, is_named = group["val_bpb"], len(points) <= MOST_LABELS or group["on_frontier"]
        label = f"{group['label'][:60]} ({group['verdict']})" if is_named else None
        bars = axes.errorbar(mean_cost, mean_bpb, bpb["interval"], None, "o", capsize=3, label=label)
        axes.scatter(costs_from_scratch(group), bpb["values"], 8, color=bars.lines[0].get_color(), alpha=0.5)
    best = sorted((cost, bpb) for cost, bpb, group in points if group["on_frontier"])
    axes.step(*zip(*best, strict=True), where="post", color="lightgray", linewidth=7, label="frontier", zorder=0)
    axes.set(xlabel="dollars a run, less data and compilation", title="Means with 95% intervals; dots are seeds")
    axes.set_ylabel("final val_bpb")
    axes.locator_params(axis="x", nbins=6)
    figure.legend(frameon=False, loc="outside right upper")
    return _png(figure)


@rc_context(_STYLE)
def scaling(
    law: Law, runs: Sequence[Summary], sizes: dict[int, int], target: float | None, chosen: tuple[float, float]
) -> bytes:
    """`sizes` has the scaling parameters of each depth to draw, and `chosen` is a run's tokens and val_bpb."""
    figure = Figure((8, 4.5), layout="constrained")
    axes, seen = figure.subplots(), [chosen[0], *(point_of(run)[1] for run in runs)]
    tokens = np.geomspace(min(seen) / 1.3, max(seen) * 2, 40)
    for depth, size in sorted(sizes.items()):
        low, middle, high = zip(*(law.predict(size, each) for each in tokens), strict=True)
        own = [point_of(run) for run in runs if run["experiment"]["depth"] == depth]
        (line,) = axes.plot(tokens, middle, "-" if own else "--", label=f"depth {depth}")
        axes.fill_between(tokens, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.scatter([each[1] for each in own], [each[2] for each in own], color=line.get_color())
    if target:
        axes.axhline(target, color="gray", linestyle=":", label="target")
    axes.scatter(*chosen, s=150, c="black", marker="*", label="recommended" if target else "your settings", zorder=3)
    axes.set(xscale="log", xlabel="tokens", ylabel="final val_bpb", title="The fit, with its 90% range; dots are runs")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.minorticks_off()
    axes.legend(frameon=False)
    return _png(figure)


@rc_context(_STYLE)
def search_progress(trials: Sequence[Summary]) -> bytes:
    priced = all(run["cost_usd"] is not None for run in trials)
    spent = np.cumsum([run["cost_usd"] or 0 if priced else run["wall_s"] for run in trials])
    scores = np.array([np.nan if why_unusable(run) else run["val_bpb"] for run in trials], dtype=float)
    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.step(spent, np.fmin.accumulate(scores), where="post", label="best so far")
    axes.plot(spent, scores, "o", label="trial")
    if (lost := np.isnan(scores)).any():
        axes.plot(spent[lost], np.full(lost.sum(), np.nanmax(scores)), "x", color="gray", label="pruned or failed")
    axes.set(xlabel="dollars spent" if priced else "seconds spent", title="Progress of the search")
    axes.set_ylabel("final val_bpb")
    axes.locator_params(axis="x", nbins=6)
    figure.legend(frameon=False, loc="outside right upper")
    return _png(figure)


@rc_context(_STYLE)
def importance(shares: dict[str, float]) -> bytes:
    figure = Figure((7, 1 + 0.4 * len(shares)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(shares)[::-1], list(shares.values())[::-1])
    axes.set(xlabel="share of the effect on val_bpb (PED-ANOVA)", title="Which settings mattered")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()
