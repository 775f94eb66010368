"""The SkyPilot tasks, as SkyPilot itself parses them, and the scripts that they run."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from helpers import ROOT, flags

SKY_PYTHON = ROOT / ".venv/sky/bin/python"
EXPECTED = {
    "h100_spot.yaml": ({"H100"}, 1, {"AWS", "GCP", "Azure", "Nebius"}, "h100_d12"),
    "8xh100_spot.yaml": ({"H100"}, 8, {"AWS", "GCP", "Azure", "Nebius"}, "h100_d12"),
    "speedrun.yaml": ({"H100"}, 8, {"AWS", "GCP", "Azure", "Nebius"}, "d24"),
    "a100_spot.yaml": ({"A100", "A100-80GB"}, 1, {"GCP", "Azure"}, "a100_dryrun"),
}
PARSE = """
import json, os, sky
def describe(task):
    resources = [
        dict(cloud=str(r.cloud), gpus=r.accelerators, spot=r.use_spot, recovery=r.job_recovery,
             down=r.autostop_config.down, idle=r.autostop_config.idle_minutes,
             wait_for=r.autostop_config.wait_for.value)
        for r in task.resources
    ]
    return dict(resources=resources, envs=task.envs, nodes=task.num_nodes)
print(json.dumps({name: describe(sky.Task.from_yaml(f"sky/{name}")) for name in os.listdir("sky")}))
"""


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    environment = os.environ | dict.fromkeys(("HOME", "SKY_RUNTIME_DIR"), str(tmp_path_factory.mktemp("sky")))
    done = subprocess.run([SKY_PYTHON, "-I", "-c", PARSE], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.skipif(not SKY_PYTHON.exists(), reason="needs SkyPilot's own environment, which `make test` builds")
@pytest.mark.parametrize("path", sorted((ROOT / "sky").iterdir()), ids=lambda path: path.name)
def test_tasks_are_spot_recover_and_tear_down(path, parsed):
    task = parsed[path.name]
    gpus, count, clouds, preset = EXPECTED[path.name]
    assert {each["cloud"] for each in task["resources"]} == clouds
    assert {pair for each in task["resources"] for pair in each["gpus"].items()} == {(gpu, count) for gpu in gpus}
    for each in task["resources"]:
        assert (each["spot"], each["down"], each["idle"], each["wait_for"]) == (True, True, 1, "jobs")
        assert {key: value for key, value in each["recovery"].items() if key != "strategy"} == {
            "recover_on_exit_codes": [75]
        }
    assert (task["nodes"], task["envs"]["PRESET"], task["envs"]["STORE"]) == (1, preset, "s3")


@pytest.fixture
def on_vm(cli, tmp_path):
    """Runs a section of the shipped task as SkyPilot would, with this Python as the VM's."""
    task = yaml.safe_load((ROOT / "sky/h100_spot.yaml").read_text())
    (tools := tmp_path / "tools").mkdir(), (venv := tmp_path / "nanochat-venv").mkdir()
    (venv / "bin").symlink_to(tools)

    def tool(name, script):
        installs = f'[ "$1" = pip ] && mkdir -p {venv} && ln -sfT {tools} {venv}/bin 2>/dev/null\n' * (name == "uv")
        (tools / name).write_text(f"#!/bin/sh\n{installs}{script}\n")
        (tools / name).chmod(0o755)

    def run(section, **envs):
        machine = {"HOME": str(tmp_path), "SETUP_PAUSES": "0 0", "PATH": f"{tools}:{os.environ['PATH']}"}
        return cli.spawn("bash", "-c", task[section], cwd=ROOT, env=os.environ | task["envs"] | machine | envs)

    tool("python", f'exec {shlex.quote(sys.executable)} "$@"')
    run.tool = tool
    return run


