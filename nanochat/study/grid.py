"""A sweep's runs: each version of the code, the runs that are one and the same, and those that the store holds."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, replace

from nanochat.config import HOW_IT_COMPUTES, NEVER, Execution, Experiment, read_fields
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.plan import idle_settings, make_plan, model_config
from nanochat.results.compare import why_unusable
from nanochat.results.summary import Summary
from nanochat.store.locations import bucket_opener
from nanochat.store.provenance import own_commit, training_sha256
from nanochat.store.records import Settings
from nanochat.store.source import (
    Files,
    committed_source,
    git,
    own_source,
    source_sha256,
    training_source_sha256,
    unpacked,
)
from nanochat.train.settings import Point

OWN_CODE = "."
_SETTINGS_OF = """
import dataclasses, json, sys
from nanochat.cli.flags import parse_settings
print(json.dumps([[dataclasses.asdict(each) for each in parse_settings(flags)] for flags in json.load(sys.stdin)]))
"""


@dataclass(frozen=True)
class Version:
    ref: str
    files: Files
    commit: str

    @classmethod
    def of(cls, ref: str) -> "Version":
        if ref == OWN_CODE:
            training_sha256()  # which refuses a source that could not be stored whole
            return cls(ref, own_source(), own_commit())
        commit = git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        if not (commit and (files := committed_source(commit))):
            raise UserError(
                f"code={ref} is no commit of this project. Give a branch, tag or commit, or . for the working tree."
            )
        return cls(ref, files, commit)

    @property
    def sha256(self) -> str:
        return source_sha256(self.files)


@dataclass(frozen=True)
class Cell:
    """One place in the grid."""

    point: Point
    chosen: Settings  # its value on each axis, as it was written
    version: Version
    own_experiment: Settings  # as that version reads the flags, whose defaults may be other than ours


def read_as(version: Version, points: list[Point]) -> list[Settings]:
    """This also finds a flag that the version does not know, before anything is spent."""
    if version.ref == OWN_CODE:
        return [asdict(point.experiment) for point in points]
    environment = os.environ | {"PYTHONPATH": str(unpacked(version.files))}
    flags = json.dumps([point.flags for point in points])
    done = subprocess.run(
        [sys.executable, "-P", "-c", _SETTINGS_OF], input=flags, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(f"The code of {version.ref} cannot take these settings: {done.stderr.strip().splitlines()[-1]}")
    return [experiment for experiment, _ in json.loads(done.stdout.splitlines()[-1])]


def distinct(cells: list[Cell], axes: list[str]) -> list[Cell]:
    """Without those that would train the same weights as an earlier one. An axis that changes nothing is refused."""
    idle = [idle_settings(cell.point.experiment) for cell in cells]
    for name in (name for each in idle for name in each):
        if all(
            name in each or getattr(cell.point.experiment, name) == getattr(Experiment(), name)
            for cell, each in zip(cells, idle, strict=True)
        ):
            raise UserError(next(each[name] for each in idle if name in each))
    cells = [_with_defaults(cell, list(names)) for cell, names in zip(cells, idle, strict=True)]
    kept = list({_effect(cell): cell for cell in reversed(cells)}.values())[::-1]
    for axis in axes:
        written = {(repr(getattr(cell.point.experiment, axis, None)), cell.version.ref) for cell in cells}
        if (
            len(written) > len({cell.version.ref for cell in cells} if axis != "code" else "1")
            and len({cell.chosen[axis] for cell in kept}) == 1
        ):
            same = (
                "These versions of the code train alike"
                if axis == "code"
                else f"Every value of {axis} gives the same model here"
            )
            raise UserError(f"{same}, so there is nothing to compare. Leave out that axis.")
    return sorted(kept, key=cells.index)


def _with_defaults(cell: Cell, names: list[str]) -> Cell:
    usual = {name: getattr(Experiment(), name) for name in names}
    return replace(cell, point=cell.point.changed(**usual), own_experiment=cell.own_experiment | usual)


def _effect(cell: Cell) -> str:
    config = model_config(cell.point.experiment)
    windows = [min(config.window(layer), config.context) for layer in range(config.depth)]
    execution = asdict(cell.point.execution) | {"from_": None}
    return str(
        [cell.own_experiment | {"window_pattern": windows}, execution, training_source_sha256(cell.version.files)]
    )


def equal_run(cell: Cell, runs: list[Summary]) -> Summary | None:
    """A finished run of the same settings, text and code, under any name."""
    experiment, execution, code = (
        cell.point.experiment,
        cell.point.execution,
        training_source_sha256(cell.version.files),
    )
    same_way = [
        *HOW_IT_COMPUTES,
        "device",
        *(name for name in cell.chosen if hasattr(Execution, name) and name != "from_"),
    ]
    if execution.core_metric_every != NEVER:
        same_way.append("core_metric_max_per_task")
    runs = [
        run
        for run in runs
        if not why_unusable(run) and (run["core"] is not None or execution.core_metric_every == NEVER)
        if all(each["code"].get("training_sha256") == code for each in run["attempts"])
        if all(each["execution"].get(name) == getattr(execution, name) for each in run["attempts"] for name in same_way)
    ]
    if not runs or execution.dry_run:
        return None
    own: Experiment = read_fields(type(experiment), cell.own_experiment)
    source = find_source(own, make_plan(own).tokens, bucket_opener(execution))
    settled = {name: value for name, value in asdict(source.settle(own)).items() if name in cell.own_experiment}
    anywhere = {"data": None, "val_data": None}
    wanted = cell.own_experiment | settled | anywhere
    return next(
        (run for run in runs if run["source"] == source.identity and run["experiment"] | anywhere == wanted), None
    )
