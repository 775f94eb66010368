"""Show the prices of machines and of transfer."""

import argparse
from collections.abc import Mapping
from dataclasses import asdict

from costs.prices import COLUMNS
from costs.transfer import route
from nanochat.cli.flags import add_switch
from nanochat.config import home
from nanochat.errors import RunFailed
from nanochat.results.tables import figure
from nanochat.spot.skypilot import refresh_catalog
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_switch(parser, "--refresh", "first have SkyPilot update its catalog, as `launch` does")


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.billing.pricing import USERS_TABLE, offers

    if arguments.refresh and not refresh_catalog():
        raise RunFailed("SkyPilot could not update its catalog. `sky gpus list H100` says why.")
    rows = [asdict(offer) for offer in offers()]
    ways = {cloud: route(cloud) for cloud in dict.fromkeys(row["cloud"] for row in rows)}
    transfer = [{"cloud": at, "send": way.send, "fetch": way.fetch, "source": way.source} for at, way in ways.items()]
    if not arguments.json:
        terminal.table(COLUMNS, [["-" if value in (None, "") else value for value in row.values()] for row in rows])
        terminal.say(f"Dollars an hour for one machine. Rows in {home() / USERS_TABLE} take precedence.\n")
        rates = [[figure(value, unknown="unknown") for value in each.values()] for each in transfer]
        terminal.table(["cloud", "to S3", "from S3", "source"], rates)
        terminal.say("Dollars a GB.")
    return {"prices": rows, "transfer": transfer}
