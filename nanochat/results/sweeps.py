"""Sweeps and searches as the store has them. A run's name says which it belongs to, wherever it was trained."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from nanochat.config import Execution, Experiment
from nanochat.store.records import Settings
from nanochat.store.storage import Store, json_bytes

SWEEPS = "sweeps"  # a store's folder, with the runs that each sweep set out to train
SETTINGS = [spec.name.rstrip("_") for kind in (Experiment, Execution) for spec in fields(kind)]
_AXIS = re.compile(f"-({'|'.join(SETTINGS)}|code|trial|confirm)=")

Trial = tuple[Settings, float | None]  # with its val_bpb: infinite if it failed, and None while it trains


def name_in_sweep(sweep: str, chosen: dict[str, str]) -> str:
    label = "-".join(f"{key}={re.sub('[^A-Za-z0-9._+-]+', '_', value)[-40:]}" for key, value in chosen.items())
    return f"{sweep}-{label or 'branch'}"


def sweep_of(run_name: str, is_branch: bool) -> str | None:
    """The last axis is the seed, except among branches, which have their parent's."""
    axis = _AXIS.search(run_name)
    return run_name[: axis.start()] if axis and (is_branch or re.search(r"-seed=\d+$", run_name)) else None


def note_plan(store: Store, sweep: str, run_names: list[str], space: dict[str, Settings] | None = None) -> None:
    """Without it, a sweep that was stopped between two runs would look whole. A search has a `space`."""
    store.write(f"{SWEEPS}/{sweep}.json", json_bytes({"runs": run_names, "space": space}))


def planned_runs(store: Store, sweep: str) -> set[str]:
    """With those of other names that it has used again."""
    return set(_noted(store, sweep).get("runs", []))


def planned_space(store: Store, sweep: str) -> dict[str, Settings] | None:
    return _noted(store, sweep).get("space")


def _noted(store: Store, sweep: str) -> Settings:
    try:
        return dict(json.loads(store.read(f"{SWEEPS}/{sweep}.json")))
    except FileNotFoundError:  # its runs were named by hand, or by an earlier release
        return {}


def axes_of(run_name: str) -> list[str]:
    return _AXIS.findall(run_name)


def as_study(space: dict[str, Settings], trials: Sequence[Trial]) -> tuple[Any, dict[str, Any]]:
    """For Optuna. It is built afresh from the store, so that no second record can fall behind."""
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
