"""Check a run, quote it, and start it on a spot GPU as a managed job."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_launch_arguments, add_settings, given_flags, launch_switches, read_settings
from nanochat.spot.skypilot import checkout
from nanochat.spot.task import Task
from nanochat.tracking.terminal import Terminal
from nanochat.train.settings import Point


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_arguments(parser, "the task; by default sky/h100_spot.yaml, or sky/a100_spot.yaml for its preset")
    add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    usual = "a100_spot.yaml" if arguments.preset == "a100_dryrun" else "h100_spot.yaml"
    task = Task(arguments.sky or str(checkout() / "sky" / usual), arguments.sky_args)
    vars(arguments).update({"store": task.store} | vars(arguments), preset=arguments.preset or task.preset)
    experiment, execution = read_settings(arguments)
    point = Point(execution.run_name or "", given_flags(arguments), experiment, execution)
    from nanochat.spot.launch import launch

    return launch([point], task, arguments.stop, terminal, **launch_switches(arguments))
