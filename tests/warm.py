"""Starts nanochat's processes by forking one that has done the imports, which take far longer than a tiny run.

They are real children all the same, with their own signals and exit codes. Anything else starts cold.
"""

import ctypes
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanochat.store.source import own_source, source_sha256

ROOT = Path(__file__).parents[1]
PRELUDE = "NANOCHAT_TEST_PRELUDE"  # code that a warm process runs first
_READ_ON_IMPORT = ("TRITON_INTERPRET", "HF_ENDPOINT", "PYTHONIOENCODING", "NANOCHAT_TEST_COLD")
_SET_CHILD_SUBREAPER = 36
_cold_start, _one_at_a_time, _server = subprocess._fork_exec, threading.Lock(), None
_OWN_COPY = source_sha256(own_source())[:16]  # the folder that a sweep runs the unedited code from


def install(start=None):
    """From now on, `subprocess` starts what it can warm."""

    def fork_exec(*arguments):
        words, _, _, _, folder, variables, stdin, _, _, stdout, _, stderr, _, _, _, new_session = arguments[:16]
        environment = dict(os.fsdecode(each).split("=", 1) for each in variables) if variables else dict(os.environ)
        words = [os.fsdecode(word) for index, word in enumerate(words) if (index, word) != (1, "-P")]
        if not _can_be_warm(words, environment):
            return _cold_start(*arguments)
        streams = [number if given < 0 else given for number, given in enumerate((stdin, stdout, stderr))]
        return (start or _ask_the_server)((words[1:], folder or Path.cwd(), environment, new_session), streams)

    if sys.platform == "linux":
        subprocess._fork_exec = fork_exec


def _can_be_warm(words, environment):
    ours = words[1:2] == [str(ROOT / "entrypoints/run.py")] or words[1:3] == ["-m", "nanochat"]
    ours = ours or (words[1:2] == ["-c"] and '["train", "--json", *flags]' in words[2])  # a worker's
    ours = ours or words[1:4] == ["-m", "mlflow", "run"]  # but what that starts is cold
    folders = {
        Path(each).name or each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each != str(ROOT)
    }
    same_code = folders <= {"", _OWN_COPY}
    same_imports = environment.get("OMP_NUM_THREADS") == "1" and not set(_READ_ON_IMPORT) & set(environment)
    return words[0] == sys.executable and ours and same_code and same_imports


def _ask_the_server(request, streams):
    global _server
    with _one_at_a_time:
        if _server is None:
            ours, theirs = socket.socketpair()
            command = [sys.executable, __file__, str(theirs.fileno())]
            quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=ROOT, start_new_session=True, **quiet)
            theirs.close()
            _server = Connection(ours.detach())
        # The server orphans the new process, and for that moment we adopt orphans.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
        _server.send(request)
        for stream in streams:
            reduction.send_handle(_server, stream, None)
        pid, _ = _server.recv(), _server.recv()
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 0)
    return pid


def _fork(request, streams, before=lambda: None):
    if pid := os.fork():
        return pid
    code = 1
    try:
        words, folder, environment, new_session = request
        if new_session:
            os.setsid()
        before()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if descriptor > 2 and Path(f"/proc/self/fd/{descriptor}").exists():
                os.dup2(0, descriptor)  # not closed, since objects still hold its number
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
        sys.modules["logging"].getLogger("nanochat").handlers.clear()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        exec(os.environ.pop(PRELUDE, ""), {})  # its own children inherit the effects
        install(_fork)
        if words[0] == "-c":
            exec(words[1], {})
        sys.argv = words[1:] if words[0] == "-m" else ["nanochat", *words[1:]]
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        code = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve(client):
    import gc

    import boto3  # noqa: F401
    import mlflow.cli
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    import helpers  # noqa: F401
    from nanochat import evaluate  # noqa: F401
    from nanochat.cli.main import build_parser
    from nanochat.config import Experiment
    from nanochat.plan import make_plan
    from nanochat.study import sweep  # noqa: F401
    from nanochat.train import sft, trainer  # noqa: F401

    build_parser(), make_plan(Experiment(depth=1))  # they import more
    gc.freeze()
    while True:
        request, streams = client.recv(), [reduction.recv_handle(client) for _ in range(3)]
        if not (middle := os.fork()):
            me = os.getpid()

            def once_adopted(me=me):
                while os.getppid() == me:
                    os.sched_yield()

            client.send(_fork(request, streams, once_adopted))
            os._exit(0)
        os.waitpid(middle, 0)
        client.send("adopted")
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except EOFError:
        os._exit(0)
