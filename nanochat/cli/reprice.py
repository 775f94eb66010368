"""Give a run's attempts the price that you really paid."""

import argparse
from collections.abc import Iterator, Mapping

from nanochat.cli.flags import add_fields, add_store, whole_number
from nanochat.config import Execution, read_fields
from nanochat.errors import UserError
from nanochat.results.billing import last_heard
from nanochat.results.index import all_summaries
from nanochat.results.report import refresh_report
from nanochat.results.series import cost_from_scratch
from nanochat.results.summary import Summary, run_status, summarize
from nanochat.results.tables import dollars
from nanochat.store.history import History
from nanochat.store.locations import open_store
from nanochat.store.records import Price
from nanochat.store.run import Run
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run's name; without --price-per-hour, AWS's spot history is asked")
    parser.add_argument("--attempt", type=whole_number, metavar="N", help="only this attempt")
    add_fields(parser, Execution, only=["price_per_hour"])
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.billing.pricing import aws_spot_price

    given = read_fields(Execution, vars(arguments)).price_per_hour
    run = Run(open_store(arguments.store), arguments.name)
    history, prices = run.history(), dict[int, Price]()
    summaries = all_summaries(run.store)
    family = [history, *_descendants(run, history, summaries)]
    for each in (each for each in family if run_status(each) == "running"):
        raise UserError(f"{each.record['name']} is still running. Reprice {run.name} once that has ended.")
    for attempt in (attempt for attempt in history.attempts if arguments.attempt in (None, attempt.number)):
        billing = attempt.info["billing"]
        price = aws_spot_price(billing, billing["since"], last_heard(attempt)) if given is None else given
        if price is None:
            raise UserError(f"AWS has no spot price for attempt {attempt.number}. Give --price-per-hour.")
        source = "AWS spot price history, over the attempt" if given is None else "repriced by hand"
        prices[attempt.number] = {"price_per_hour": price, "price_source": source}
    if not prices:
        raise UserError(f"{run.name} has no such attempt. `nanochat show {run.name}` lists them.")
    run.reprice(prices)
    before, history = summarize(history), run.history()
    refresh_report(run, history)
    repriced = {history.record["id"]: history}
    for child in family[1:]:  # each holds what its ancestors had cost
        parent = child.record["parent"]
        parent["cost_usd"] = cost_from_scratch(repriced[parent["id"]], parent["step"])
        (branch := Run(run.store, child.record["name"])).restore(child.record)
        refresh_report(branch, child)
        repriced[child.record["id"]] = child
    after = summarize(history)
    change = f"{dollars(before['cost_usd'])} is now {dollars(after['cost_usd'])}"
    terminal.say(f"{run.name}: {change}. `nanochat sync` tells MLflow.")
    return after


def _descendants(run: Run, history: History, summaries: list[Summary]) -> Iterator[History]:
    """Each after its parent."""
    for each in summaries:
        if each["parent"] and each["parent"]["id"] == history.record["id"]:
            yield (child := Run(run.store, each["name"]).history())
            yield from _descendants(run, child, summaries)
