"""Machine prices: from the user's file, else from SkyPilot's catalog, else from the table that is shipped here."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path

SHIPPED, CATALOG = Path(__file__).with_name("prices.csv"), "SkyPilot's catalog"
GPU_MEMORY_GB = {"A100": 42, "A100-80GB": 85, "H100": 85, "H200": 150, "B200": 191, "L40S": 48, "L4": 24}

# GCP's catalog prices a GPU and its machine apart, and only these machines take these GPUs.
GCP_HOSTS = {"A100": "a2-highgpu-{}g", "A100-80GB": "a2-ultragpu-{}g", "H100": "a3-highgpu-{}g"}


class BadPrices(ValueError):
    """The message names the file, the line and the remedy."""


@dataclass(frozen=True)
class Offer:
    """Dollars an hour for one machine. An empty region or type stands for any."""

    cloud: str
    region: str
    instance_type: str
    gpu: str
    gpus: int
    on_demand: float | None
    spot: float | None
    date: str
    source: str

    @property
    def key(self) -> tuple[str, str, int]:
        return self.cloud, self.gpu, self.gpus

    @property
    def dated_source(self) -> str:
        return f"{self.date}, {self.source}" if self.date else self.source

    def price(self, market: str | None) -> float | None:
        return {"spot": self.spot, "on-demand": self.on_demand}.get(str(market))


COLUMNS = [column.name for column in fields(Offer)]


def merged(*tables: Iterable[Offer]) -> list[Offer]:
    """For each cloud, GPU and count, the rows of the first table that has any."""
    offers: list[Offer] = []
    for table in tables:
        known = {offer.key for offer in offers}
        offers += (offer for offer in table if offer.key not in known)
    return offers


def shipped_offers() -> list[Offer]:
    return read_offers(SHIPPED, SHIPPED.read_text())


def read_offers(path: Path, text: str) -> list[Offer]:
    header, offers = text.lstrip().partition("\n")[0], []
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=header.count))
    try:
        filled = (row for row in ([cell.strip() for cell in row] for row in rows) if any(row))
        names = [name.lower().replace(" ", "_") for name in next(filled, COLUMNS)]
        if missing := {"cloud", "gpu", "gpus", "on_demand", "spot"} - set(names):
            raise ValueError(f"the header lacks {', '.join(sorted(missing))}")
        for cells in filled:
            if any(cells[len(names) :]):
                raise ValueError("it has more cells than the header")
            row = defaultdict(str, zip(names, cells, strict=False))
            if not (row["cloud"] and row["gpu"] and (count := re.fullmatch(r"([1-9][0-9]{0,3})(\.0*)?", row["gpus"]))):
                raise ValueError("it needs a cloud, a gpu, and a whole number of gpus")
            machine = row["cloud"].lower(), row["region"], row["instance_type"], row["gpu"].upper(), int(count[1])
            prices = _price(row["on_demand"]), _price(row["spot"])
            offers.append(Offer(*machine, *prices, row["date"], row["source"] or str(path)))
    except (ValueError, csv.Error) as error:
        raise BadPrices(
            f"{path}, line {rows.line_num}: {error}. Use the columns {','.join(COLUMNS)}, "
            "with prices such as 2.95, or empty."
        ) from error
    return offers


def read_catalog(path: Path) -> list[Offer]:
    """From one of SkyPilot's CLOUD/vms.csv files. A job may land in any zone, so a region has its dearest's price."""
    cloud, date = path.parent.name, str(datetime.fromtimestamp(path.stat().st_mtime, UTC).date())
    zones: dict[tuple[str, str, str, int], list[list[float]]] = defaultdict(list)
    try:
        rows = list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"), newline="")))
        hosts = {(row["InstanceType"], row.get("AvailabilityZone")): row for row in rows}
        for row in rows:
            if (gpu := row["AcceleratorName"]) not in GPU_MEMORY_GB or (
                gpus := int(float(row["AcceleratorCount"]))
            ) < 1:
                continue
            parts, kind = [row], row["InstanceType"]
            if not kind:
                kind = GCP_HOSTS.get(gpu, "?").format(gpus)
                parts.append(hosts.get((kind, row.get("AvailabilityZone")), {}))
            prices = [sum(float(part.get(name) or "nan") for part in parts) for name in ("Price", "SpotPrice")]
            zones[row["Region"], kind, gpu, gpus].append(prices)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise BadPrices(
            f"{path} is not a SkyPilot catalog ({error!r}). Delete it, and run `nanochat prices --refresh`."
        ) from error

    def dearest(prices: Iterable[float]) -> float | None:
        return max((round(price, 4) for price in prices if price > 0), default=None)  # 0 and NaN mean "not sold"

    offers = [
        Offer(cloud, *machine, dearest(each[0] for each in prices), dearest(each[1] for each in prices), date, CATALOG)
        for machine, prices in zones.items()
    ]
    return [offer for offer in offers if offer.on_demand or offer.spot]


def is_card(gpu: str, hardware: str) -> bool:
    """Whether a table's GPU, such as A100-80GB, is the card that the driver names."""
    words, wanted = (set(name.upper().replace("-", " ").split()) for name in (hardware, gpu))
    return wanted <= words and (gpu != "A100" or "80GB" not in words)


def _price(text: str) -> float | None:
    if not text:
        return None
    try:
        price = float(text.removeprefix("$"))
    except ValueError:
        price = math.nan
    if not 0 <= price < math.inf:
        raise ValueError(f"{text!r} is not a price")
    return price
