"""Which cloud this machine is on, found without contacting anything."""

import json
import os
from pathlib import Path
from typing import Any

CLOUDS = ("aws", "gcp", "azure")


def skypilot_cluster() -> dict[str, Any]:
    try:
        return dict(json.loads(os.environ.get("SKYPILOT_CLUSTER_INFO", "{}")))
    except (ValueError, TypeError):
        return {}


def known_cloud(setting: str = "auto") -> str | None:
    """The cloud that `--cloud` or SkyPilot names, if its notices can be watched."""
    name = str(skypilot_cluster().get("cloud")).lower() if setting == "auto" else setting
    return name if name in CLOUDS else None


def is_ec2() -> bool:
    vendor = Path("/sys/class/dmi/id/sys_vendor")
    return known_cloud() == "aws" or (os.access(vendor, os.R_OK) and vendor.read_text().strip() == "Amazon EC2")
