"""Serves MLflow, leads to the runs table, and keeps it in sync with the store."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from nanochat.errors import Interrupted, RunFailed, UserError, first_line
from nanochat.stop import Stop
from nanochat.store.journal import redact
from nanochat.store.storage import Store
from nanochat.tracking.mlflow import app
from nanochat.tracking.mlflow.board import ONE_CLICK, update_board
from nanochat.tracking.mlflow.sync import Syncer
from nanochat.tracking.terminal import Terminal

# However this process ends, the pipe closes, and the shell then ends the server.
_UNTIL_THE_PIPE_CLOSES = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@"'
PATIENCE_S = 10

log = logging.getLogger(__name__)


def ui(store: Store, host: str, port: int, browse: bool, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    syncer, link = Syncer(store, [], terminal, show_link=False), None
    view = syncer.view
    with suppress(Interrupted), stop.on_signals():
        try:  # before the server, which would give a new database an artifact folder that runs cannot use
            experiment = view.default_experiment()
            view.client.get_experiment(experiment)
        except Exception as error:
            raise RunFailed(f"MLflow at {view.uri} fails: {first_line(error)} Check MLFLOW_TRACKING_URI.") from error
        if host not in ("127.0.0.1", "localhost", "::1") and not view.server:
            log.warning("MLflow asks for no password, so whoever reaches %s can read and delete its runs.", host)
        server = nullcontext(lambda: True) if view.server else _serving(view.uri, host, port)
        with server as listens, stop.interruptible():
            terminal.say(f"Bringing the runs of {store.uri} into {view.uri}.")
            syncer.warn_of_problems()
            if "MLFLOW_EXPERIMENT_NAME" in os.environ or not view.experiment_id:
                view.experiment_id = experiment
            try:
                update_board(view.client, view.experiment_id)  # which may have no run of this store
            except Exception as error:
                log.warning("MLflow did not take the saved view: %s", first_line(error))
            while not listens():
                time.sleep(0.1)
            address = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
            link = view.link(f"http://{address}:{port}")
            terminal.say(f"MLflow     {link}", "bold")
            terminal.say(f"{ONE_CLICK} " * bool(view.server) + "Ctrl-C ends this command.")
            if browse:  # a browser in the terminal would not return
                threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
            syncer.watch(listens)
    return {"url": link, "runs": list(syncer.synced.values())}


@contextmanager
def _serving(uri: str, host: str, port: int) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether the server listens yet, and raises if it has ended."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"MLflow cannot listen on {host}:{port} ({error}). Give another --port or --host.") from error
    command = [sys.executable, "-P", app.__file__, host, str(port)]
    # The URI may hold a password, which `ps` would show on a command line.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | os.environ | {"MLFLOW_BACKEND_STORE_URI": uri}

    def listens() -> bool:
        if server.poll() is not None:
            output.seek(0)
            raise RunFailed(f"MLflow's server has ended: {redact(output.read()).strip()[-600:]}")
        with suppress(OSError), socket.create_connection((host, port), 1):
            return True
        return False

    with tempfile.TemporaryFile("w+", errors="replace") as output:
        server = subprocess.Popen(
            ["sh", "-c", _UNTIL_THE_PIPE_CLOSES, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        try:
            yield listens
        finally:
            with suppress(subprocess.TimeoutExpired):
                server.communicate(timeout=PATIENCE_S)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
