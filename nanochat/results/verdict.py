"""Whether two groups of runs differ by more than their seeds explain, and what the difference is worth."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

ALPHA, POWER, MOST_SEEDS = 0.05, 0.8, 100
DRAWS = 4000
MOST_BEYOND = 2  # times the baseline's longest horizon, or its shortest


class Verdict(NamedTuple):
    verdict: str
    difference: float | None = None
    difference_interval: float | None = None  # half its width
    p_value: float | None = None
    paired: bool = False
    more_seeds: int | None = None  # that would probably settle it, if the difference is what it seems


def judge(ours: Mapping[str, float], base: Mapping[str, float], tests: int, margin: float = 0.0) -> Verdict:
    """Takes val_bpb by seed. A paired t-test over the shared seeds if there are two, and otherwise Welch's test.

    Bonferroni's correction counts the `tests`: try enough changes, and one would pass by luck. `margin` is an error
    that all seeds share.
    """
    from scipy.special import stdtr, stdtrit

    shared = [ours[seed] - base[seed] for seed in ours if seed in base]
    paired = len(shared) > 1
    samples = [shared] if paired else [list(ours.values()), list(base.values())]
    difference = statistics.fmean(shared) if paired else statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    seeds = min(map(len, samples))
    if paired and not any(shared):
        return Verdict("identical", 0.0, 0.0, paired=True)
    variances = [statistics.variance(each) / len(each) for each in samples] if seeds > 1 else []  # of the means
    if not any(variances):
        return Verdict("needs more seeds", difference, more_seeds=max(3 - seeds, 1))

    freedom = sum(variances) ** 2 / sum(v**2 / (len(each) - 1) for v, each in zip(variances, samples, strict=True))
    error, size, level = math.sqrt(sum(variances)), max(abs(difference) - margin, 0), 1 - ALPHA / 2 / tests
    p_value = min(1.0, tests * 2 * float(stdtr(freedom, -size / error)))
    interval = float(stdtrit(freedom, level)) * error + margin
    if p_value < ALPHA:
        return Verdict("better" if difference < 0 else "worse", difference, interval, p_value, paired)
    counts = range(seeds + 1, MOST_SEEDS + 1)
    enough = (
        n for n in counts if (stdtrit(n - 1, level) + stdtrit(n - 1, POWER)) * error * math.sqrt(seeds / n) < size
    )
    return Verdict("within noise", difference, interval, p_value, paired, next((n - seeds for n in enough), None))


class Ratio(TypedDict):
    value: float
    low: float | None  # of a 95% interval; None where the seeds give no bound
    high: float | None


Multiplier = dict[str, Ratio | None]  # compute, time and money; None for what the baseline's horizons cannot say


class Outcome(NamedTuple):
    """Of a group, with a value for each seed."""

    val_bpb: Sequence[float]
    spent: dict[str, Sequence[float]]


def multiplier(ladder: Sequence[Outcome], variant: Outcome) -> Multiplier:
    """How many times more the baseline must spend to reach the variant's val_bpb.

    Between the baseline's horizons, val_bpb is taken to be straight in the logarithm of what is spent.
    The interval comes from drawing every group's means again, with the noise between seeds pooled over the groups.
    """
    import numpy as np

    groups = [*sorted(ladder, key=lambda each: each.spent["compute"][0]), variant]
    rng, freedom = np.random.default_rng(0), sum(len(each.val_bpb) - 1 for each in groups)

    def draws(samples: list[Sequence[float]]) -> np.ndarray:
        """(1 + DRAWS, groups): the means as measured, and then as they might have been."""
        variance = sum(np.var(each) * len(each) for each in samples) / rng.chisquare(freedom or 1, (1 + DRAWS, 1))
        noise = rng.standard_normal((1 + DRAWS, len(samples))) * np.sqrt(variance / [len(each) for each in samples])
        noise[0] = 0
        return np.array([np.mean(each) for each in samples]) + noise

    val_bpb, rows = draws([each.val_bpb for each in groups]), np.arange(1 + DRAWS)
    rung = np.clip((val_bpb[:, :-1] > val_bpb[:, -1:]).sum(1) - 1, 0, len(ladder) - 2)

    def needed(logs: np.ndarray) -> np.ndarray:
        fall = np.maximum(val_bpb[rows, rung] - val_bpb[rows, rung + 1], 1e-12)
        share = (val_bpb[rows, rung] - val_bpb[:, -1]) / fall
        return logs[rows, rung] + share * (logs[rows, rung + 1] - logs[rows, rung])

    compute = draws([[math.log(each.spent["compute"][0])] for each in groups])
    beyond = needed(compute)[0] - np.clip(needed(compute)[0], compute[0, 0], compute[0, -2])
    result: Multiplier = dict.fromkeys(variant.spent)
    for name in variant.spent:
        if abs(beyond) <= math.log(MOST_BEYOND) and all(min(each.spent[name], default=0) > 0 for each in groups):
            logs = draws([list(map(math.log, each.spent[name])) for each in groups])
            ratios = np.exp(np.clip(needed(logs) - logs[:, -1], -20, 20))
            ends = np.quantile(ratios[1:], [0.025, 0.975])
            low, high = (float(end) if freedom and 1e-3 < end < 1e3 else None for end in ends)
            result[name] = {"value": float(ratios[0]), "low": low, "high": high}
    return result
