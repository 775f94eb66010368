import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache

import pytest
import torch
from botocore.config import Config
from botocore.loaders import create_loader
from hypothesis import HealthCheck, settings

import warm
from checkouts import Checkout, forget_the_source
from environments import HARNESS, TRAINERS, Environment
from helpers import ROOT, Cli, write_corpus
from metadata_server import metadata_server
from nanochat.store import source
from nanochat.train.callbacks import notices
from s3_server import Gateway, moto_server

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    SKYPILOT_DISABLE_USAGE_COLLECTION="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_CACHE=os.path.join(tempfile.gettempdir(), "nanochat-test-datasets"),  # noqa: PTH118
    HF_MODULES_CACHE=os.path.join(tempfile.gettempdir(), "nanochat-test-modules"),  # noqa: PTH118
    OMP_NUM_THREADS="1",  # tests run side by side
)
torch.set_num_threads(1)  # torch has read the variable already, and the thread count changes the rounding
for inherited in (
    "MLFLOW_RUN_ID",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_TRACKING_URI",
    "NANOCHAT_STORE",
    "SKYPILOT_CLUSTER_INFO",
    "AWS_PROFILE",
    "TRITON_INTERPRET",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL_S3",
):
    os.environ.pop(inherited, None)

# Triton settles at import whether it interprets. Only the tests that take the fixture let a run see the switch.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("TRITON_INTERPRET", "1")
    if sys.platform == "linux":
        from nanochat.model.kernels import cross_entropy, embedding, mlp, qkv  # noqa: F401

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored
warm.install()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
shared_loader = cache(create_loader)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that has been imported


@pytest.fixture(autouse=True)
def aws_models_read_once(monkeypatch):
    """Each new session would parse them again, which is a third of a launch's time."""
    monkeypatch.setattr("botocore.session.create_loader", shared_loader)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOCHAT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SKY_RUNTIME_DIR", str(tmp_path))  # not the prices that this machine's SkyPilot has
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def float32(monkeypatch):
    """It is what `auto` means in this process, on any CPU."""
    monkeypatch.setattr("nanochat.device.runtime._has_bfloat16", lambda _: False)


@pytest.fixture
def fp8_on_cpu(monkeypatch):
    def without_onednn(*args, real=torch._scaled_mm, **options):
        with monkeypatch.context() as patch:  # its FP8 product is 600 times slower on some Xeons
            patch.setattr(torch.backends.mkldnn, "enabled", False)
            return real(*args, **options)

    monkeypatch.setattr("nanochat.device.runtime.fp8_obstacle", lambda *arguments: None)
    monkeypatch.setattr(torch, "_scaled_mm", without_onednn)


@pytest.fixture
def inline_trials(monkeypatch):
    """Trials run in this process, where a test's patches reach them and nothing has to start."""
    from nanochat.model.kernels.worker import Worker, WorkerFailed

    def call(self, function, *args, seconds=None):
        try:
            return function(*args)
        except Exception as error:
            raise WorkerFailed(str(error)) from error

    monkeypatch.setattr(Worker, "call", call)


@pytest.fixture
def untried_kernels(interpreter, monkeypatch):
    """Every kernel that matches the model passes its trial."""
    monkeypatch.setattr("nanochat.model.kernels.trial.Trials._result", lambda *arguments: {})


@pytest.fixture(autouse=True)
def compiler_rules():
    """A compiled run with fused kernels adds its rule for the whole process."""
    yield
    if config := sys.modules.get("torch._inductor.config"):
        config.post_grad_custom_post_pass = None


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def cli(corpus, capsys):
    cli = Cli(corpus, capsys)
    yield cli
    cli.kill_all()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A committed copy of the code, which commands in this process take for their own."""
    for name in source.PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "checkout/.gitignore").write_text("my_keys.py\n")
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-ma"]):
        subprocess.run(["git", *words], cwd=tmp_path / "checkout", check=True, capture_output=True)
    monkeypatch.setattr(source, "ROOT", tmp_path / "checkout")
    forget_the_source()
    yield Checkout(tmp_path / "checkout")
    forget_the_source()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        MlflowClient(f"sqlite:///{path}").search_experiments()
    return path.read_bytes()


@pytest.fixture
def tracking(tmp_path, monkeypatch, empty_database):
    """A client of the real MLflow database that commands log to."""
    from mlflow import MlflowClient

    (tmp_path / "mlflow.db").write_bytes(empty_database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


@pytest.fixture(scope="session")
def s3_server():
    with moto_server() as url:
        yield url


@pytest.fixture
def s3(s3_server, cli, monkeypatch):
    """An empty bucket as the commands' store, behind a gateway that can misbehave."""
    with Gateway(s3_server) as gateway:
        for name, value in gateway.environment().items():
            monkeypatch.setenv(name, value)
        cli.settings["store"] = f"s3://{gateway.bucket}/team"
        yield gateway


@pytest.fixture(scope="session")
def harness():
    """An environment with transformers and lm-evaluation-harness, and without this project. For slow tests."""
    return Environment(*HARNESS)


@pytest.fixture(scope="session")
def trainers():
    """An environment with TRL and PEFT, and without this project. For slow tests."""
    return Environment(*TRAINERS)


@pytest.fixture
def no_retries(monkeypatch):
    from nanochat.store import s3

    monkeypatch.setattr(s3, "CLIENT", s3.CLIENT.merge(Config(retries={"total_max_attempts": 1})))


@pytest.fixture
def vm(monkeypatch):
    with metadata_server() as vm:
        monkeypatch.setenv("NANOCHAT_METADATA_URL", vm.url)
        monkeypatch.setattr(notices, "POLL_S", 0.01)
        yield vm
