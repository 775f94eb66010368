"""The three clouds' metadata services, on loopback."""

import contextlib
import json
from types import SimpleNamespace

from helpers import QuietHandler, serving

AWS_IDENTITY = {
    "instance-type": "p5.4xlarge",
    "placement/availability-zone": "us-east-2a",
    "instance-life-cycle": "spot",
}
GCP_IDENTITY = {
    "machine-type": "projects/1/machineTypes/a3-highgpu-1g",
    "zone": "projects/1/zones/us-central1-a",
    "scheduling/preemptible": "TRUE",
}


@contextlib.contextmanager
def metadata_server():
    vm = SimpleNamespace(preempted=False, at_risk=False, token="first", polls=0, broken=False, identifies=False)

    class Handler(QuietHandler):
        def do_PUT(self):
            asked = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
            self.reply(200 if asked else 400, vm.token.encode())

        def do_GET(self):
            status, body = (500, "") if vm.broken else self.answer()
            vm.polls += 1
            self.reply(status, (body if isinstance(body, str) else json.dumps(body)).encode())

        def answer(self):
            if self.path.startswith("/latest/meta-data/"):
                if self.headers["X-aws-ec2-metadata-token"] != vm.token:
                    return 401, ""
                if item := AWS_IDENTITY.get(self.path.removeprefix("/latest/meta-data/")) if vm.identifies else None:
                    return 200, item
                if self.path.endswith("/spot/instance-action") and vm.preempted:
                    return 200, {"action": "terminate", "time": "2030-01-01T00:00:00Z"}
                if self.path.endswith("/events/recommendations/rebalance") and vm.at_risk:
                    return 200, {"noticeTime": "2030-01-01T00:00:00Z"}
            elif self.path == "/computeMetadata/v1/instance/preempted" and self.headers["Metadata-Flavor"] == "Google":
                return 200, str(vm.preempted).upper()
            elif self.headers["Metadata-Flavor"] == "Google" and vm.identifies:
                return 200, GCP_IDENTITY[self.path.removeprefix("/computeMetadata/v1/instance/")]
            elif self.headers["Metadata"] == "true" and "/instance/compute?" in self.path and vm.identifies:
                return 200, {"vmSize": "Standard_NC40ads_H100_v5", "location": "eastus", "priority": "Spot"}
            elif self.headers["Metadata"] == "true" and self.path.startswith("/metadata/instance/compute/name?"):
                return 200, "ours"
            elif self.headers["Metadata"] == "true" and self.path == "/metadata/scheduledevents?api-version=2020-07-01":
                events = [("Preempt", "ours-2"), ("Freeze", "ours")] + [("Preempt", "ours")] * vm.preempted
                return 200, {"Events": [{"EventType": kind, "Resources": [name]} for kind, name in events]}
            return 404, ""

    with serving(Handler) as vm.url:
        yield vm
