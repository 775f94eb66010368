"""`tune`: which settings to try next, which trials to give up, and the runs that confirm the winner."""

import itertools
import math
from dataclasses import replace
from typing import Any

from nanochat.config import Experiment, as_flags
from nanochat.errors import UserError
from nanochat.results.compare import why_unusable
from nanochat.results.sweeps import as_study, name_in_sweep
from nanochat.store.records import Settings
from nanochat.store.run import Run
from nanochat.store.storage import Store
from nanochat.study.plan import Item, Plan, Search
from nanochat.study.progress import Progress
from nanochat.train.settings import merge_settings

RANDOM_TRIALS = 4  # before the model of the results is trusted
# Under a falling rate, the order of runs part-way says little of their order at the end. So a trial is given up only
# from this share of its steps, when it trails all of this many finished ones, and the best of them by this factor.
PRUNE_FROM, PRUNE_AGAINST, PRUNE_FACTOR = 0.25, 3, 1.05
KEPT_BACK = 1.15  # times what the confirming runs are expected to cost
NEW_POINT_TRIES = 500


def trials_of(progress: Progress) -> list[Item]:
    """In order. The first has the present settings."""
    plan, tried = progress.plan, [claim.item for name, claim in progress.latest.items() if "-trial=" in name]
    return plan.items + [_item(plan, item, "trial", n, item.settings) for n, item in enumerate(tried) if n]


def score(progress: Progress, item: Item) -> float | None:
    run = progress.runs.get(item.name)
    return run["val_bpb"] if run and not why_unusable(run) else None


def best_trial(progress: Progress) -> int | None:
    scores = [(value, n) for n, item in enumerate(trials_of(progress)) if (value := score(progress, item)) is not None]
    return min(scores)[1] if scores else None


def confirming(progress: Progress) -> list[Item]:
    """The winner and the baseline on seeds that no trial had, since the best of many trials is partly luck."""
    plan, trials, best = progress.plan, trials_of(progress), best_trial(progress)
    assert plan.search
    return [
        _item(plan, trials[n], "confirm", n, trials[n].settings | {"seed": seed})
        for seed in (plan.search.fresh_seeds if best else [])
        for n in (0, best or 0)
    ]


def confirmed(progress: Progress) -> list[Item]:
    """The whole pairs among those, once there are two. To leave out a run that failed would flatter its side."""
    runs = confirming(progress)
    pairs = [pair for pair in zip(runs[::2], runs[1::2], strict=True) if all(score(progress, item) for item in pair)]
    has_failed = any(progress.status(item.name) == "failed" for item in runs)
    return [] if has_failed or len(pairs) < 2 else [item for pair in pairs for item in pair]


def is_cut_short(progress: Progress) -> bool:
    """Whether there are trials left to try."""
    search = progress.plan.search
    assert search
    tried, axes = [item.settings for item in trials_of(progress)], search.space.values()
    if len(tried) >= search.trials or any(isinstance(axis.get("low"), float) for axis in axes):
        return len(tried) < search.trials
    values = (axis.get("choices") or range(axis["low"], axis["high"] + 1)[: search.trials] for axis in axes)
    points = (dict(zip(search.space, each, strict=True), seed=search.seed) for each in itertools.product(*values))
    return any(point not in tried and _as_trained(progress.plan, point)[0] not in tried for point in points)


def is_done(progress: Progress) -> bool:
    runs = trials_of(progress) + confirming(progress)
    return not is_cut_short(progress) and all(progress.is_over(item.name) for item in runs)


