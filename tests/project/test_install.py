"""Each way of installing, into an empty environment and away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT

pytestmark = pytest.mark.slow


def run(*command, **environment):
    subprocess.run([str(word) for word in command], env=os.environ | {"PYTHONPATH": ""} | environment, check=True)


@pytest.fixture
def repository(tmp_path):
    """The working tree, as the one commit of a repository."""
    folder = tmp_path / "project.git"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message", "All"]):
        run(*git, *command)
    return folder


@pytest.fixture
def environments(tmp_path):
    """Gigabytes, which pytest would keep."""
    yield tmp_path / "environments"
    shutil.rmtree(tmp_path / "environments", ignore_errors=True)


def assert_the_demo_finished(cli, tracking):
    (summary,) = cli("runs", "--json").json["runs"]
    (row,) = tracking.search_runs(["0"])
    assert (summary["status"], row.info.status) == ("finished", "FINISHED")
    assert row.data.metrics["val_bpb"] == summary["val_bpb"] < 2.5


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_installs_a_working_command(cli, tracking, repository, environments, tmp_path, origin):
    requirement = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", repository)
        (requirement,) = Path("dist").glob("*.whl")
    run(sys.executable, "-m", "venv", environments)
    run(environments / "bin/python", "-m", "pip", "install", "--quiet", requirement)
    shutil.rmtree(repository)

    run(environments / "bin/nanochat", "train", "--preset", "main", "--run-name", "demo", "--log-model", 1)
    assert_the_demo_finished(cli, tracking)
    assert len(tracking.search_logged_models(["0"])) == 1
    run(environments / "bin/nanochat", "export", "exported", "--model", "demo", "--format", "hf")
    run(environments / "bin/python", "-m", "nanochat", "prices")
    (site,) = environments.glob("lib/*/site-packages")
    assert (site / "nanochat/chat/page.js").exists() and (site / "nanochat/tracking/mlflow/landing.js").exists()
    assert not (site / "sky").exists() and not (site / "entrypoints/run.py").exists()


@pytest.mark.parametrize("manager", ["conda", "uv"])
def test_mlflow_runs_a_git_url(cli, tracking, repository, environments, manager):
    if manager == "conda" and not (shutil.which("conda") or "MLFLOW_CONDA_HOME" in os.environ):
        pytest.skip("needs conda on PATH, or MLFLOW_CONDA_HOME")
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MLFLOW_ENV_ROOT": str(environments),
        "CONDA_ENVS_PATH": str(environments),
    }
    if "PIP_FIND_LINKS" in os.environ:  # uv does not read pip's settings
        environment["UV_FIND_LINKS"] = ",".join(os.environ["PIP_FIND_LINKS"].split())
    run(sys.executable, "-m", "mlflow", "run", repository.as_uri(), "--env-manager", manager, **environment)
    assert_the_demo_finished(cli, tracking)
    assert list(environments.glob("**/site-packages/rustbpe"))
