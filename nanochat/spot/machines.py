"""Which machines a job may take: those of one cloud and market, where its whole bill is lowest."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from botocore.config import Config

from costs.estimate import Workload, quote
from costs.ledger import Overheads
from costs.prices import Offer
from nanochat.billing.estimate import at_given_price, measured_speeds, preemption_rate
from nanochat.billing.pricing import offers
from nanochat.config import Execution
from nanochat.errors import UserError
from nanochat.results.summary import Summary
from nanochat.spot.task import Machine, cloud_of, gpus_of, region_of
from nanochat.store.s3 import CLIENT, as_os_errors, is_aws

MOST_DEARER = 1.5  # than the cheapest region, so that the default limit pays for a run in any of them
QUOTAS = {True: "L-7212CCBC", False: "L-417A185B"}  # vCPUs of P instances, on spot and on demand
VCPUS = {("H100", 1): 16, ("H100", 8): 192, ("A100", 8): 96, ("A100-80GB", 8): 96}


@dataclass(frozen=True)
class Choice:
    machine: Machine  # with the offer's region, type and market
    offer: Offer
    quote: dict[str, Any]


@dataclass(frozen=True)
class Market:
    machines: list[Machine]
    nodes: int
    runs: list[Summary]
    has_quota: Callable[[Machine], bool]

    def cheapest(self, work: Workload, execution: Execution) -> list[Choice]:
        """Cheapest first. Empty if no machine has both a price and a speed."""
        listed = sorted(self._listed(work, execution), key=lambda choice: choice.quote["cost_usd"])
        if best := next((choice for choice in listed if self.has_quota(choice.machine)), None):
            where, most_usd = (best.offer.cloud, best.quote["market"]), MOST_DEARER * best.quote["cost_usd"]
            alike = [each for each in listed if (each.offer.cloud, each.quote["market"]) == where]
            near = [each for each in alike if each.quote["cost_usd"] <= most_usd]
            chosen = [(each.machine, each.offer) for each in near if self.has_quota(each.machine)]
        elif execution.price_per_hour is not None:
            first = self.machines[0]
            chosen = [(first, Offer(cloud_of(first), region_of(first), "", *gpus_of(first), None, None, "", ""))]
        else:
            chosen = []
        # A given price would make every cloud look as cheap as the one that is meant, so it comes in only now.
        priced = (self._choice(machine, at_given_price(offer, execution), work, execution) for machine, offer in chosen)
        choices = list(filter(None, priced))
        if (listed or choices) and not any(self.has_quota(each.machine) for each in choices):
            raise UserError(
                'Your quota on AWS is too low for this machine. In Service Quotas, raise "All P Spot Instance '
                'Requests" to 16 vCPUs for each machine with one H100, or 192 with eight.'
            )
        return choices

    def overheads(self, work: Workload) -> Overheads:
        size = re.match(r"\d+", str(self.machines[0].get("disk_size", "")))
        return replace(work.overheads, disk_gb=float(size[0]) if size else 256)  # SkyPilot's default

    def _listed(self, work: Workload, execution: Execution) -> Iterator[Choice]:
        for machine in self.machines:
            markets = {bool(machine.get("use_spot"))} | ({False} if execution.price_per_hour is None else set())
            for offer in (offer for offer in offers() if _is_for(offer, machine)):
                place = machine["infra"] if region_of(machine) else f"{offer.cloud}/{offer.region}".rstrip("/")
                kind = {"instance_type": offer.instance_type} if offer.instance_type else {}
                pinned = (machine | {"infra": place, **kind, "use_spot": spot} for spot in markets)
                yield from filter(None, (self._choice(each, offer, work, execution) for each in pinned))

    def _choice(self, machine: Machine, offer: Offer, work: Workload, execution: Execution) -> Choice | None:
        market, overheads = "spot" if machine.get("use_spot") else "on-demand", self.overheads(work)
        if (price := offer.price(market)) is None:
            return None
        whole = replace(offer, gpus=offer.gpus * self.nodes, spot=price * self.nodes, on_demand=price * self.nodes)
        work = replace(work, overheads=replace(overheads, disk_gb=overheads.disk_gb * self.nodes))
        speeds, preemptions = measured_speeds(work, execution, self.runs), preemption_rate(execution, self.runs)[0]
        row = quote(work, whole, market, speeds, preemptions * self.nodes)
        return Choice(machine, offer, row | {"over_budget": None}) if row else None


def _is_for(offer: Offer, machine: Machine) -> bool:
    asked = (region_of(machine), offer.region), (machine.get("instance_type"), offer.instance_type)
    same_place = all(not wanted or not has or wanted == has for wanted, has in asked)
    return same_place and offer.key == (cloud_of(machine), *gpus_of(machine))


def aws_quota(session: Any, region: str, spot: bool) -> float | None:
    """In vCPUs; None if it cannot be read."""
    config = CLIENT.merge(Config(retries={"total_max_attempts": 1}))
    client = session.client("service-quotas", region or session.region_name or "us-east-1", config=config)
    if is_aws(client) != is_aws(session.client("s3")):  # these keys are another provider's
        return None
    try:
        with as_os_errors("servicequotas:GetServiceQuota"):
            return float(client.get_service_quota(ServiceCode="ec2", QuotaCode=QUOTAS[spot])["Quota"]["Value"])
    except (OSError, KeyError):
        return None
