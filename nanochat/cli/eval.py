"""Score a model: val_bpb, CORE and samples."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import EVAL_EXECUTION, add_fields, add_switch
from nanochat.config import Execution, Scoring, read_fields
from nanochat.tracking.terminal import Terminal
from nanochat.train.command import stoppable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Scoring)
    add_switch(
        parser, "--allow-trained-text", "if the training text has gone, print bits per byte but do not record it"
    )
    add_fields(parser, Execution, only=EVAL_EXECUTION)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    request, execution = read_fields(Scoring, vars(arguments)), read_fields(Execution, vars(arguments))
    with stoppable(execution, arguments.started, terminal, arguments.stop) as command:
        with command.stop.interruptible():
            from nanochat.evaluate import evaluate

        return evaluate(request, command, arguments.allow_trained_text)
