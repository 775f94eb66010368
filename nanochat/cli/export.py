"""Write a model for upstream nanochat or for transformers, or log it to MLflow."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch
from nanochat.config import user_path
from nanochat.errors import UserError
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", help="where to write; without it, --format mlflow logs the model to its run"
    )
    parser.add_argument("--model", required=True, metavar="M", help="a run's name, an MLflow run id, or a checkpoint")
    parser.add_argument(
        "--format",
        choices=("upstream", "hf", "mlflow"),
        default="upstream",
        help="upstream's NANOCHAT_BASE_DIR, a transformers model or an MLflow model (default: upstream)",
    )
    add_switch(parser, "--stored-code", "run and ship the model's code as the run stored it, not as it is now")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    if not arguments.folder and arguments.format != "mlflow":
        raise UserError("A folder to write to is required: nanochat export FOLDER --model NAME.")
    from nanochat.export.formats import export_hugging_face, export_mlflow, log_model
    from nanochat.export.upstream import export_upstream

    model = arguments.model, arguments.store, arguments.stored_code
    if not arguments.folder:
        uri = log_model(*model)
        terminal.say(f"MLflow has the model as {uri}.")
        return {"model": uri}
    folder = user_path(arguments.folder)
    if arguments.format == "upstream":
        written = export_upstream(*model, folder)
        terminal.say(f"Wrote {written}. In upstream, set NANOCHAT_BASE_DIR={folder}.")
        return {"model": str(written)}
    error = (export_hugging_face if arguments.format == "hf" else export_mlflow)(*model, folder)
    terminal.say(f"Wrote {folder}. Loaded again, it gives the model's logits with a largest error of {error:.2g}.")
    return {"model": str(folder), "logit_error": error}
