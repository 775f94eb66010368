"""Finds what an attempt is billed at, and where that figure comes from."""

import json
import logging
import os
import re
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from costs.ledger import CONTROLLER_IDLE_S, Overheads
from costs.prices import BadPrices, Offer, is_card, merged, read_catalog, read_offers, shipped_offers
from costs.saving import NOTICE_S, PREEMPTIONS_PER_HOUR, Saving
from costs.transfer import FREE, NOT_METERED, Route, route
from nanochat.billing.machine import SINCE_VARIABLE, billed_since, identify, spot_price
from nanochat.cloud import is_ec2, known_cloud, skypilot_cluster
from nanochat.config import Execution, home, user_path
from nanochat.data.readers.text_file import read_text
from nanochat.errors import UserError
from nanochat.results.billing import last_heard
from nanochat.stop import clock
from nanochat.store.history import History
from nanochat.store.records import Billing
from nanochat.store.requests import this_job
from nanochat.store.storage import Store

USERS_TABLE, RATES_VARIABLE = "prices.csv", "NANOCHAT_RATES"
LONGEST_WAIT_S = 1800  # for a first machine; a worker that starts a run later than that has had machines before

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rates:
    """What `launch` quoted, as it tells the VM."""

    offers: list[Offer]  # of the machines that the job may get
    overheads: Overheads
    launched: float | None = None

    def as_environment(self) -> dict[str, str]:
        return {RATES_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def of_this_job(cls) -> "Rates":
        if not (told := json.loads(os.environ.get(RATES_VARIABLE, "{}"))):
            return cls([], Overheads() if "SKYPILOT_MANAGED_JOB_ID" in os.environ else Overheads(0))
        return cls([Offer(**each) for each in told["offers"]], Overheads(**told["overheads"]), told["launched"])


def offers() -> list[Offer]:
    own, catalogs = home() / USERS_TABLE, user_path(os.environ.get("SKY_RUNTIME_DIR", "~")) / ".sky/catalogs/v8"
    try:
        listed = [each for path in sorted(catalogs.glob("*/vms.csv")) for each in _catalog(path, path.stat().st_mtime)]
        return merged(read_offers(own, read_text(own, str(own))) if own.exists() else [], listed, shipped_offers())
    except BadPrices as error:
        raise UserError(str(error)) from error


@cache
def _catalog(path: Path, changed: float) -> list[Offer]:
    return read_catalog(path)


def find_billing(execution: Execution, hardware: str, gpus: int, nodes: int, store: Store) -> Billing:
    """The user's figure; else the launch's; else AWS's spot history; else the table. Otherwise the price is unknown."""
    cloud = known_cloud(execution.cloud) or str(skypilot_cluster().get("cloud", "")).lower() or None
    instance_type, zone, market = identify(known_cloud(execution.cloud))
    market, way, rates = market or execution.market, find_route(cloud, zone, store), Rates.of_this_job()

    def is_this_machine(offer: Offer) -> bool:
        if offer.cloud != cloud or rates.offers:  # a launch's offers differ only in their regions
            return offer.cloud == cloud
        if offer.instance_type and instance_type:
            return offer.instance_type == instance_type
        return offer.gpus == gpus and is_card(offer.gpu, hardware)

    alike = list(filter(is_this_machine, rates.offers or offers())) if cloud else []
    here = [offer for offer in alike if offer.region == _region(zone)] or alike
    offer = max(here, key=lambda offer: offer.price(market) or 0, default=None)
    overheads = rates.overheads if skypilot_cluster() and cloud not in NOT_METERED else Overheads(0, 0)
    billing = Billing(
        instance_type=instance_type,
        zone=zone,
        market=market,
        cloud=cloud,
        nodes=nodes,
        price_per_gb=way.send,
        price_per_gb_fetched=way.fetch,
        transfer_source=way.source,
        price_per_hour=None,
        price_source=None,
        on_demand_per_hour=offer.on_demand if offer and market != "on-demand" else None,
        since=clock.now(),
        disk_per_hour=overheads.disk_per_hour,
        controller_per_hour=overheads.controller_per_hour,
    )
    price, source = execution.price_per_hour, "--price-per-hour"
    if price is None and not rates.offers:
        price, source = aws_spot_price(billing, clock.now(), clock.now()), "AWS spot price history"
    if price is None and offer:
        price, source = offer.price(market), f"{'the launch' if rates.offers else 'price table'}: {offer.dated_source}"
    return billing if price is None else billing | {"price_per_hour": price, "price_source": source}


def start_billing(billing: Billing, before: History, started: float) -> Billing:
    """Claims the time since boot, and the time for which this job's controller has had no machine."""
    since = billed_since(started)
    if os.environ.get(SINCE_VARIABLE):
        alone_s = 0.0
    elif earlier := [attempt for attempt in before.attempts if attempt.info.get("job") == this_job()]:
        alone_s = max(since - last_heard(earlier[-1]), 0)
    else:
        alone_s = min(max(since - (Rates.of_this_job().launched or since), 0), LONGEST_WAIT_S) + CONTROLLER_IDLE_S
    return billing | {"since": since, "controller_alone_s": alone_s if billing["controller_per_hour"] else 0.0}


def aws_spot_price(billing: Billing, start: float, end: float) -> float | None:
    if (billing["cloud"], billing["market"]) != ("aws", "spot") or not billing["zone"]:
        return None
    from nanochat.store.s3 import CLIENT, as_os_errors, aws_session

    try:
        with as_os_errors("ec2:DescribeSpotPriceHistory"):
            ec2 = aws_session(is_ec2()).client("ec2", region_name=_region(billing["zone"]), config=CLIENT)
            return spot_price(ec2, str(billing["instance_type"]), billing["zone"], start, end)
    except OSError as error:
        log.warning("The spot price cannot be read from AWS: %s", error)
        return None


def _region(zone: str | None) -> str | None:
    """From us-east-2a on AWS, or us-east4-a on GCP."""
    region = re.match(r"[a-z-]+\d+", zone or "")
    return skypilot_cluster().get("region") or (region[0] if region else None)


def find_route(cloud: str | None, zone: str | None, store: Store) -> Route:
    if not store.remote or route(cloud) is FREE:
        return FREE
    region = store.aws_region()
    return route(cloud, region is not None, region == _region(zone))


def find_saving(billing: Billing, execution: Execution, size: float, store: Store) -> Saving:
    price, rate = billing["price_per_hour"], execution.preemptions_per_hour
    return Saving(
        size,
        find_route(billing["cloud"], billing["zone"], store),
        price and price * billing["nodes"],
        0.0 if billing["market"] == "on-demand" else PREEMPTIONS_PER_HOUR if rate is None else rate,
        NOTICE_S.get(str(billing["cloud"]), 0.0),
    )
