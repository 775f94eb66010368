"""Start a run, resume it, or say that it has finished."""

import argparse
import os
from typing import Any

from nanochat.cli.flags import add_settings, read_settings
from nanochat.stop import Stop
from nanochat.tracking.console import Terminal

add_arguments = add_settings


def run(arguments: argparse.Namespace, terminal: Terminal) -> dict[str, Any]:
    experiment, execution = read_settings(arguments)
    stop = Stop()
    if "MLFLOW_RUN_ID" in os.environ:
        stop.with_parent("mlflow run")
    with stop.on_signals():
        with stop.at_once():
            from nanochat.cli.launch import launch

        return launch(experiment, execution, stop, terminal, arguments.started)
