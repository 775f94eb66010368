"""A process for work that may crash, hang or spoil its CUDA context. It is replaced after any failure."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from nanochat.errors import Interrupted, first_line
from nanochat.stop import clock

FINISH_S = 300  # for the work under `unfinished`, once the worker is no longer wanted
unfinished = threading.Lock()  # held in the worker while leaving would waste work, or leave half a file

T = TypeVar("T")


class WorkerFailed(Exception):
    """It says why in a few words."""


class Worker:
    """Starts at the first call. Another thread may close it during a call."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._starting = False, threading.Lock()

    def call(self, function: Callable[..., T], *args: Any, seconds: float | None = None) -> T:
        process = self._running()
        try:
            self._pipe.send((function, args))
            outcome = self._pipe.recv() if self._pipe.poll(seconds) else WorkerFailed(f"it took over {seconds:g} s")
        except (EOFError, OSError):
            outcome = self._death(process.wait())
        clock.beat()
        if isinstance(outcome, WorkerFailed):
            process.kill()
            process.wait()
            self._check_open()
            raise outcome
        return outcome

    def close(self, patient: bool = False) -> None:
        """Return once the process has gone, and its GPU memory with it."""
        with self._starting:
            self._closed = True
        if process := self._process:
            assert process.stdin
            process.stdin.close()
            if not patient:
                process.kill()
            process.wait()

    def _check_open(self) -> None:
        if self._closed:
            raise Interrupted("the worker is no longer wanted")

    def _running(self) -> subprocess.Popen[bytes]:
        with self._starting:
            self._check_open()
            if self._process is None or self._process.poll() is not None:
                self._pipe, theirs = Pipe()
                self._output = tempfile.TemporaryFile()  # noqa: SIM115
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve({theirs.fileno()})"],
                        stdin=subprocess.PIPE,
                        stdout=self._output,
                        stderr=self._output,
                        pass_fds=[theirs.fileno()],
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        start_new_session=True,  # a Ctrl-C must not look like a kernel's crash
                    )
            return self._process

    def _death(self, code: int) -> WorkerFailed:
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return WorkerFailed(f"its process died ({how})" + (f" after: {said}" if said else ""))


def serve(descriptor: int) -> None:
    def leave_with_parent() -> None:
        os.read(0, 1)  # returns when the parent closes its end, or dies
        unfinished.acquire(timeout=FINISH_S)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    pipe = Connection(descriptor)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(*args))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # the compiler's own first line says only that it failed
            pipe.send(WorkerFailed(first_line(cause)))
