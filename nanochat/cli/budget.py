"""Show or set the limit on all that the store's runs may spend."""

import argparse
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from nanochat.billing.spending import change_book, read_book
from nanochat.cli.flags import add_store
from nanochat.errors import UserError
from nanochat.results.index import all_summaries
from nanochat.results.tables import dollars
from nanochat.spot.follow import close_ended_jobs
from nanochat.store.locations import open_store
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dollars", nargs="?", help="the new limit, which counts what is spent already; none lifts it")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    limit = _limit(arguments.dollars or "none")
    store = open_store(arguments.store, for_writing=bool(arguments.dollars))
    if arguments.dollars:
        change_book(store, lambda book: replace(book, limit_usd=limit))
    close_ended_jobs(store)
    book, runs = read_book(store), all_summaries(store)
    spent, committed = book.spent(runs), book.committed(runs)
    shown = "none" if book.limit_usd is None else dollars(book.limit_usd)
    terminal.fields({"store": store.uri, "limit": shown, "spent": dollars(spent), "committed": dollars(committed)})
    if book.limit_usd is not None and committed and spent + committed > book.limit_usd + 1e-9:
        terminal.say("Work under way keeps its own limits, which pass this one. `nanochat stop '*'` ends it.", "yellow")
    return {"limit_usd": book.limit_usd, "spent_usd": spent, "committed_usd": committed}


def _limit(text: str) -> float | None:
    if text == "none":
        return None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"{text!r} is not a limit. Give a number of dollars, such as 60, or none.")
