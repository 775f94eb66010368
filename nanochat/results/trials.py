"""A search's trials as an Optuna study. It is built afresh from the store, so no second record can fall behind."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from nanochat.store.records import Settings

Trial = tuple[Settings, float | None]  # with its val_bpb: infinite if it failed, and None while it trains


def as_study(space: dict[str, Settings], trials: Sequence[Trial]) -> tuple[Any, dict[str, Any]]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, distributions = optuna.create_study(), {name: _distribution(axis) for name, axis in space.items()}
    # Bad results count as no worse than the upper quartile, or their size would hide the differences among good ones.
    finite = [value for _, value in trials if value is not None and value < math.inf]
    worst = statistics.quantiles(finite, method="inclusive")[-1] if finite[1:] else 1 + sum(finite)
    for settings, value in trials:
        params: Settings = {name: settings.get(name) for name in space}
        if not all(_is_within(params[name], axis) for name, axis in space.items()):
            continue
        if value is None:
            study.enqueue_trial(params)
            study.ask(distributions)
        else:
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=min(value, worst)))
    return study, distributions


def importances(space: dict[str, Settings], trials: Sequence[Trial]) -> dict[str, float]:
    """How much each setting has mattered, as shares. Empty while there are too few trials to say."""
    from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

    study, _ = as_study(space, [trial for trial in trials if trial[1] is not None])
    if len(study.trials) < 5:
        return {}
    found = get_param_importances(study, evaluator=PedAnovaImportanceEvaluator(target_quantile=0.34))
    return {name: float(share) for name, share in found.items()}


def _distribution(axis: Settings) -> Any:
    from optuna import distributions

    if "choices" in axis:
        return distributions.CategoricalDistribution(axis["choices"])
    kind = distributions.IntDistribution if isinstance(axis["low"], int) else distributions.FloatDistribution
    return kind(axis["low"], axis["high"], log=axis["log"])


def _is_within(value: Any, axis: Settings) -> bool:
    return value in axis["choices"] if "choices" in axis else value is not None and axis["low"] <= value <= axis["high"]
