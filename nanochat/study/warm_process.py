"""A process that trains one run after another, so that torch is imported, and the model compiled, only once."""

import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from nanochat.device.processes import PARENT_VARIABLE
from nanochat.results.sweeps import SWEEPS
from nanochat.stop import Stop
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.source import source_of_sha256, unpacked
from nanochat.store.storage import Store, retry

# It asks nothing of the code but `main`, so that any version can be run. It leaves before torch would stop compiling,
# which torch does in silence after 64 versions of a function.
SERVE = """
import gc, json, os, sys
from nanochat.cli.main import main
for line in open(0):
    flags, environment = json.loads(line)
    os.environ.update(environment)
    code = main(["train", "--json", *flags])
    os.environ["NANOCHAT_WARM"] = "1"
    dynamo = sys.modules.get("torch._dynamo")
    is_worn = dynamo and dynamo.utils.counters["stats"]["unique_graphs"] > 48
    gc.collect()
    stays = code in (0, 3) and not is_worn  # a failure may have spoilt the GPU's context
    print(json.dumps({"ended": code, "stays": stays}), flush=True)
    if not stays:
        break
os._exit(0)
"""
# Runs that differ in anything else get a new process, since they might find what the last one has set in torch.
_COMPILES_ALIKE = re.compile(r"--(seed|run-name|from|max-dollars|num-iterations|weight-decay|warm.*|(.*-)?lr(-.*)?)=")


class WarmProcess:
    def __init__(
        self, store: Store, sweep: str, flags: list[str], environment: dict[str, str], log: Path | None
    ) -> None:
        """`flags` and `environment` are this machine's. Without a log, the runs print to standard error."""
        self._sources, self._flags, self._log = Run(store, sweep, SWEEPS), flags, log
        self._environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_RUN_ID"}
        self._environment |= environment | {PARENT_VARIABLE: "1"}
        self._environment.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        self._child: subprocess.Popen[str] | None = None
        self._kind: object = None
        self._replies: queue.Queue[str] = queue.Queue()
        self._error = ""

    def start(self, code: str, flags: list[str], environment: dict[str, str]) -> None:
        kind = code, [flag for flag in flags if not _COMPILES_ALIKE.match(flag)]
        if not self._child or kind != self._kind or self._child.poll() is not None:
            self.close()
            self._child, self._kind = self._spawn(code), kind
        assert self._child.stdin
        self._error = ""
        with suppress(BrokenPipeError):  # `wait` tells of its death
            print(json.dumps([flags + self._flags, environment]), file=self._child.stdin, flush=True)

    def wait(self, seconds: float, stop: Stop) -> tuple[int, str] | None:
        """The run's exit code and error; None if it is still going after so long, or once a stop is asked for."""
        assert self._child
        deadline, was_asked = time.monotonic() + seconds, stop.reason
        while time.monotonic() < deadline and stop.reason == was_asked:
            with suppress(queue.Empty, ValueError):
                if not (line := self._replies.get(timeout=0.1)):
                    code = self._child.wait()
                    return code or 1, f"Its process ended with code {code}"
                if isinstance(reply := json.loads(line), dict):
                    self._error = reply.get("error", self._error)
                    if "ended" in reply:
                        self._kind = self._kind if reply["stays"] else None
                        return reply["ended"], self._error
        return None

    def terminate(self) -> None:
        """The run saves first."""
        if self._child:
            self._child.terminate()

    def close(self) -> None:
        if child := self._child:
            assert child.stdin
            child.terminate()
            with suppress(BrokenPipeError):
                child.stdin.close()
            child.wait()
            self._child = None

    def _spawn(self, code: str) -> subprocess.Popen[str]:
        folder = unpacked(retry(lambda: source_of_sha256(self._sources, code), PATIENCE_S))
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        with self._log.open("a") if self._log else nullcontext() as log:
            streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVE], env=self._environment | {"PYTHONPATH": paths}, text=True, **streams
            )
        replies = self._replies = queue.Queue()

        def listen() -> None:
            for line in child.stdout or ():
                replies.put(line)
            replies.put("")

        threading.Thread(target=listen, daemon=True).start()
        return child
