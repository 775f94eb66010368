"""`--nproc`: runs a command once for each GPU. Unlike torchrun it keeps exit codes, and gives a save its time."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import nanochat
from nanochat.cli.signals import PARENT_VARIABLE, stop_with_launcher
from nanochat.config import AUTO, Execution, usable_cores
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_USAGE, Exit, UserError
from nanochat.stop import Stop

GRACE_S = 30  # for the others to record why they are ending, once one has failed


def hand_over_if_many(argv: list[str], execution: Execution) -> None:
    """Return if this process should do the work itself. Otherwise have its children do it, and raise Exit."""
    if "WORLD_SIZE" not in os.environ:
        stop = Stop()
        with stop.on_signals():
            _hand_over(argv, execution, stop)


def _hand_over(argv: list[str], execution: Execution, stop: Stop) -> None:
    with stop.at_once():
        count = _process_count(execution)
    if count * execution.nnodes == 1:
        return
    stop_with_launcher(stop)
    host, port = _meeting_point(execution)
    shared = os.environ | {
        PARENT_VARIABLE: "1",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": str(count * execution.nnodes),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(usable_cores() // count, 1))),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(Path(nanochat.__file__).parents[1]), os.environ.get("PYTHONPATH")])
        ),
    }
    children = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "nanochat", *argv],
            env=shared | {"LOCAL_RANK": str(index), "RANK": str(execution.node_rank * count + index)},
        )
        for index in range(count)
    ]
    raise Exit(_supervise(children, stop))


def _supervise(children: list[subprocess.Popen[bytes]], stop: Stop) -> int:
    passed_on, deadline = False, None
    while None in (codes := [child.poll() for child in children]):
        if stop.reason and not passed_on:
            passed_on = True
            for child in children:
                child.terminate()
        if deadline is None and set(codes) - {None, 0, EXIT_RESUMABLE}:
            deadline = time.monotonic() + GRACE_S
        if deadline and time.monotonic() > deadline:
            for child in children:
                child.kill()
        time.sleep(0.05)
    if codes[0] in (EXIT_RESUMABLE, EXIT_USAGE):  # the first knows why the others ended
        return codes[0]
    if stop.reason and set(codes) <= {
        EXIT_RESUMABLE,
        -signal.SIGTERM,
        -signal.SIGINT,
        -signal.SIGKILL,
    }:  # stopped before they could handle signals
        return EXIT_RESUMABLE
    return EXIT_FAILED if any(codes) else 0


def _process_count(execution: Execution) -> int:
    if execution.device in ("cpu", "mps"):
        gpus = 0
    else:
        import torch

        gpus = torch.cuda.device_count()
    if execution.nproc == AUTO:
        return max(gpus, 1)
    if 0 < gpus < execution.nproc:
        raise UserError(f"--nproc is {execution.nproc}, and this machine has {gpus} GPU(s). Lower it, or leave it out.")
    return execution.nproc


def _meeting_point(execution: Execution) -> tuple[str, str]:
    if execution.master_addr:
        host, _, port = execution.master_addr.partition(":")
        return host, port or "29500"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "127.0.0.1", str(probe.getsockname()[1])
