"""MLflow's own server, for as long as this process lives."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nanochat.errors import RunFailed, UserError
from nanochat.store.redaction import redact
from nanochat.tracking.mlflow import app

# However this process ends, the pipe closes, and the shell then ends the server.
_UNTIL_THE_PIPE_CLOSES = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@"'
PATIENCE_S = 10


@contextmanager
def serving(uri: str, host: str, port: int) -> Iterator[Callable[[], bool]]:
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
