"""Project a run's time and cost, cheapest first; with --fit, also its val_bpb."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import asdict

from nanochat.cli.flags import add_settings, given_settings, read_settings, whole_number
from nanochat.config import user_path
from nanochat.errors import UserError
from nanochat.results.index import all_summaries
from nanochat.store.locations import open_store
from nanochat.store.storage import atomic_path
from nanochat.tracking.printouts import print_estimate, print_fit
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fit", metavar="PATTERN", help="predict val_bpb from these runs, with their settings")
    parser.add_argument("--target-bpb", type=float, metavar="X", help="find the cheapest way to this val_bpb")
    parser.add_argument("--plot", metavar="FILE.png", help="plot the fit, the runs and the target")
    parser.add_argument("--runs", type=whole_number, default=1, metavar="N", help="quote so many runs like this one")
    parser.add_argument("--workers", type=whole_number, default=1, metavar="N", help="on so many warm machines")
    add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    if not arguments.fit and (arguments.plot or arguments.target_bpb is not None):
        raise UserError("--target-bpb and --plot need runs to fit. Name them, as in --fit 'ladder-*'.")
    if arguments.target_bpb is not None and not 0 < arguments.target_bpb < math.inf:
        raise UserError(f"--target-bpb is {arguments.target_bpb}; it must be above 0.")
    if arguments.plot and not arguments.plot.lower().endswith(".png"):
        raise UserError(f"--plot {arguments.plot} must end in .png.")
    if min(arguments.runs, arguments.workers) < 1:
        raise UserError("--runs and --workers must be at least 1.")
    from nanochat.billing.estimate import estimate_run

    runs, result = all_summaries(open_store(vars(arguments).get("store"))), {}
    if arguments.fit:
        from nanochat.study.fit import Ladder

        given = given_settings(arguments)
        if "from_" in given:
            raise UserError("A fit says nothing of a branch. Leave out --from or --fit.")
        ladder = Ladder(arguments.fit, runs, asdict(read_settings(arguments)[0]) | given if arguments.preset else given)
        experiment, execution, result = ladder.experiment, ladder.execution, ladder.describe()
        if arguments.target_bpb:
            result["recommended"] = ladder.recommend(arguments.target_bpb)
        if arguments.plot:
            with atomic_path(user_path(arguments.plot)) as path:
                path.write_bytes(ladder.plot(result.get("recommended", result), arguments.target_bpb))
    else:
        experiment, execution = read_settings(arguments)
    result |= estimate_run(experiment, execution, runs, arguments.runs, arguments.workers)
    if not (arguments.json or arguments.target_bpb):
        print_estimate(result, terminal)
    if arguments.fit and not arguments.json:
        print_fit(result, terminal)
    return result
