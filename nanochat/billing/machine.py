"""What this machine is, since when it has been billed, and what AWS charges for it."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nanochat.cloud import metadata_for, skypilot_cluster
from nanochat.config import home
from nanochat.stop import clock
from nanochat.store.storage import LocalStore

SINCE_VARIABLE = "NANOCHAT_BILLED_UNTIL"  # a worker's word for when the bill of its last run ended
_NOT_BOOTED_FOR_US = {"slurm", "kubernetes", "ssh", "runpod", "vast", "none"}  # shared hosts and containers

log = logging.getLogger(__name__)


def identify(cloud: str | None) -> tuple[str, str, str] | tuple[None, None, None]:
    """Instance type, zone, and spot or on-demand."""
    try:
        if metadata := metadata_for(cloud):
            return metadata.identity()
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("This machine's type cannot be read, so its price cannot be looked up: %s", error)
    return None, None, None


def billed_since(started: float) -> float:
    """The VM's boot if SkyPilot made the VM for this job and nothing has been billed for that boot; else `started`."""
    if since := os.environ.get(SINCE_VARIABLE):
        return float(since)
    is_first_job = os.environ.get("SKYPILOT_INTERNAL_JOB_ID") == "1"
    if not is_first_job or str(skypilot_cluster().get("cloud")).lower() in _NOT_BOOTED_FOR_US:
        return started
    boot_id, uptime_s = _boot()
    return clock.now() - uptime_s if LocalStore(home()).create(f"billed-boots/{boot_id}", b"") else started


def _boot() -> tuple[str, float]:
    boot_id, uptime = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/uptime").read_text()
    return boot_id.strip(), float(uptime.split()[0])


def spot_price(ec2: Any, instance_type: str, zone: str, start: float, end: float) -> float | None:
    """The mean over the period. AWS answers in pages, unsorted, and includes the last change before the start."""
    pages = ec2.get_paginator("describe_spot_price_history").paginate(
        InstanceTypes=[instance_type],
        AvailabilityZone=zone,
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.fromtimestamp(start, UTC),
        EndTime=datetime.fromtimestamp(end, UTC),
    )
    changes = sorted(
        (item["Timestamp"].timestamp(), float(item["SpotPrice"])) for page in pages for item in page["SpotPriceHistory"]
    )
    if not changes or end <= start:
        return changes[-1][1] if changes else None
    edges = [start, *(min(max(at, start), end) for at, _ in changes[1:]), end]
    return sum(price * (edges[i + 1] - edges[i]) for i, (_, price) in enumerate(changes)) / (end - start)
