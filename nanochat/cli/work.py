"""Be one worker of a sweep or a search. Their spot jobs run this."""

import argparse
import os
from collections.abc import Mapping

from nanochat.cli.flags import add_fields
from nanochat.config import Execution, as_flags
from nanochat.errors import UserError
from nanochat.store.locations import open_store
from nanochat.store.requests import JOB_VARIABLE
from nanochat.tracking.terminal import Terminal

_OF_THE_MACHINE = ("device", "market", "max_stalled_attempts", "tracking")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", help="not used: the plan has the settings")
    add_fields(parser, Execution, only=("run_name", "store", *_OF_THE_MACHINE))


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.study.plan import Plan
    from nanochat.study.warm_process import WarmProcess
    from nanochat.study.worker import Idle, Worker

    given = vars(arguments)
    if not (JOB_VARIABLE in os.environ and given.get("run_name")):
        raise UserError("`sweep --sky` and `tune --sky` start workers. Use one of those.")
    store, index = open_store(given.get("store"), for_writing=True), int(os.environ.get("SKYPILOT_JOB_RANK", "0"))
    plan = Plan.read(store, given["run_name"], os.environ[JOB_VARIABLE])
    machine = {name: given[name] for name in _OF_THE_MACHINE if name in given}
    process = WarmProcess(store, plan.name, as_flags(machine), {}, None)
    worker = Worker(plan, index, store, arguments.stop, terminal, process, Idle())
    with arguments.stop.on_signals():
        worker.work(on_own_vm=True)
        worker.charge_if_unused(Execution(**machine), arguments.started)
    arguments.stop.check()
    return {"name": plan.name, "worker": index}
