"""A SkyPilot task's file, as the further flags for `sky jobs launch` change it."""

import argparse
import os
import re
import shlex
from typing import Any

import yaml

from nanochat.config import user_path
from nanochat.errors import UserError
from nanochat.spot.skypilot import checkout

Machine = dict[str, Any]  # one of a task's choices of resources


class Task:
    def __init__(self, path: str, sky_args: str) -> None:
        try:
            given, self.more = _parser().parse_known_args(shlex.split(sky_args))
            self.content = yaml.safe_load(user_path(path).read_bytes())
            self.envs: dict[str, str] = self.content["envs"] | _variables(given.env, given.env_file)
            self.secrets = _variables(given.secret, given.secret_file)
            self.preset, self.store = self.envs["PRESET"], self.envs["STORE"]
            self.nodes = int(given.num_nodes or self.content.get("num_nodes", 1))
            self.machines = _machines(dict(self.content["resources"]), given)
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError, argparse.ArgumentError) as error:
            raise UserError(
                f"--sky {path} and --sky-args cannot be read ({error}). Use a task like sky/h100_spot.yaml."
            ) from error
        if self.store == "s3" and (usual := os.environ.get("NANOCHAT_STORE", "")).startswith("s3://"):
            self.store = usual  # where `show` and `stop` will look
        for name in (name for name in ("SETTINGS", "RUN_NAME") if self.envs.get(name)):
            raise UserError(f"The task sets {name}, which this command would replace. Give that as flags instead.")

    def seconds(self, name: str, default: str) -> float:
        """One of the task's limits, written as `sleep` and `timeout` take it."""
        given = str(self.envs.get(name, default))
        if not (limit := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smhd])", given)) or not float(limit[1]):
            raise UserError(f"{name} is {given!r}. Use a duration such as 90m or 2h.")
        return float(limit[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[limit[2]]

    def on(self, machines: list[Machine]) -> dict[str, Any]:
        """The file for a job that takes the first of these machines that can be had."""
        shipped = yaml.safe_load((checkout() / "sky/h100_spot.yaml").read_bytes())  # its callback keeps the limits
        callbacks = [each["event_callback"] for each in (shipped, self.content) if "event_callback" in each]
        return self.content | {
            "resources": {"ordered": machines} if machines[1:] else machines[0],
            "num_nodes": self.nodes,
            "envs": self.envs,
            "api_server_access": False,
            "event_callback": "\n".join(f"({script}\n)" for script in dict.fromkeys(callbacks)),
        }


def cloud_of(machine: Machine) -> str:
    return str(machine.get("infra") or "").partition("/")[0].lower()


def region_of(machine: Machine) -> str:
    return [*str(machine.get("infra")).split("/"), ""][1]


def gpus_of(machine: Machine) -> tuple[str, int]:
    gpu, _, count = str(machine.get("accelerators")).upper().partition(":")
    return gpu, int(count) if count.isdigit() else 1


def _parser() -> argparse.ArgumentParser:
    """The flags that bear on the quote or carry secrets. They go into the file, and the others go to SkyPilot."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--infra", "--cloud", "--region", "--zone", "--num-nodes", "--env-file", "--secret-file"):
        parser.add_argument(name)
    parser.add_argument("--gpus", dest="accelerators")
    parser.add_argument("--instance-type", "-t")
    parser.add_argument("--disk-size")
    parser.add_argument("--use-spot", action=argparse.BooleanOptionalAction)
    parser.add_argument("--env", action="append", default=[])
    parser.add_argument("--secret", action="append", default=[])
    return parser


def _variables(words: list[str], file: str | None) -> dict[str, str]:
    """As SkyPilot reads them: a name without a value takes this shell's."""
    from dotenv import dotenv_values

    found = {}
    if file:
        with user_path(file).open(encoding="utf-8-sig") as stream:
            found = {name: value or "" for name, value in dotenv_values(stream=stream).items()}
    for name, has_value, value in (word.partition("=") for word in words):
        if not has_value and name not in os.environ:
            raise ValueError(f"{name} is not set")
        found[name] = value if has_value else os.environ[name]
    return found


def _machines(resources: Machine, given: argparse.Namespace) -> list[Machine]:
    options = resources.pop("any_of", None) or resources.pop("ordered", [{}])
    changes = {key: getattr(given, key) for key in ("accelerators", "use_spot", "instance_type", "disk_size")}
    machines: list[Machine] = []
    for machine in (resources | option | {k: v for k, v in changes.items() if v is not None} for option in options):
        place = str(given.infra or machine.pop("infra", None) or "").split("/")
        for index, part in enumerate(("cloud", "region", "zone")):
            own = machine.pop(part, None)
            if value := getattr(given, part) or (None if given.infra else own):
                place += ["*"] * (index + 1 - len(place))
                place[index] = value
        machine["infra"] = "/".join(place) or None
        if machine not in machines:
            machines.append(machine)
    return machines
