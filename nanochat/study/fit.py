"""`estimate --fit`: predicts val_bpb from finished runs, and finds the cheapest way to a target.

Only final values are fitted, since curves cross while the rate decays. On a CPU, a ladder of depths 2 and 3 up to 800
steps of Wikipedia predicted 1.866 (1.777 to 1.938) for 1,600 steps, which reached 1.799. On 100 synthetic ladders of
two depths, and 100 of three, the 90% range covered 93% and 90% of new runs.
"""

import math
import shlex
from collections import defaultdict
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

from scipy.optimize import brentq

from nanochat.billing.estimate import estimate_run
from nanochat.config import (
    AUTO,
    HORIZON,
    HOW_IT_COMPUTES,
    WHAT_IT_MEASURES,
    Execution,
    Experiment,
    as_flags,
    flag,
    read_fields,
)
from nanochat.data.holdout import is_published
from nanochat.data.shards import NAMED_SETS
from nanochat.errors import UserError
from nanochat.plan import make_plan
from nanochat.results.compare import LENGTH, recipe_of, why_unusable
from nanochat.results.scaling import Unsupported, fit, point_of
from nanochat.results.summary import Summary
from nanochat.store.records import Settings

MOST_DEEPER, MOST_LONGER, MOST_SHORTER = 1.5, 16, 2  # than the runs; a recommendation goes no further


class Ladder:
    """Runs that differ only in depth, horizon and seed, and the law that they follow."""

    def __init__(self, pattern: str, summaries: list[Summary], given: Settings) -> None:
        self._pattern, self._summaries, self._given = pattern, summaries, given
        if not (matching := [run for run in summaries if fnmatchcase(run["name"], pattern)]):
            example = "nanochat sweep --name ladder --vary depth=4,8 --vary target_param_data_ratio=5,10,20 --seeds 0"
            raise UserError(f"No run matches {pattern!r}. Train some with `{example}`.")
        self.runs, self.left_out = _comparable(matching, given)
        try:
            self.law = fit(list(map(point_of, self.runs)))
        except Unsupported as error:
            left_out = "".join(f"\nLeft out {name}: {reason}." for name, reason in self.left_out.items())
            more = self._runs_to_add(self.runs or matching)
            raise UserError(f"These runs cannot support a fit: {error}.{left_out}\nAdd runs with: {more}") from error
        largest = max(self.runs, key=lambda run: math.prod(point_of(run)[:2]))
        self.experiment, self.execution = _settings_of(largest, given)
        ours = asdict(self.experiment)
        theirs, free = largest["experiment"], {"depth", "seed", *LENGTH}
        if not any(is_published(each["data"], None) for each in (ours, theirs)):
            free |= {"data", "val_data"}  # the same files may go by another path
        if unseen := [key for key in given.keys() & ours.keys() - free if ours[key] != theirs.get(key, ours[key])]:
            raise UserError(
                f"These runs have another {', '.join(map(flag, sorted(unseen)))}, so they cannot predict this val_bpb. "
                "Leave that out, with any preset that sets it, or fit runs that have it."
            )

    def describe(self) -> dict[str, Any]:
        misses = [abs(self.law.predict(size, tokens)[1] / bpb - 1) for size, tokens, bpb in map(point_of, self.runs)]
        fitted = {"runs": [run["name"] for run in self.runs], "left_out": self.left_out, "worst_miss": max(misses)}
        return self.predict(self.experiment) | {"fit": fitted}

    def predict(self, experiment: Experiment) -> dict[str, Any]:
        plan = make_plan(experiment)
        low, middle, high = self.law.predict(plan.scaling_params, plan.tokens)
        about = {"depth": experiment.depth, "num_iterations": plan.num_iterations, "tokens": plan.tokens}
        return about | {"predicted_val_bpb": middle, "predicted_range": [low, high]}

    def recommend(self, target: float) -> dict[str, Any]:
        depths, seen = [run["experiment"]["depth"] for run in self.runs], [point_of(run)[1] for run in self.runs]
        fewest, most, options, lowest = min(seen) / MOST_SHORTER, max(seen) * MOST_LONGER, [], math.inf
        for depth in range(min(depths), int(MOST_DEEPER * max(depths)) + 1):
            plan = make_plan(replace(self.experiment, depth=depth, num_iterations=1))

            def excess(tokens: float, size: int = plan.scaling_params) -> float:
                return self.law.predict(size, tokens)[1] - target

            lowest = min(lowest, target + excess(most))
            if excess(most) <= 0:
                tokens = brentq(excess, fewest, most) if excess(fewest) > 0 else fewest
                steps = math.ceil(tokens / plan.total_batch_size)
                experiment = replace(self.experiment, depth=depth, num_iterations=steps, target_flops=AUTO)
                rows = estimate_run(experiment, self.execution, self._summaries)["estimates"]
                options += [(row, experiment) for row in rows]
        if not options:
            raise UserError(
                f"A val_bpb of {target:g} is too far beyond these runs, which can predict down to {lowest:.3f}. "
                f"Add runs with: {self._runs_to_add(self.runs, 4)}"
            )
        row, experiment = min(options, key=lambda each: _cheap_then_quick(each[0]))
        words = ["train", *_flags(experiment, self.execution)]
        if row["cloud"] != "yours":
            market = "" if row["market"] == "spot" else " --no-use-spot"
            words = ["launch", *words[1:], "--sky-args=--infra {cloud} --gpus {gpu}:{gpus}".format(**row) + market]
        return self.predict(experiment) | {
            "machine": "{cloud} {gpus} x {gpu} ({market})".format(**row),
            "wall_s": row["wall_s"],
            "cost_usd": row["cost_usd"],
            "settings": asdict(experiment),
            "command": shlex.join(["nanochat", *words]),
        }

    def plot(self, chosen: dict[str, Any], target: float | None) -> bytes:
        from nanochat.results.plots import scaling

        sizes = {chosen["depth"]: make_plan(replace(self.experiment, depth=chosen["depth"])).scaling_params}
        sizes |= {run["experiment"]["depth"]: run["plan"]["scaling_params"] for run in self.runs}
        return scaling(self.law, self.runs, sizes, target, (chosen["tokens"], chosen["predicted_val_bpb"]))

    def _runs_to_add(self, runs: list[Summary], longer: int = 1) -> str:
        experiment, execution = _settings_of(runs[0], {"store": self._given.get("store")})
        depths = sorted({run["experiment"]["depth"] for run in runs})
        depths = depths[-2:] if depths[1:] else [depths[0], math.ceil(MOST_DEEPER * depths[0])]
        steps = longer * max(run["num_iterations"] for run in runs)
        varied = ("--depth=", "--num-iterations=", "--target-flops=", "--seed=")
        flags = [each for each in _flags(experiment, execution) if not each.startswith(varied)]
        axes = f"depth={depths[0]},{depths[1]}", f"num_iterations={max(steps // 2, 1)},{steps},{2 * steps}"
        seed = 1 + max(run["experiment"]["seed"] for run in runs)  # so that no run is paid for twice
        name = f"{self._pattern.partition('*')[0]}more{len(runs)}".lstrip("-")
        grid = "--vary", axes[0], "--vary", axes[1], f"--seeds={seed}"
        return shlex.join(["nanochat", "sweep", "--name", name, *grid, *flags])


