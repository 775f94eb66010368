"""A sweep's runs: each version of the code, the runs that are one and the same, and those that the store holds."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, replace

from nanochat.config import HOW_IT_COMPUTES, NEVER, Execution, Experiment, read_fields
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.plan import follows_ratio, idle_settings, make_plan, model_config
from nanochat.results.compare import why_unusable
from nanochat.results.summary import Summary
from nanochat.store import source
from nanochat.store.locations import bucket_opener
from nanochat.store.provenance import own_commit, training_sha256
from nanochat.store.records import Settings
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
    files: source.Files
    commit: str

    @classmethod
    def of(cls, ref: str) -> "Version":
        if ref == OWN_CODE:
            training_sha256()  # which refuses a source that could not be stored whole
            return cls(ref, source.own_source(), own_commit())
        commit = source.git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        if not (commit and (files := source.committed_source(commit))):
            raise UserError(
                f"code={ref} is no commit of this project. Give a branch, tag or commit, or . for the working tree."
            )
        return cls(ref, files, commit)

    @property
    def sha256(self) -> str:
        return source.source_sha256(self.files)

    @property
    def training_sha256(self) -> str:
        return source.training_source_sha256(self.files)


@dataclass(frozen=True)
class Cell:
    """One place in the grid."""

    point: Point
    chosen: Settings  # its value on each axis, as it was written
    version: Version
    own_experiment: Settings  # as that version reads the flags, whose defaults may be other than ours


def as_their_versions_read(cells: list[Cell]) -> list[Cell]:
    """This also finds a flag that a version does not know, before anything is spent."""
    by_name = {cell.point.name: cell for cell in cells}
    for ref in dict.fromkeys(cell.version.ref for cell in cells if cell.version.ref != OWN_CODE):
        own = [cell for cell in cells if cell.version.ref == ref]
        command, flags = [sys.executable, "-P", "-c", _SETTINGS_OF], json.dumps([cell.point.flags for cell in own])
        environment = os.environ | {"PYTHONPATH": str(source.unpacked(own[0].version.files))}
        done = subprocess.run(command, input=flags, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"The code of {ref} cannot take these settings: {done.stderr.strip().splitlines()[-1]}")
        for cell, (experiment, _) in zip(own, json.loads(done.stdout.splitlines()[-1]), strict=True):
            by_name[cell.point.name] = replace(cell, own_experiment=experiment)
    return list(by_name.values())


def distinct(cells: list[Cell]) -> list[Cell]:
    """Without those that would train the same weights as an earlier one. An axis that changes nothing is refused."""
    idle = [idle_settings(cell.point.experiment, cell.point.execution.dry_run) for cell in cells]
    for name, why in (pair for each in idle for pair in each.items()):
        in_effect = [cell.point.experiment for cell, each in zip(cells, idle, strict=True) if name not in each]
        if all(getattr(each, name) == getattr(Experiment(), name) for each in in_effect):
            raise UserError(why)
    cells = [_with_defaults(cell, list(names)) for cell, names in zip(cells, idle, strict=True)]
    kept: dict[str, Cell] = {}
    for cell in cells:
        kept.setdefault(_effect(cell), cell)
    for axis in cells[0].chosen:
        is_code = axis == "code"
        given = {cell.version.ref if is_code else repr(getattr(cell.point.experiment, axis, None)) for cell in cells}
        if len(given) > 1 and len({cell.chosen[axis] for cell in kept.values()}) == 1:
            same = f"Every value of {axis} gives the same model here"
            same = "These versions of the code train alike" if is_code else same
            raise UserError(f"{same}, so there is nothing to compare. Leave out that axis.")
    return list(kept.values())


def _with_defaults(cell: Cell, names: list[str]) -> Cell:
    usual = {name: getattr(Experiment(), name) for name in names}
    return replace(cell, point=cell.point.changed(**usual), own_experiment=cell.own_experiment | usual)


def _effect(cell: Cell) -> str:
    config = model_config(cell.point.experiment)
    windows = [min(config.window(layer), config.context) for layer in range(config.depth)]
    execution = asdict(cell.point.execution) | {"from_": None}
    ratio = {} if follows_ratio(cell.point.experiment) else {"target_param_data_ratio": None}
    return str([cell.own_experiment | {"window_pattern": windows} | ratio, execution, cell.version.training_sha256])


def equal_run(cell: Cell, runs: list[Summary]) -> Summary | None:
    """A finished run of the same settings, text and code, under any name."""
    execution, code = cell.point.execution, cell.version.training_sha256
    varied = [name for name in cell.chosen if hasattr(Execution, name) and name != "from_"]
    same_way = [*HOW_IT_COMPUTES, "device", *varied]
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
    own: Experiment = read_fields(type(cell.point.experiment), cell.own_experiment)
    text = find_source(own, make_plan(own).tokens, bucket_opener(execution))
    settled = {name: value for name, value in asdict(text.settle(own)).items() if name in cell.own_experiment}
    anywhere = {"data": None, "val_data": None}
    wanted = text.identity, cell.own_experiment | settled | anywhere
    return next((run for run in runs if (run["source"], run["experiment"] | anywhere) == wanted), None)
