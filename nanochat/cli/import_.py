"""Make a run of an export that was trained elsewhere, or of a model in upstream nanochat's cache folder."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch
from nanochat.config import Execution, user_path
from nanochat.errors import UserError
from nanochat.store.locations import open_store
from nanochat.store.run import Run
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="what a trainer saved, adapters merged; or upstream's ~/.cache/nanochat")
    parser.add_argument("--run-name", required=True, metavar="NAME")
    add_store(parser)
    export = parser.add_argument_group("for an export")
    export.add_argument("--from", dest="from_", metavar="M", help="the model that was exported, if it has moved")
    add_switch(export, "--chat", "whether it was trained on conversations (default: as its parent)", default=None)
    add_switch(export, "--stored-code", "import it with the code that the run in --from stored")
    add_switch(export, "--trust-remote-code", "run the folder's code, to check that it computes what yours does")
    parser.add_argument_group("for upstream's folder").add_argument(
        "--checkpoint", metavar="STAGE/TAG", help="such as base/d24 or sft/d24, if the folder has several"
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.export.imported_run import keep_as_run
    from nanochat.export.upstream import import_upstream

    folder, target = user_path(arguments.folder), Run(open_store(arguments.store, for_writing=True), arguments.run_name)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one that holds the model.")
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        from nanochat.train.elsewhere import trained_elsewhere

        if arguments.checkpoint:
            raise UserError(f"--checkpoint is for upstream's folders, and {folder} is transformers'. Leave it out.")
        execution = Execution(store=arguments.store, from_=arguments.from_)
        model = trained_elsewhere(folder, execution, arguments.chat, arguments.trust_remote_code)
    elif arguments.from_ or arguments.chat is not None or arguments.trust_remote_code:
        raise UserError(f"{folder} has no config.json, so it is no export. Give the folder that the trainer saved.")
    else:
        model = import_upstream(folder, arguments.checkpoint)
    summary = keep_as_run(target, model, arguments.stop, arguments.started)
    parent = f", trained from {summary['parent']['name']}" if summary["parent"] else ""
    terminal.say(f"Imported {target.name} as a {'chat' if model.meta['chat'] else 'base'} model{parent}.")
    return summary
