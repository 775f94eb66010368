"""Serves MLflow, leads to the runs table, and keeps it in sync with the store."""

import logging
import os
import threading
import time
import webbrowser
from contextlib import nullcontext, suppress
from typing import Any

from nanochat.errors import Interrupted, RunFailed, first_line
from nanochat.stop import Stop
from nanochat.store.storage import Store
from nanochat.tracking.mlflow.board import ONE_CLICK, update_board
from nanochat.tracking.mlflow.server import serving
from nanochat.tracking.mlflow.sync import Syncer
from nanochat.tracking.terminal import Terminal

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
        server = nullcontext(lambda: True) if view.server else serving(view.uri, host, port)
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
            terminal.say(f"{ONE_CLICK} Ctrl-C ends this command.")
            if browse:  # a browser in the terminal would not return
                threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
            syncer.watch(listens)
    return {"url": link, "runs": list(syncer.synced.values())}
