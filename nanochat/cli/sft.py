"""Fine-tune a base model on conversations; resumes as `train` does."""

import argparse
from collections.abc import Mapping
from dataclasses import fields
from functools import partial

from nanochat.cli.flags import PRETRAINING_ONLY, add_fields, whole_number
from nanochat.config import Execution, Finetuning, read_fields
from nanochat.device.processes import hand_over_if_many
from nanochat.errors import UserError
from nanochat.tracking.terminal import Terminal
from nanochat.train.command import stoppable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "show the first N conversations (default: 3) with their trained tokens marked, and train nothing"
    parser.add_argument("--preview", nargs="?", const=3, default=0, type=whole_number, metavar="N", help=about)
    add_fields(parser.add_argument_group("experiment (fixed for the run)"), Finetuning)
    wanted = [spec.name for spec in fields(Execution) if spec.name not in PRETRAINING_ONLY]
    add_fields(parser.add_argument_group("execution (may change on resume)"), Execution, only=wanted)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object] | None:
    settings, execution = read_fields(Finetuning, vars(arguments)), read_fields(Execution, vars(arguments))
    if arguments.preview < 0:
        raise UserError(f"--preview is {arguments.preview}; it must be a number of conversations.")
    if arguments.preview:
        from nanochat.train.sft import preview

        return preview(settings, execution, arguments.preview, terminal)
    hand_over_if_many(arguments.argv, execution, arguments.stop)
    with stoppable(execution, arguments.started, terminal, arguments.stop) as command:
        with command.stop.interruptible():
            from nanochat.train.sft import make_job
            from nanochat.train.trainer import train

        return train(partial(make_job, settings, execution), command)