def _cheap_then_quick(row: dict[str, Any]) -> tuple[float, float]:
    return math.inf if row["cost_usd"] is None else row["cost_usd"], row["wall_s"]


def _comparable(runs: list[Summary], given: Settings) -> tuple[list[Summary], dict[str, str]]:
    """The family that agrees best with the settings given, and is largest."""
    left_out = {run["name"]: why for run in runs if (why := why_unusable(run) or (run["parent"] and "a branch"))}
    left_out |= {run["name"]: "trained elsewhere" for run in runs if run["source"] == "imported"}
    families = defaultdict[tuple[tuple[str, Any], ...], list[Summary]](list)
    for run in (run for run in runs if run["name"] not in left_out):
        recipe = recipe_of(run) | {"data": run["experiment"]["data"]}
        families[tuple(item for item in recipe.items() if item[0] not in ("depth", *LENGTH))].append(run)
    chosen = max(families, key=lambda key: (sum(each in given.items() for each in key), len(families[key])), default=())
    for key, others in families.items():
        if differing := sorted({name for name, _ in set(key) ^ set(chosen)}):
            left_out |= {run["name"]: f"it differs from the others in {', '.join(differing)}" for run in others}
    distinct: dict[tuple[float, ...], Summary] = {}
    for run in families[chosen]:  # a repeat would pass for proof that there is no noise
        if (first := distinct.setdefault((*point_of(run)[:2], run["experiment"]["seed"]), run)) is not run:
            left_out[run["name"]] = f"it repeats {first['name']}"
    return list(distinct.values()), left_out


def _settings_of(run: Summary, given: Settings) -> tuple[Experiment, Execution]:
    used = run["attempts"][-1]["execution"] if run["attempts"] else {}
    values = run["experiment"] | {key: used[key] for key in HOW_IT_COMPUTES + WHAT_IT_MEASURES if key in used}
    if values["data"] in NAMED_SETS:  # as many as a run needs, or a longer one would repeat its text
        values |= {"num_data_shards": AUTO}
    if given.keys() & HORIZON and "num_iterations" not in given:
        values |= {"num_iterations": AUTO, "target_flops": AUTO}
    return read_fields(Experiment, values | given), read_fields(Execution, values | given)


def _flags(experiment: Experiment, execution: Execution) -> list[str]:
    """Those that are not defaults, and those that a task's preset would otherwise set."""
    usual, always = asdict(Experiment()) | asdict(Execution()), ("depth", "num_iterations", "num_data_shards")
    return as_flags({k: v for k, v in (asdict(experiment) | asdict(execution)).items() if v != usual[k] or k in always})
