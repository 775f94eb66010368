"""Which cloud this machine is on, and what its metadata service says: what the VM is, and whether it is to be taken."""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from requests import Response

METADATA_URL = "http://169.254.169.254"  # the same link-local address on all three clouds

Notice = Literal["preemption", "risk"] | None
log = logging.getLogger(__name__)


def skypilot_cluster() -> dict[str, Any]:
    try:
        return dict(json.loads(os.environ.get("SKYPILOT_CLUSTER_INFO", "{}")))
    except (ValueError, TypeError):
        return {}


def known_cloud(setting: str = "auto") -> str | None:
    """The cloud that `--cloud` or SkyPilot names, if its notices can be watched. Nothing is contacted."""
    name = str(skypilot_cluster().get("cloud")).lower() if setting == "auto" else setting
    return name if name in _SERVICES else None


def is_ec2() -> bool:
    vendor = Path("/sys/class/dmi/id/sys_vendor")
    return known_cloud() == "aws" or (os.access(vendor, os.R_OK) and vendor.read_text().strip() == "Amazon EC2")


class Metadata(ABC):
    timeout_s = 2.0

    def __init__(self, url: str) -> None:
        import requests  # which most commands do without

        self.url, self.session = url, requests.Session()
        self.session.trust_env = False  # never through a proxy

    def request(self, path: str, headers: dict[str, str], method: str = "GET") -> "Response":
        url = self.url + path
        return self.session.request(method, url, headers=headers, timeout=self.timeout_s, allow_redirects=False)

    @abstractmethod
    def poll(self) -> Notice:
        """Raises if the service gives no clear answer, which is never taken for "no notice"."""

    @abstractmethod
    def identity(self) -> tuple[str, str, str]:
        """Instance type, zone, and spot or on-demand."""


class Aws(Metadata):
    _token = ""

    def poll(self) -> Notice:
        if self._has("spot/instance-action"):
            return "preemption"
        return "risk" if self._has("events/recommendations/rebalance") else None

    def identity(self) -> tuple[str, str, str]:
        items = ("instance-type", "placement/availability-zone", "instance-life-cycle")
        kind, zone, life_cycle = (_ok(self._get(item)).text.strip() for item in items)
        return kind, zone, "spot" if life_cycle == "spot" else "on-demand"

    def _has(self, item: str) -> bool:
        response = self._get(item)
        return response.status_code != HTTPStatus.NOT_FOUND and isinstance(_ok(response).json(), dict)

    def _get(self, item: str) -> "Response":
        path = f"/latest/meta-data/{item}"
        response = self.request(path, {"X-aws-ec2-metadata-token": self._token}) if self._token else None
        if response is None or response.status_code == HTTPStatus.UNAUTHORIZED:
            lasts = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            self._token = _ok(self.request("/latest/api/token", lasts, "PUT")).text
            response = self.request(path, {"X-aws-ec2-metadata-token": self._token})
        return response


class Gcp(Metadata):
    def poll(self) -> Notice:
        return "preemption" if self._get("preempted") == "TRUE" else None

    def identity(self) -> tuple[str, str, str]:
        kind, zone = (self._get(item).rpartition("/")[2] for item in ("machine-type", "zone"))
        return kind, zone, "spot" if self._get("scheduling/preemptible") == "TRUE" else "on-demand"

    def _get(self, item: str) -> str:
        return _ok(self.request(f"/computeMetadata/v1/instance/{item}", {"Metadata-Flavor": "Google"})).text.strip()


class Azure(Metadata):
    timeout_s = 130.0  # the first call can take two minutes
    _name = ""

    def poll(self) -> Notice:
        self._name = self._name or self._get("/metadata/instance/compute/name?api-version=2021-02-01&format=text").text
        events = self._get("/metadata/scheduledevents?api-version=2020-07-01").json()["Events"]
        self.timeout_s = Metadata.timeout_s
        ours = any(event["EventType"] == "Preempt" and self._name in event["Resources"] for event in events)
        return "preemption" if ours else None

    def identity(self) -> tuple[str, str, str]:
        self.timeout_s = Metadata.timeout_s  # only the first call for events is slow
        compute = self._get("/metadata/instance/compute?api-version=2021-02-01").json()
        return compute["vmSize"], compute["location"], "spot" if compute["priority"] == "Spot" else "on-demand"

    def _get(self, path: str) -> "Response":
        return _ok(self.request(path, {"Metadata": "true"}))


def _ok(response: "Response") -> "Response":
    response.raise_for_status()
    return response


_SERVICES: dict[str, Callable[[str], Metadata]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}


def metadata_for(cloud: str | None) -> Metadata | None:
    url = os.environ.get("NANOCHAT_METADATA_URL")
    if cloud == "aws" and not url and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        log.warning("AWS_EC2_METADATA_DISABLED is set, so preemption notices are not watched.")
        return None
    return _SERVICES[cloud](url or METADATA_URL) if cloud else None
