"""`sweep` and `tune`, from their settings to their verdicts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.plan import follows_ratio, idle_settings, make_plan
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.results.sweeps import name_in_sweep, planned_space
from nanochat.spot.task import Task
from nanochat.stop import Stop
from nanochat.store import requests
from nanochat.store.locations import bucket_opener, open_store
from nanochat.store.records import Settings
from nanochat.store.run import Run
from nanochat.store.source import stored_source, training_source_sha256
from nanochat.store.storage import Store
from nanochat.study import results, search, start
from nanochat.study.grid import OWN_CODE, Cell, Version, as_their_versions_read, distinct, equal_run
from nanochat.study.plan import Item, Plan, Search
from nanochat.study.progress import Progress
from nanochat.study.start import Work
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import check_same_experiment
from nanochat.train.settings import Point

Describe = Callable[[Progress, Store], dict[str, Any]]  # prints what has been found, and gives it for --json


@dataclass(frozen=True)
class Options:
    """Where the runs are trained, and within which limits."""

    name: str
    flags: list[str]  # of every run
    workers: int
    max_dollars: float | None
    max_dollars_per_run: float | None
    task: Task | None
    switches: dict[str, bool]  # as `launch` takes them

    def plan(self, items: list[Item], search: Search | None = None) -> Plan:
        own, limits = Version.of(OWN_CODE), (self.max_dollars, self.max_dollars_per_run)
        return Plan(self.name, requests.new_job(), self.flags, items, own.sha256, self.workers, *limits, search)


def sweep(cells: list[Cell], options: Options, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    versions = {OWN_CODE: Version.of(OWN_CODE)} | {cell.version.ref: cell.version for cell in cells}
    cells = distinct(as_their_versions_read(cells))
    store, known = _store_if_any(cells[0].point, options)
    reused = {}
    for cell in cells:
        if store and cell.point.name in known:
            _check_same_run(options, cell.point, cell.version, store)
        elif run := equal_run(cell, list(known.values())):
            reused[cell.point.name] = run
    # Seed by seed, so that a sweep which its budget cuts short has pairs.
    seeds = list(dict.fromkeys(cell.chosen.get("seed") for cell in cells))
    own_cells = [cell for cell in cells if cell.point.name not in reused]
    own_cells.sort(key=lambda cell: seeds.index(cell.chosen.get("seed")))
    plan = options.plan([_item(cell.point, cell.chosen, cell.version, options) for cell in own_cells])
    finished = {name for name, run in known.items() if run["status"] == "finished"}
    todo = [cell.point for cell in own_cells if cell.point.name not in finished]
    terminal.say(f"Sweep {plan.name}: {len(cells)} runs, {len(todo)} of them to do.", "bold")
    for name, run in reused.items():
        terminal.say(f"{run['name']} stands in for {name}, which would be the same run.")

    def describe(progress: Progress, store: Store) -> dict[str, Any]:
        result = results.of_sweep(progress, cells, reused, terminal)
        terminal.say(f"Compare them with: nanochat compare '{plan.name}-*' --store {store.uri}")
        return result

    plan = replace(plan, workers=max(min(plan.workers, len(todo)), 1))
    work = Work(plan, todo, [each.files for each in versions.values()], [run["name"] for run in reused.values()])
    return _carry_out(work, store, cells[0].point, options, describe, stop, terminal)


def tune(point: Point, wanted: Search, options: Options, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    own, first = Version.of(OWN_CODE), {name: getattr(point.experiment, name) for name in (*wanted.space, "seed")}
    point = replace(point, name=name_in_sweep(options.name, {"trial": "0", "seed": str(wanted.seed)}))
    _check_searchable(point, wanted)
    store, known = _store_if_any(point, options)
    if store and point.name in known:
        _check_same_run(options, point, own, store)
    if store and (before := planned_space(store, options.name)) and before != wanted.space:
        raise UserError(f"The search {options.name} has other ranges or settings. Give another --name for a new one.")
    plan = options.plan([_item(point, first, own, options)], wanted)
    is_done = store and point.name in known and search.is_done(Progress.read(store, plan))
    confirming = wanted.run_count - wanted.trials
    terminal.say(f"Search {plan.name}: {wanted.trials} trials, and {confirming} runs to confirm the best.", "bold")
    work = Work(plan, [] if is_done else [point], [own.files], [])
    return _carry_out(work, store, point, options, lambda done, _: results.of_search(done, terminal), stop, terminal)


def _carry_out(
    work: Work, store: Store | None, first: Point, options: Options, describe: Describe, stop: Stop, terminal: Terminal
) -> dict[str, Any]:
    if work.points and store and work.plan.max_dollars:
        progress = Progress.read(store, work.plan)
        if progress.spent and not search.next_run(progress, 0):  # a worker would only find that the money has run out
            work = replace(work, points=[])
    started, switches = {}, options.switches
    if work.points and options.task:
        started = start.on_spot(work, options.task, stop, terminal, **switches)
    elif work.points:
        started = start.here(work, stop, terminal, yes=switches["yes"], only_check=switches["only_check"])
    store = open_store(first.execution.store, for_writing=not work.points)
    if not work.points:
        work.note(store)
    progress = Progress.read(store, work.plan)
    result = describe(progress, store) | started
    if started and (options.task or switches["only_check"]):  # the work is left to others
        return result
    return results.ended(result, progress, store, stop, terminal)


def _item(point: Point, chosen: Settings, version: Version, options: Options) -> Item:
    flags, code = point.flags[len(options.flags) :], "" if version.ref == OWN_CODE else version.sha256
    return Item(point.name, chosen, flags, code, version.commit, make_plan(point.experiment).flops)


def _store_if_any(point: Point, options: Options) -> tuple[Store | None, dict[str, Summary]]:
    """A spot sweep can be quoted without its store. The launch says what is wrong with that."""
    with suppress(*[UserError, OSError] if options.task else []):
        store = open_store(point.execution.store)
        return store, {run["name"]: run for run in all_summaries(store)}
    return None, {}


def _check_same_run(options: Options, point: Point, version: Version, store: Store) -> None:
    _check_same_code(options.name, point, version, store)
    attempts = Run(store, point.name).history().attempts
    for name in ("dtype", "fp8"):  # they may change when one run resumes, but not between the rows of a table
        used = [each.info["execution"].get(name) for each in attempts if each.last("checkpoint")]
        if used and used[-1] != getattr(point.execution, name):
            raise UserError(f"{point.name} was trained with --{name} {used[-1]}. Give that again, or another --name.")
    if version.ref == OWN_CODE:  # another version checks for itself, with its own defaults
        record, plan = Run(store, point.name).history().record, make_plan(point.experiment)
        source = find_source(point.experiment, plan.tokens, bucket_opener(point.execution))
        text = record["source"] if options.task else source.identity  # a VM's copy of the text is the VM's to check
        check_same_experiment(record, source.settle(point.experiment), plan, text)


def _check_same_code(name: str, point: Point, version: Version, store: Store) -> None:
    """The runs of a sweep stand in one table, so those that exist must be of the code that their place there says."""
    run, wanted = Run(store, point.name), version.training_sha256
    saved = [attempt.info["code"] for attempt in run.history().attempts if attempt.last("checkpoint")]
    if point.execution.mix_code or not saved or saved[-1].get("training_sha256") == wanted:
        return
    files = stored_source(run, saved[-1]["sha256"])
    if not files or (training_source_sha256(files) != wanted and not files.items() <= version.files.items()):
        raise UserError(
            f"{run.name} was trained by other code. Give another --name to train new runs with yours. "
            f"`nanochat compare '{name}-*' --store {store.uri}` shows the old ones, and this command with "
            "--stored-code, without --sky, finishes them with their own code."
        )


def _check_searchable(point: Point, wanted: Search) -> None:
    """A setting that does nothing may still be searched together with one that gives it an effect."""
    if "target_param_data_ratio" in wanted.space and not follows_ratio(point.experiment):
        raise UserError(
            "The baseline's steps do not follow from --target-param-data-ratio. To search that, give "
            "--num-iterations auto, and no --target-flops."
        )
    ends = {name: axis.get("choices") or [axis["low"], axis["high"]] for name, axis in wanted.space.items()}
    others: list[Settings] = [{}] + [{name: value} for name, values in ends.items() for value in values]
    for name, values in ends.items():
        experiments = [replace(point.experiment, **other | {name: value}) for other in others for value in values]
        usual = getattr(type(point.experiment)(), name)
        idle = [idle_settings(each).get(name) for each in experiments if getattr(each, name) != usual]
        if idle and all(idle):
            raise UserError(str(idle[0]))
