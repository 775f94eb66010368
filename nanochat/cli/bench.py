"""Measure a training step on this machine; downloads nothing."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_settings, add_switch, read_settings, whole_number
from nanochat.config import user_path
from nanochat.device.processes import hand_over_if_many
from nanochat.errors import UserError
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=whole_number, default=10, metavar="N", help="steps to time (default: 10)")
    parser.add_argument("--profile", nargs="?", const="trace.json", metavar="FILE", help="write a trace of one step")
    add_switch(parser, "--variants", "also time other kernels, and FP8 against bf16 (default: on)", default=True)
    add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    experiment, execution = read_settings(arguments)
    if arguments.steps < 1:
        raise UserError("--steps must be at least 1.")
    profile = user_path(arguments.profile) if arguments.profile else None
    if profile and not profile.parent.is_dir():
        raise UserError(f"The folder of --profile {arguments.profile} does not exist. Create it.")
    hand_over_if_many(arguments.argv, execution, arguments.stop)
    from nanochat.hardware.bench import run_bench

    return run_bench(experiment, execution, terminal, arguments.steps, profile, arguments.variants)