def next_run(progress: Progress, worker: int) -> tuple[Item, float] | None:
    """Of a sweep or a search, with the most that it may cost."""
    plan = progress.plan
    if not plan.search:
        return progress.next_of(plan.items, worker)
    trials, seeds = trials_of(progress), len(plan.search.fresh_seeds)
    if not any(claim.plan == plan.id and "-confirm=" in claim.item.name for claim in progress.claims):

        def kept_back(*candidates: Item) -> float:
            dearest = max(trials[best_trial(progress) or 0], *candidates, key=lambda item: item.flops)
            pair = sum(progress.needs_usd(replace(item, name="")) or 0 for item in (trials[0], dearest))
            return KEPT_BACK * seeds * pair

        if chosen := progress.next_of(trials, worker, kept_back(trials[0])):
            return chosen
        has_room = progress.free_usd(worker) > kept_back(trials[0]) and trials[0].name in progress.latest
        new = _new_trial(progress, plan.search, trials) if has_room and len(trials) < plan.search.trials else None
        if new and (chosen := progress.next_of([new], worker, kept_back(new))):
            return chosen
        if any(progress.is_taken(item.name, worker) for item in trials):  # the winner is not known yet
            return None
    return progress.next_of(confirming(progress), worker)


def _new_trial(progress: Progress, search: Search, trials: list[Item]) -> Item | None:
    """None once every combination has been tried."""
    from optuna.samplers import GPSampler, RandomSampler

    tried = [item.settings for item in trials]
    scores = [score(progress, item) or (math.inf if progress.is_over(item.name) else None) for item in trials]
    study, distributions = as_study(search.space, list(zip(tried, scores, strict=True)))
    study.sampler = GPSampler(seed=(seed := (search.seed * 1000 + len(trials)) % 2**31), n_startup_trials=RANDOM_TRIALS)
    for _ in range(NEW_POINT_TRIES):
        asked = {name: _rounded(value, search.space[name]) for name, value in study.ask(distributions).params.items()}
        settings, flops = _as_trained(progress.plan, asked | {"seed": search.seed})
        if settings not in tried:
            return _item(progress.plan, replace(trials[0], flops=flops), "trial", len(trials), settings)
        study.sampler = RandomSampler(seed := (seed + 7919) % 2**31)
    return None


def _as_trained(plan: Plan, settings: Settings) -> tuple[Settings, float]:
    """With any setting that does nothing beside the others at its default; and the run's FLOPs."""
    from nanochat.plan import idle_settings, make_plan  # and so torch, which a sweep's worker does without

    assert plan.search
    try:
        experiment = merge_settings(plan.search.preset, plan.search.given | settings)[0]
        defaults = {name: getattr(Experiment(), name) for name in idle_settings(experiment)}
        return settings | defaults, make_plan(experiment).flops
    except UserError:  # the trial will fail with this message
        return settings, plan.items[0].flops


def _item(plan: Plan, like: Item, axis: str, number: int, settings: Settings) -> Item:
    name = name_in_sweep(plan.name, {axis: str(number), "seed": str(settings["seed"])})
    changed = settings if number else {"seed": settings["seed"]}  # the baseline is the user's command as it stands
    return replace(like, name=name, settings=settings, flags=plan.items[0].flags + as_flags(changed))


def _rounded(value: Any, axis: Settings) -> Any:
    """So that the winner's command is short."""
    if "choices" in axis or isinstance(value, int):
        return value
    return min(max(float(f"{value:.3g}"), axis["low"]), axis["high"])


def is_clearly_bad(item: Item, store: Store, progress: Progress) -> bool:
    trials, run = trials_of(progress), progress.runs.get(item.name)
    if item not in trials[1:] or not run or not (step := run["val_bpb_step"]) or run["val_bpb"] is None:
        return False
    finished = [progress.runs[each.name] for each in trials if score(progress, each)]
    rivals = [each["name"] for each in finished if each["num_iterations"] == run["num_iterations"]]
    if len(rivals) < PRUNE_AGAINST or not PRUNE_FROM <= step / run["num_iterations"] < 1:
        return False
    rivals.sort(key=lambda name: progress.runs[name]["val_bpb"] or 0)
    histories = (Run(store, name).history() for name in rivals[:PRUNE_AGAINST])
    then = [event["val_bpb"] or 0 for each in histories for event in each.events("eval") if event["step"] == step]
    return len(then) >= PRUNE_AGAINST and run["val_bpb"] > max(*then, PRUNE_FACTOR * min(then))
