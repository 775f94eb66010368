"""Which sweep a run belongs to. Its name says so, wherever and by whichever release it was trained."""

import json
import re
from dataclasses import fields

from nanochat.config import Execution, Experiment
from nanochat.store.records import Settings
from nanochat.store.storage import Store, json_bytes

SWEEPS = "sweeps"  # a store's folder, with the runs that each sweep set out to train
SETTINGS = [spec.name.rstrip("_") for kind in (Experiment, Execution) for spec in fields(kind)]
_AXIS = re.compile(f"-({'|'.join(SETTINGS)}|code|trial|confirm)=")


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
