"""Check that this machine can train with these settings, and say how to mend what is wrong."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_settings, read_settings
from nanochat.errors import EXIT_FAILED, Exit
from nanochat.tracking.terminal import Terminal

add_arguments = add_settings


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    experiment, execution = read_settings(arguments)
    from nanochat.hardware.doctor import check_machine

    result = check_machine(experiment, execution, terminal)
    if not result["ok"]:
        raise Exit(EXIT_FAILED, result)
    return result
