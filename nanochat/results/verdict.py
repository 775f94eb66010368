"""Whether two groups of runs differ by more than their seeds explain."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

ALPHA, POWER, MOST_SEEDS = 0.05, 0.8, 100


@dataclass(frozen=True)
class Verdict:
    verdict: str
    difference: float | None = None
    difference_interval: float | None = None
    p_value: float | None = None
    paired: bool = False
    more_seeds: int | None = None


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
    if seeds < 2 or not any(map(statistics.stdev, samples)):
        return Verdict("needs more seeds", difference, more_seeds=max(3 - seeds, 1))

    variances = [statistics.variance(each) / len(each) for each in samples]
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
