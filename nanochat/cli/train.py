"""Start a run, resume it, or say that it has finished."""

import argparse
import contextlib
import os
import time
from typing import Any

from nanochat.cli.flags import add_settings, read_settings
from nanochat.cloud.identity import known_cloud
from nanochat.errors import Interrupted, StoreUnavailable
from nanochat.stop import Stop
from nanochat.tracking.console import Terminal

add_arguments = add_settings


def run(arguments: argparse.Namespace, terminal: Terminal) -> dict[str, Any]:
    from nanochat.cloud.notices import watching

    experiment, execution = read_settings(arguments)
    stop = Stop()
    if "MLFLOW_RUN_ID" in os.environ:
        stop.with_parent("mlflow run")
    with stop.on_signals(), watching(known_cloud(execution.cloud), stop) as preempted:
        try:
            with stop.at_once():
                from nanochat.cli.launch import launch

            return launch(experiment, execution, stop, terminal, arguments.started)
        except (Interrupted, StoreUnavailable):
            if preempted.is_set():
                _wait_to_be_taken(execution.notice_wait_seconds, terminal)
            raise


def _wait_to_be_taken(seconds: float, terminal: Terminal) -> None:
    """SkyPilot recovers a job whose VM vanishes, and AWS refunds a first hour only if it is the one to end it."""
    second_stop = Stop()
    with contextlib.suppress(Interrupted), second_stop.on_signals(), second_stop.at_once():
        terminal.say(f"Waiting up to {seconds:g} s for the VM to be taken.")
        time.sleep(seconds)
