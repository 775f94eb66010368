"""`--nproc`: runs a command once for each GPU. Unlike torchrun it keeps exit codes, and gives a save its time."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from nanochat.config import AUTO, Execution, usable_cores
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_STOPPED, EXIT_USAGE, Exit, UserError
from nanochat.stop import Stop
from nanochat.store import source
from nanochat.store.provenance import COMMIT_VARIABLE, own_commit

GRACE_S = 30  # for the others to record why they are ending, once one has failed
PARENT_VARIABLE = "NANOCHAT_LAUNCHED"  # set for our own children


def stop_with_launcher(stop: Stop) -> None:
    if PARENT_VARIABLE in os.environ:
        stop.with_parent("the launcher")
    elif "MLFLOW_RUN_ID" in os.environ:
        stop.with_parent("mlflow run")


def hand_over_if_many(argv: list[str], execution: Execution, stop: Stop) -> None:
    """Return if this process should do the work itself. Otherwise have its children do it, and raise Exit."""
    if "WORLD_SIZE" not in os.environ:
        with stop.on_signals():
            _hand_over(argv, execution, stop)


def _hand_over(argv: list[str], execution: Execution, stop: Stop) -> None:
    with stop.interruptible():
        count = _process_count(execution)
    if count * execution.nnodes == 1:
        return
    stop_with_launcher(stop)
    host, port = _meeting_point(execution)
    command, environment = _own_command(argv)
    shared = environment | {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": str(count * execution.nnodes),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(usable_cores() // count, 1))),
        "LOCAL_WORLD_SIZE": str(count),
    }
    if execution.nnodes > 1 and (interface := _interface_towards(host)):
        # Gloo would advertise what the host name resolves to, which many images make a loopback address.
        shared.setdefault("GLOO_SOCKET_IFNAME", interface)
    first_rank = execution.node_rank * count
    children = [
        subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(index), "RANK": str(first_rank + index)})
        for index in range(count)
    ]
    try:
        raise Exit(_supervise(children, stop))
    finally:  # after a second Ctrl-C, any that are left
        for child in children:
            child.kill()


def run_child(argv: list[str], stop: Stop, to_stderr: bool) -> int:
    """Run a command in a process of its own, passing any signal on. It is no part of a `mlflow run`'s row."""
    command, environment = _own_command(argv)
    environment.pop("MLFLOW_RUN_ID", None)
    stop_with_launcher(stop)
    with stop.on_signals():
        child = subprocess.Popen(command, env=environment, stdout=sys.__stderr__ if to_stderr else None)
        try:
            while child.poll() is None and not stop.reason:
                time.sleep(0.1)
            child.terminate()
            code = child.wait()
        finally:
            child.kill()
    return EXIT_RESUMABLE if stop.reason else EXIT_FAILED if code < 0 else code


def _own_command(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a child that runs this very code, and stops if we die."""
    files = source.own_source()  # a sweep outlasts the user's next edit
    command, environment = command_in(source.ROOT if source.holds(source.ROOT, files) else source.unpacked(files), argv)
    commit = {COMMIT_VARIABLE: own_commit()} if own_commit() else {}
    return command, environment | commit | {PARENT_VARIABLE: "1"}


def command_in(folder: Path, argv: list[str]) -> tuple[list[str], dict[str, str]]:
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", "nanochat", *argv], os.environ | {"PYTHONPATH": paths}


def _supervise(children: list[subprocess.Popen[bytes]], stop: Stop) -> int:
    passed_on, deadline = False, None
    while None in (codes := [child.poll() for child in children]):
        if stop.reason and not passed_on:
            passed_on = True
            for child in children:
                child.terminate()
        if deadline is None and (codes[0] or set(codes) - {None, 0, EXIT_RESUMABLE}):
            deadline = time.monotonic() + GRACE_S
        if deadline and time.monotonic() > deadline:
            for number in (signal.SIGUSR1, signal.SIGKILL):  # the first prints where each is stuck
                for child in children:
                    child.send_signal(number)
                time.sleep(0.5)
        time.sleep(0.05)
    if codes[0] in (EXIT_RESUMABLE, EXIT_STOPPED, EXIT_USAGE):  # the first knows why the others ended
        return codes[0]
    too_early = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGKILL}  # for them to handle a signal
    if stop.reason and set(codes) <= {EXIT_RESUMABLE, *too_early}:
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


def _interface_towards(host: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # picks a route, and sends nothing
        except OSError as error:
            raise UserError(
                f"--master-addr {host} cannot be reached ({error}). Give the first machine's address."
            ) from error
        own = probe.getsockname()[0]
    return next((name for name, listed in psutil.net_if_addrs().items() if own in (a.address for a in listed)), None)