@pytest.mark.slow
def test_the_job_stops_for_good_at_its_time_limit_and_resumably_on_a_signal(cli, s3, on_vm, tmp_path):
    settings = cli.settings | {"num_iterations": 10000, "eval_every": 10000, "run_name": None, "store": None}
    envs = {"STORE": cli.settings["store"], "SETTINGS": shlex.join(flags(settings)), "RUN_NAME": "tiny"}
    job = on_vm("run", **envs)
    job.wait_for_output("tok/s")
    job.terminate()
    assert job.exits_with(75) and cli.show()["checkpoint_step"] == cli.show()["step"]
    assert on_vm("run", **envs, TIME_LIMIT="1s").exits_with(124)


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        ({"STORE": "/tmp/runs"}, "would vanish"),
        ({"TIME_LIMIT": "0"}, "TIME_LIMIT"),
        ({"SETTINGS": "--data 'a"}, "unmatched quote"),
        ({"SETTINGS": "--depth '$(echo 1); *'"}, "'$(echo 1); *' is not a whole number"),
    ],
)
def test_bad_job_settings_are_refused_and_stay_text(on_vm, envs, message):
    job = on_vm("run", **envs)
    assert job.exits_with(2) and message in job.output


@pytest.mark.parametrize(("smi", "message"), [("echo 470.82.01", "525.60 or newer"), ("exit 9", "finds no GPU")])
def test_setup_checks_the_driver_before_installing(on_vm, smi, message):
    on_vm.tool("nvidia-smi", smi)
    on_vm.tool("uv", "echo installing; exit 1")
    job = on_vm("setup")
    assert job.exits_with(2) and message in job.output and "installing" not in job.output
    on_vm.tool("nvidia-smi", "echo 580.105.08; echo 580.105.08")
    job = on_vm("setup")
    assert job.exits_with(1) and "installing" in job.output


@pytest.mark.parametrize(("driver", "build"), [("535.104.05", "cu126"), ("580.105.08", "cu130")])
def test_setup_matches_the_driver_and_carries_on_without_flash_attn(on_vm, driver, build):
    on_vm.tool("nvidia-smi", f"echo {driver}")
    on_vm.tool("uv", 'echo "$@"; case "$*" in *flash-attn-3) exit 1;; esac')
    on_vm.tool("python", "true")
    job = on_vm("setup")
    assert job.exits_with(0) and f"whl/{build}" in job.output and "carrying on" in job.output


def test_setup_tries_a_failed_download_again(on_vm, tmp_path):
    on_vm.tool("uv", f'case "$1" in pip) [ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried; exit 1; }};; esac')
    assert on_vm("setup", SETTINGS="--device cpu").exits_with(0) and (tmp_path / "tried").exists()


def test_setup_replaces_half_an_environment_that_a_preemption_left(on_vm, tmp_path):
    real = Path(sys.executable).with_name("uv")
    on_vm.tool("uv", f'[ "$1" = pip ] || exec {real} "$@"')
    assert on_vm("setup", SETTINGS="--device cpu", UV_PYTHON_DOWNLOADS="never").exits_with(0)
    assert (tmp_path / "nanochat-venv/pyvenv.cfg").exists()


def test_a_failed_setup_is_never_relaunched(on_vm):
    on_vm.tool("uv", "exit 75")
    assert on_vm("setup", SETTINGS="--device cpu").exits_with(1)


@pytest.mark.parametrize(("cloud", "stays"), [("Nebius", False), ("Slurm", True)])
def test_setup_removes_the_keys_that_skypilot_cannot_withhold_but_only_from_a_vm(on_vm, tmp_path, cloud, stays):
    (tmp_path / ".runpod").mkdir()
    on_vm.tool("uv", "true")
    assert on_vm("setup", SETTINGS="--device cpu", SKYPILOT_CLUSTER_INFO=json.dumps({"cloud": cloud})).exits_with(0)
    assert (tmp_path / ".runpod").exists() == stays


def test_setup_has_uv_compile_bytecode(on_vm):
    on_vm.tool("uv", 'echo "$@"')
    job = on_vm("setup", SETTINGS="--device cpu")
    assert job.exits_with(0) and "--compile-bytecode --requirements pyproject.toml" in job.output


def test_the_job_spans_the_nodes_that_skypilot_names(on_vm):
    on_vm.tool("python", 'echo "$@"')
    job = on_vm("run", SKYPILOT_NUM_NODES="2", SKYPILOT_NODE_RANK="1", SKYPILOT_NODE_IPS="127.0.0.1\n127.0.0.2")
    assert job.exits_with(0) and job.output.endswith("--nnodes 2 --node-rank 1 --master-addr 127.0.0.1\n")
