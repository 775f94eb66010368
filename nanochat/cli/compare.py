"""Compare runs over their seeds: was the change real, and what did it cost?"""

import argparse
import re
from collections.abc import Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase

from nanochat.cli.flags import add_store, did_you_mean
from nanochat.config import Experiment, comma_list, user_path
from nanochat.errors import UserError
from nanochat.results.compare import compare, priced, recipe_of
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.results.sweeps import planned_runs
from nanochat.results.tables import as_csv
from nanochat.store.locations import open_store
from nanochat.store.records import Settings
from nanochat.store.storage import atomic_path
from nanochat.tracking.printouts import print_comparison
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="runs, or patterns such as 'lr-*'; by default all")
    parser.add_argument("--baseline", metavar="NAME", help="a run of its group, or its label; by default the oldest")
    parser.add_argument("--ignore", default="", metavar="A,B", help="code, or settings, that should not split a group")
    parser.add_argument("--csv", metavar="FILE", help="also write the table here")
    parser.add_argument("--plot", metavar="FILE.png", help="also plot val_bpb against dollars")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    summaries = all_summaries(store := open_store(arguments.store))
    reused = {each: planned_runs(store, each[:-2]) for each in arguments.names if re.fullmatch(r"[\w.=+-]+-\*", each)}

    def matches(run: Summary, pattern: str) -> bool:
        return fnmatchcase(run["name"], pattern) or run["name"] in reused.get(pattern, ())

    if unmatched := [pattern for pattern in arguments.names if not any(matches(each, pattern) for each in summaries)]:
        raise UserError(f"No run matches {unmatched[0]!r}. `nanochat runs` lists them.")
    if arguments.plot and not arguments.plot.lower().endswith(".png"):
        raise UserError(f"--plot {arguments.plot} must end in .png.")
    ignore = [name.replace("-", "_") for name in comma_list(arguments.ignore)]
    for name in set(ignore) - (known := {"code", "dtype", "fp8", *asdict(Experiment())}):
        raise UserError(f"--ignore {name} is neither code nor a setting{did_you_mean(name, known)}.")

    def group_of(run: Summary) -> Settings:
        return recipe_of(run) | dict.fromkeys(ignore)

    base = [group_of(each) for each in summaries if each["name"] == arguments.baseline]
    named = [each for each in summaries if any(matches(each, p) for p in arguments.names or ["*"])]
    chosen = [each for each in summaries if each in named or group_of(each) in base]
    result = compare(chosen, arguments.baseline, ignore)
    if not arguments.json:
        print_comparison(result, terminal)
    if arguments.csv:
        _write(arguments.csv, as_csv(result).encode(), terminal)
    if arguments.plot:
        from nanochat.results.plots import frontier

        if not (points := priced(result["groups"])):
            raise UserError("No group has a known cost to plot. Give the runs one with `nanochat reprice`.")
        _write(arguments.plot, frontier(points), terminal)
    return result


def _write(name: str, data: bytes, terminal: Terminal) -> None:
    with atomic_path(user_path(name)) as path:
        path.write_bytes(data)
    terminal.say(f"Wrote {name}")
