"""Start a run, resume it, or say that it has finished."""

import argparse
from collections.abc import Mapping
from functools import partial

from nanochat.cli.flags import add_settings, read_settings
from nanochat.device.processes import hand_over_if_many
from nanochat.tracking.terminal import Terminal
from nanochat.train.command import stoppable

add_arguments = add_settings


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object] | None:
    experiment, execution = read_settings(arguments)
    hand_over_if_many(
        arguments.argv, execution, arguments.stop
    )  # with several GPUs, starts a child for each, and exits
    with stoppable(execution, arguments.started, terminal, arguments.stop) as command:
        with command.stop.interruptible():
            from nanochat.train.branch import make_branch_job
            from nanochat.train.job import make_job
            from nanochat.train.trainer import train

        job_for_ranks = partial(make_branch_job if execution.from_ else make_job, experiment, execution)
        return train(job_for_ranks, command)
