"""Dollars from time and price. None is unknown, which is never the same as free."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

PARTS = ("setup", "data", "compile", "training", "evaluation", "checkpointing", "lost")
LEFT_OUT = "a VM's minutes before the trainer's first word and after its last, storage, and AWS's first-hour refund"
CONTROLLER_PER_HOUR, CONTROLLER_IDLE_S = 0.25, 600.0  # a managed job's, by SkyPilot's documentation
DISK_PER_GB_HOUR = 0.12 / 730  # an assumption: these clouds list an SSD at 7 to 17 cents a month


@dataclass(frozen=True)
class Overheads:
    """What a cloud bills beside the machine itself."""

    controller_per_hour: float = CONTROLLER_PER_HOUR  # jobs that are launched together each have a share
    disk_gb: float = 100

    @property
    def disk_per_hour(self) -> float:
        return self.disk_gb * DISK_PER_GB_HOUR


@dataclass(frozen=True)
class Entry:
    """One attempt. Prices are dollars an hour for one machine."""

    seconds: Mapping[str, float]  # by part
    price_per_hour: float | None
    nodes: int = 1
    on_demand_per_hour: float | None = None
    transfer_gb: float = 0.0  # in both directions
    price_per_gb: float | None = 0.0
    fetched_gb: float = 0.0  # the part that has a rate of its own
    price_per_gb_fetched: float | None = 0.0
    disk_per_hour: float = 0.0
    controller_per_hour: float = 0.0
    controller_alone_s: float = 0.0  # its wait for this attempt's machine, and its idle time after the job

    @property
    def wall_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def transfer_usd(self) -> float:
        return sum(gb * rate for gb, rate in self._directions() if rate)

    @property
    def disk_usd(self) -> float:
        return self.wall_s / 3600 * self.disk_per_hour * self.nodes

    @property
    def controller_usd(self) -> float:
        return (self.wall_s + self.controller_alone_s) / 3600 * self.controller_per_hour

    @property
    def unpriced_gb(self) -> float:
        return sum(gb for gb, rate in self._directions() if rate is None)

    def _directions(self) -> list[tuple[float, float | None]]:
        return [(self.transfer_gb - self.fetched_gb, self.price_per_gb), (self.fetched_gb, self.price_per_gb_fetched)]

    @property
    def cost_usd(self) -> float | None:
        machines = dollars(self.wall_s, self.price_per_hour, self.nodes)
        return total([machines, self.transfer_usd, self.disk_usd, self.controller_usd])


class Part(TypedDict):
    seconds: float
    usd: float | None


class Statement(TypedDict):
    wall_s: float
    cost_usd: float | None
    parts: dict[str, Part]
    transfer_gb: float
    transfer_usd: float
    disk_usd: float
    controller_usd: float
    unpriced_gb: float  # transfer at an unknown rate, which the cost leaves out
    on_demand_usd: float | None
    saving_usd: float | None
    left_out: str


def dollars(seconds: float, price_per_hour: float | None, nodes: int = 1) -> float | None:
    return None if price_per_hour is None else seconds / 3600 * price_per_hour * nodes


def total(amounts: Iterable[float | None]) -> float | None:
    amounts = list(amounts)
    return None if None in amounts or not amounts else sum(amount or 0.0 for amount in amounts)


def statement(entries: Sequence[Entry]) -> Statement:
    """Time and dollars by part; with the transfer, the disk and the controller, the parts sum to the whole."""
    cost, transfer = total(entry.cost_usd for entry in entries), sum(entry.transfer_usd for entry in entries)
    on_demand = total(
        total([dollars(e.wall_s - e.seconds.get("lost", 0), e.on_demand_per_hour, e.nodes), e.transfer_usd, e.disk_usd])
        for e in entries
    )
    return {
        "wall_s": sum(entry.wall_s for entry in entries),
        "cost_usd": cost,
        "parts": {
            part: {
                "seconds": sum(entry.seconds.get(part, 0.0) for entry in entries),
                "usd": total(
                    dollars(entry.seconds.get(part, 0.0), entry.price_per_hour, entry.nodes) for entry in entries
                ),
            }
            for part in PARTS
        },
        "transfer_gb": sum(entry.transfer_gb for entry in entries),
        "transfer_usd": transfer,
        "disk_usd": sum(entry.disk_usd for entry in entries),
        "controller_usd": sum(entry.controller_usd for entry in entries),
        "unpriced_gb": sum(entry.unpriced_gb for entry in entries),
        "on_demand_usd": on_demand,
        "saving_usd": None if cost is None or on_demand is None else on_demand - cost,
        "left_out": LEFT_OUT,
    }
