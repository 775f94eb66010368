"""Search for better settings under one budget, and confirm the winner on fresh seeds."""

import argparse
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, fields
from typing import Any

from nanochat.cli import flags
from nanochat.config import Experiment, as_flags, comma_list
from nanochat.errors import UserError
from nanochat.store.provenance import training_sha256
from nanochat.store.records import Settings
from nanochat.store.storage import fingerprint
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker
from nanochat.train.settings import Point

MAX_TRIALS, MAX_SEEDS = 500, 20
# Trials are ranked by val_bpb, so they must all be scored on the same text.
_FIXED = ("seed", "data", "val_data", "text_column", "encoding", "packing", "eval_tokens", "max_seq_len", "vocab_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "SETTING=LOW:HIGH, SETTING=LOW:HIGH:log or SETTING=A,B; repeatable"
    parser.add_argument("--search", action="append", required=True, metavar="SETTING=...", help=about)
    about = "the first has the present settings (default: 20)"
    parser.add_argument("--trials", type=flags.whole_number, default=20, metavar="N", help=about)
    about = "for the winner and for the baseline (default: 3)"
    parser.add_argument("--confirm-seeds", type=flags.whole_number, default=3, metavar="N", help=about)
    flags.add_worker_arguments(parser)
    flags.add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    if "run_name" in arguments or "from_" in arguments or vars(arguments).get("dry_run"):
        raise UserError("A search names its runs and trains each in full. Use --name, without --from or --dry-run.")
    if not (2 <= arguments.trials <= MAX_TRIALS and 2 <= arguments.confirm_seeds <= MAX_SEEDS):
        raise UserError(f"--trials must be from 2 to {MAX_TRIALS}, and --confirm-seeds from 2 to {MAX_SEEDS}.")
    options, (experiment, execution) = flags.worker_options(arguments), flags.read_settings(arguments)
    if execution.dry_run:
        raise UserError(f"A search trains each run in full, which {arguments.preset} does not. Give --preset h100_d12.")
    if execution.eval_every < 0:
        raise UserError("A search ranks its trials by val_bpb. Leave out --eval-every -1.")
    space = dict(_axis(axis, options["flags"]) for text in arguments.search for axis in text.split(";"))
    derived = fingerprint(asdict(experiment), execution.dtype, execution.fp8, sorted(space.items()), training_sha256())
    name = arguments.name or f"tune-{derived[:6]}"
    from nanochat.study.plan import Search
    from nanochat.study.sweep import Options, tune

    given = {name: value for name, value in asdict(experiment).items() if name in arguments}
    fresh_seeds = [experiment.seed + 1001 + n for n in range(arguments.confirm_seeds)]
    search = Search(space, arguments.preset, given, arguments.trials, experiment.seed, fresh_seeds)
    point = Point("", options["flags"], experiment, execution)
    with closing(Tracker("MLFLOW_RUN_ID" in os.environ, terminal)):  # the runs have rows of their own
        return tune(point, search, Options(name, **options), arguments.stop, terminal)


def _axis(text: str, given: list[str]) -> tuple[str, Settings]:
    name, _, values = text.strip().lstrip("-").partition("=")
    name, searchable = name.replace("-", "_"), [spec.name for spec in fields(Experiment) if spec.name not in _FIXED]
    if name in _FIXED:
        raise UserError(f"Trials with another {name} could not be ranked by val_bpb. Compare it with `sweep`.")
    if name not in searchable:
        raise UserError(f"--search must name a setting, and {name} is none{flags.did_you_mean(name, searchable)}.")

    def read(value: str) -> Any:
        return getattr(flags.parse_settings(given + as_flags({name: value}))[0], name)

    if ":" not in values and len(choices := list(dict.fromkeys(map(read, comma_list(values))))) > 1:
        return name, {"choices": choices}
    low, high, *scale = values.split(":") if ":" in values else ["", ""]
    if low and high and scale in ([], ["log"]):
        ends = read(low), read(high)
        are_numbers = all(type(end) in (int, float) for end in ends)
        if are_numbers and 0 <= ends[0] < ends[1] and (ends[0] > 0 or not scale):
            return name, {"low": ends[0], "high": ends[1], "log": bool(scale)}
    raise UserError(
        f"--search {text} must give a rising range or several choices, as in matrix_lr=0.005:0.08:log or depth=4,6. "
        "A logarithmic range starts above 0."
    )
