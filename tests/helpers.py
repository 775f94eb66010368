import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warm
from nanochat.cli.main import main
from nanochat.store.locations import open_store
from nanochat.store.run import Run

ROOT = Path(__file__).parents[1]
TINY = {
    "vocab_size": 320,
    "depth": 2,
    "aspect_ratio": 16,
    "head_dim": 16,
    "max_seq_len": 32,
    "device_batch_size": 2,
    "total_batch_size": 128,
    "num_iterations": 6,
    "warmup_steps": 2,
    "eval_every": 3,
    "eval_tokens": 256,
    "core_metric_every": -1,
    "sample_every": -1,
    "device": "cpu",
    "dtype": "float32",
    "tracking": 0,
    "report": 0,
    "run_name": "tiny",
}


def reference(name):
    """Figures measured from karpathy/nanochat."""
    return json.loads((ROOT / "tests/reference" / f"{name}.json").read_text())


def shared(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs real data in ../shared/data/{name}")
    return path


def documents(count, seed):
    rng = random.Random(seed)
    letters = random.Random(0)
    words = ["".join(letters.choices("etaoinshrdlu", k=letters.randint(2, 7))) for _ in range(80)]
    return [" ".join(rng.choices(words, k=rng.randint(2, 14))) + "." for _ in range(count)]


def write_shard(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), path, row_group_size=1024)


def write_corpus(folder, count=4000):
    write_shard(folder / "shard_00000.parquet", documents(count, 0))
    write_shard(folder / "shard_09999.parquet", documents(200, 1))
    return folder


def flags(settings):
    return [word for key, value in settings.items() if value is not None for word in (f"--{key}", str(value))]


def wait_for(condition, what="the condition", timeout=300):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def serving(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *arguments: None  # clients are killed on purpose
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def server_process(command, port, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, start_new_session=True, **quiet, **options)
    try:
        wait_for(lambda: process.poll() is not None or answers(port), f"{command} to listen")
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def mlflow_server(uri):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri, "--port", str(port), "--workers=1"]
    return server_process(command, port, env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        assert all(word in self.err for word in words), self.err
        return True


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            options = {"stdout": file, "stderr": file} | options
            super().__init__(command, start_new_session=True, **options)

    @property
    def output(self):
        return self.log.read_text()

    def wait_until(self, condition, what="the condition"):
        wait_for(lambda: self.poll() is not None or condition(), what)
        assert condition(), self.output

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def exits_with(self, code, seconds=240):
        assert self.wait(seconds) == code, self.output
        return True


class Cli:
    """The real command line, in this process for speed or in its own for signals."""

    def __init__(self, corpus, capsys):
        self.settings, self._capsys, self._processes = TINY | {"data": corpus}, capsys, []

    def __call__(self, *words):
        self._capsys.readouterr()
        code = main([str(word) for word in words])
        return Result(code, *self._capsys.readouterr())

    def train(self, **settings):
        return self("train", "--json", *flags(self.settings | settings))

    def prepare(self, **settings):
        return self("prepare", "--json", *flags(self.settings | settings))

    def show(self, name="tiny"):
        return self("show", name, "--json", *flags({"store": self.settings.get("store")})).json

    def history(self, name="tiny"):
        return Run(open_store(self.settings.get("store")), name).read()

    def spawn(self, *command, hold_at=None, prelude="", **options):
        barrier = Path(f"barrier{len(self._processes)}").absolute()
        prelude += f"\nimport helpers; helpers.hold_after({hold_at}, {str(barrier)!r})" if hold_at else ""
        options["env"] = options.get("env", os.environ) | {warm.PRELUDE: prelude}
        process = Process(
            [str(word) for word in command], Path(f"process{len(self._processes)}.log").absolute(), **options
        )
        self._processes.append(process)
        process.release = barrier.unlink
        if hold_at:
            process.wait_until(barrier.exists, f"step {hold_at}")
        return process

    def spawn_train(self, hold_at=None, prelude="", **settings):
        """With `hold_at`, returns once the run waits after that step, which it does until asked to stop."""
        command = [sys.executable, ROOT / "entrypoints/run.py", "train", *flags(self.settings | settings)]
        return self.spawn(*command, hold_at=hold_at, prelude=prelude)

    def mlflow_run(self, entry_point, settings, *options, uri=ROOT):
        parameters = [word for key, value in settings.items() if value is not None for word in ("-P", f"{key}={value}")]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = [sys.executable, "-m", "mlflow", "run", uri, "-e", entry_point, "--env-manager", "local"]
        return self.spawn(*command, *options, *parameters, env=environment)

    def kill_all(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def after_each_step(action):
    """Call `action(state)` after each real step of a run in this process."""
    from nanochat.train import trainer

    def step_then_act(state, *arguments):
        loss = real_step(state, *arguments)
        action(state)
        return loss

    real_step = trainer.train_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "train_step", step_then_act)
        yield


def hold_after(step, barrier):
    """In a child: wait there, with the journal and any save stored, until asked to stop or the barrier is removed."""
    from nanochat.train.callbacks.uploads import Uploads  # the last of the callbacks

    def then_wait(callback, trainer):
        after_step(callback, trainer)
        if trainer.state.step == step:
            trainer.checkpointer.wait()
            trainer.context.on_leader(lambda attempt: (attempt.flush(), Path(barrier).touch()))
            ranks, stop = trainer.context.ranks, trainer.context.stop
            while not any(ranks.gather(stop.reason or (ranks.leader and not Path(barrier).exists()))):
                time.sleep(0.01)

    after_step, Uploads.after_step = Uploads.after_step, then_wait


def sigterm_after(*steps):
    return after_each_step(lambda state: state.step in steps and signal.raise_signal(signal.SIGTERM))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def logged_steps(client, row, metric):
    return sorted(point.step for point in client.get_metric_history(row.info.run_id, metric))


def in_step(step, statement):
    """A child's prelude that runs the statement inside that step, where `state` is the train state."""
    return (
        "import ctypes, time; from nanochat.train import trainer\n"
        "def train_step(state, *rest, real=trainer.train_step):\n"
        f"    if state.step + 1 == {step}: print('in the step', flush=True); {statement}\n"
        "    return real(state, *rest)\n"
        "trainer.train_step = train_step\n"
    )


def problems(result):
    """Those for which a launch was refused."""
    assert result.code == 2 and "Traceback" not in result.err, result.err
    return json.loads(result.out)["problems"]
