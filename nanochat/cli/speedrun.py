"""The whole pipeline: data, tokenizer, pretraining, CORE, fine-tuning, chat evaluation and one report."""

import argparse
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields

from nanochat.cli.flags import EVAL_EXECUTION, PRETRAINING_ONLY, Parser, add_fields, add_switch, given_settings
from nanochat.config import Execution, Experiment, Finetuning, Scoring, as_flags, read_fields
from nanochat.presets import SPEEDRUNS
from nanochat.store.provenance import training_sha256
from nanochat.store.records import Settings
from nanochat.store.storage import fingerprint
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker
from nanochat.train.settings import over_preset

_EXECUTION = [spec.name for spec in fields(Execution)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=SPEEDRUNS, default="d24", help="(default: d24)")
    parser.add_argument("--sft-data", default="mixture", metavar="DATA", help="sft's --data; by default the mixture")
    parser.add_argument("--sft-columns", metavar="TEXT", help="sft's --columns")
    add_switch(parser, "--sft-skip-bad-rows", "sft's --skip-bad-rows")
    parser.add_argument("--sft-iterations", metavar="N", help="steps of fine-tuning")
    parser.add_argument("--max-per-task", metavar="N", help="examples per chat task")
    add_fields(parser, Finetuning, only=["chat_sets"])
    add_fields(parser.add_argument_group("pretraining"), Experiment)
    execution = parser.add_argument_group("execution; budgets hold over both training stages")
    add_fields(execution, Execution, only=set(_EXECUTION) - {"dry_run", "project_steps", "from_"})


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    with closing(Tracker("MLFLOW_RUN_ID" in os.environ, terminal)):  # the stages have rows of their own
        stages = _settings_by_stage(arguments)
        from nanochat.study.speedrun import speedrun

        return speedrun(*stages, arguments.json, arguments.stop, terminal)


def _settings_by_stage(arguments: argparse.Namespace) -> tuple[Settings, Settings, Settings]:
    preset, given = SPEEDRUNS[arguments.preset], vars(arguments)
    experiment, execution = over_preset(preset["train"], given_settings(arguments))
    length = {"num_iterations": experiment.num_iterations, "num_data_shards": experiment.num_data_shards}
    train = preset["train"] | given_settings(arguments) | length
    name = execution.run_name or f"speedrun-{fingerprint(vars(experiment), training_sha256())[:8]}"
    sets = {"chat_sets": given["chat_sets"]} if "chat_sets" in given else {}
    shared = {key: value for key, value in train.items() if key in _EXECUTION}
    sft = {key: value for key, value in shared.items() if key not in PRETRAINING_ONLY} | preset["sft"] | sets
    sft |= {"model": name, "run_name": f"{name}-sft", "data": arguments.sft_data}
    sft |= {"encoding": experiment.encoding} if experiment.encoding and arguments.sft_data != "mixture" else {}
    own = {"num_iterations": "sft_iterations", "columns": "sft_columns", "skip_bad_rows": "sft_skip_bad_rows"}
    sft |= {key: given[name] for key, name in own.items() if given[name]}
    evaluation = {key: value for key, value in shared.items() if key in EVAL_EXECUTION} | preset["eval"] | sets
    evaluation |= {"model": f"{name}-sft", "what": "chat"}
    evaluation |= {"max_per_task": arguments.max_per_task} if arguments.max_per_task else {}

    # A later stage's mistakes, before the first spends anything.
    for stage, kind, settings in (("sft", Finetuning, sft), ("eval", Scoring, evaluation)):
        parser = Parser(prog=f"nanochat {stage}")
        add_fields(parser, kind)
        add_fields(parser, Execution)
        read_fields(kind, vars(parser.parse_args(as_flags(settings))))
    return train | {"run_name": name}, sft, evaluation
