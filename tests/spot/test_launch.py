"""`launch` and `sweep --sky`, with a stand-in for SkyPilot's command that records what it is asked."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import costs.estimate
from corpora import saved, write
from helpers import ROOT, flags, problems, sigterm_after
from nanochat.cli.flags import parse_settings
from nanochat.spot import skypilot
from nanochat.spot.preflight import Preflight
from tasks import write_bundle


def test_a_launch_is_checked_quoted_and_asked_for_and_goes_to_the_cheapest_cloud(cli, s3, sky, monkeypatch):
    monkeypatch.setenv("NANOCHAT_NOTIFY_URL", "json://127.0.0.1:1/my-secret-topic")
    checked = sky.launch("--check", "--seed", 3).json
    cheapest = next(row for row in cli("estimate", "--preset", "h100_d12", "--json").json["estimates"])
    assert checked["problems"] == [] and checked["quote"]["cost_usd"] == pytest.approx(cheapest["cost_usd"])
    assert sky.launch("--seed", 3).refused("--yes") and not sky.calls()
    result = sky.launch("--yes", "--seed", 3)
    (call,), (name,) = sky.calls(), result.json["started"]
    assert call["name"] == call["envs"]["RUN_NAME"] == name and call["envs"]["STORE"] == cli.settings["store"]
    resources = call["task"]["resources"]
    assert resources.get("ordered", [resources])[0]["infra"] == "{cloud}/{region}".format(**cheapest)
    experiment, _ = parse_settings(shlex.split(call["envs"]["SETTINGS"]))
    assert (experiment.seed, experiment.num_iterations) == (3, 2205)
    assert set(call["secrets"]) == {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "NANOCHAT_NOTIFY_URL",
    }
    in_the_open = str([call["words"], call["task"], call["environment"], result.out, result.err])
    assert not any(secret in in_the_open for secret in [*call["secrets"].values(), "test-secret-key"])
    assert sky.launch("--yes", "--seed", 3).json["started"] == []
    assert cli("rm", name, "--yes", "--store", cli.settings["store"]).code == 2


def test_all_problems_are_reported_at_once_with_their_remedies(sky, monkeypatch):
    monkeypatch.setenv("TEST_CLOUDS", "")
    text, bundle = write(Path("own.jsonl"), saved("jsonl")), write_bundle(Path("bundle"))
    found = problems(
        sky.launch("--yes", "--depth", 100, "--num-iterations", "auto", "--data", text, "--eval-bundle", bundle)
    )
    for remedy in ("sky check", "TIME_LIMIT=", "would fit", "--upload-text", "move it into the checkout"):
        assert sum(remedy in problem for problem in found) == 1, (remedy, found)
    assert not sky.calls()


def test_skypilot_must_be_installed(sky, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *a, **k: None)
    assert "make sky" in problems(sky.launch("--yes"))[0]


def test_aws_needs_quota_where_that_can_be_read(sky, monkeypatch):
    monkeypatch.setenv("TEST_CLOUDS", "AWS")
    sky.quota = 8
    assert "All P Spot Instance Requests" in problems(sky.launch("--check"))[0]
    assert "All P Spot Instance Requests" in problems(sky.launch("--check", "--price-per-hour", 4))[0]
    sky.quota = None
    assert "cannot be read" in str(sky.launch("--check").json["notes"])


def test_the_store_must_outlive_the_vm_and_take_a_write(sky, s3):
    assert "would vanish" in problems(sky.launch("--check", "--store", "folder"))[0]
    s3.fault = lambda method, path: 403 if method == "PUT" else None
    assert "cannot be used" in problems(sky.launch("--check"))[0]


def test_the_vm_gets_the_laptops_profile_region_and_bucket(sky, s3, monkeypatch):
    keys = "aws_access_key_id={0}-key\naws_secret_access_key={0}-secret\n"
    file = write(Path("credentials"), f"[default]\n{keys.format('other')}[work]\n{keys.format('work')}".encode())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write(Path("config"), b"[profile work]\nregion=eu-west-2\n")))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert sky.launch("--yes", "--store", "s3").code == 0
    (call,) = sky.calls()
    assert not any("other-key" in headers["Authorization"] for _, _, headers in s3.requests)
    assert "work" not in str(call["secrets"]) and call["envs"]["AWS_DEFAULT_REGION"] == "eu-west-2"
    assert call["envs"]["STORE"].startswith("s3://nanochat-") and call["envs"]["AWS_ENDPOINT_URL_S3"] == s3.url


def test_temporary_keys_keep_a_job_on_aws(sky, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    assert sky.launch("--yes", "--prepare", 0).code == 0
    (call,) = sky.calls()
    assert call["task"]["resources"]["infra"] == "aws/us-east-1" and not call["secrets"]


def test_a_billed_job_needs_a_price_and_one_on_your_own_cluster_does_not(sky, monkeypatch):
    monkeypatch.setenv("TEST_CLOUDS", "RunPod Slurm")
    assert "--price-per-hour" in problems(sky.launch("--check", "--sky-args=--infra runpod"))[0]
    assert sky.launch("--check", "--sky-args=--infra runpod", "--price-per-hour", 2).json["quote"]["cost_usd"] > 1
    unknown = "--sky-args=--infra runpod --gpus RTX3090", "--price-per-hour", 2, "--check-fit", 0
    assert "Give --max-dollars" in problems(sky.launch("--check", *unknown))[0]
    assert sky.launch("--check", "--sky-args=--infra slurm").json["max_dollars"] is None


def test_a_given_price_sends_no_job_to_a_dear_cloud_and_several_nodes_are_all_paid_for(sky):
    (machine,) = sky.launch("--check", "--price-per-hour", 1).json["quote"]["machines"]
    assert (machine["cloud"], machine["price_per_hour"]) == ("nebius", 1)
    (machine,) = sky.launch("--check", "--sky-args=--num-nodes 2").json["quote"]["machines"]
    assert (machine["gpus"], machine["price_per_hour"]) == (2, 2.5)


def test_the_usual_store_is_used_and_a_tasks_own_settings_are_not_dropped(cli, s3, sky, monkeypatch):
    monkeypatch.setenv("NANOCHAT_STORE", f"s3://{s3.bucket}/usual")
    assert cli("launch", "--check", "--json").json["store"] == f"s3://{s3.bucket}/usual"
    assert sky.launch("--yes", "--sky-args=--env 'SETTINGS=--max-dollars 5'").refused("SETTINGS", "as flags")


def test_local_text_is_uploaded_and_gives_the_vm_the_same_rows(cli, sky):
    cli.settings["data"] = write(Path("own.jsonl"), saved("jsonl"))
    assert sky.launch("--yes", "--upload-text", *flags(cli.settings)).json["started"] == ["tiny"]
    on_the_vm = cli("prepare", "--json", *shlex.split(sky.calls()[0]["envs"]["SETTINGS"])).json
    assert "s3://" in sky.calls()[0]["envs"]["SETTINGS"] and on_the_vm == cli.prepare().json


def test_a_resume_is_checked_against_the_stored_run(cli, sky):
    with sigterm_after(2):
        cli.train(preset="h100_d12")
    assert (
        "matrix_lr (was 0.02"
        in problems(sky.launch("--check", "--upload-text", *flags(cli.settings), "--matrix-lr", 1))[0]
    )
    assert "nanochat reprice" in problems(sky.launch("--check", "--upload-text", *flags(cli.settings)))[0]
    assert cli("reprice", "tiny", "--price-per-hour", 0, "--store", cli.settings["store"]).code == 0
    assert sky.launch("--yes", "--upload-text", *flags(cli.settings)).json["started"] == ["tiny"]


@pytest.mark.slow
def test_code_that_cannot_train_is_caught_on_the_laptop(sky, tmp_path, monkeypatch):
    monkeypatch.setattr(Preflight, "_try_the_code", sky.trial)
    assert sky.launch("--check").json["problems"] == []
    assert sky.launch("--check", "--target-flops", 1e18).json["problems"] == []
    for folder in ("nanochat", "costs", "entrypoints"):
        shutil.copytree(ROOT / folder, tmp_path / "edited" / folder)
    model = tmp_path / "edited/nanochat/model/gpt.py"
    model.write_text(model.read_text().replace("x + self.mlp(rms(x))", "x + self.mpl(rms(x))"))
    monkeypatch.setattr(skypilot, "checkout", lambda: tmp_path / "edited")
    (found,) = problems(sky.launch("--yes", "--sky", ROOT / "sky/h100_spot.yaml"))
    assert "cannot train a tiny model" in found and "mpl" in found and not sky.calls()


def test_a_job_records_the_commit_that_launched_it(cli, sky, monkeypatch):
    from nanochat.store import provenance

    monkeypatch.setattr(provenance, "own_commit", lambda: "")  # as on a VM, whose copy has no .git
    monkeypatch.setenv("NANOCHAT_COMMIT", "a" * 40 + "+")
    sky.launch("--yes")
    assert sky.calls()[0]["envs"]["NANOCHAT_COMMIT"] == "a" * 40 + "+"
    code = cli.train().json["attempts"][0]["code"]
    assert (code["git_commit"], code["git_dirty"]) == ("a" * 40, True)


def test_a_sweep_is_checked_like_a_launch_and_its_workers_are_one_launch_with_one_limit(cli, sky, monkeypatch):
    sweep = ("sweep", "--sky", ROOT / "sky/h100_spot.yaml", "--store", cli.settings["store"], "--yes", "--json")
    assert "only on this machine" in problems(cli(*sweep, "--data", write(Path("own.jsonl"), saved("jsonl"))))[0]
    tiny = *sweep, *flags(cli.settings | {"run_name": None}), "--name", "s", "--workers", 2, "--upload-text"
    tiny += "--seeds", "0,1", "--sky-args=--infra nebius"
    launched = cli(*tiny, "--max-dollars", 5, "--price-per-hour", 1).json
    assert len(launched["started"]) == 2 and cli(*tiny, "--max-dollars", 5).json["started"] == []
    assert cli(*tiny, "--max-dollars", 5, "--seeds", "2,3").refused("other runs", "--name")
    (call,) = sky.calls()
    assert call["words"][call["words"].index("--num-jobs") + 1] == "2" and call["envs"]["COMMAND"] == "work"
    assert cli("budget", "--json", "--store", cli.settings["store"]).json["committed_usd"] == 5

    monkeypatch.delenv("HF_ENDPOINT")  # the text is in the store, and with this set the worker would start cold
    monkeypatch.setenv("NANOCHAT_JOB", call["envs"]["NANOCHAT_JOB"])
    assert cli("work", "--run-name", "s", "--store", call["envs"]["STORE"], call["envs"]["SETTINGS"]).code == 0
    assert set(cli(*tiny).json["runs"].values()) == {"finished"} and len(sky.calls()) == 1

    before = cli("budget", "--json", "--store", cli.settings["store"]).json["spent_usd"]
    late = {"SKYPILOT_CLUSTER_INFO": '{"cloud": "Nebius"}', "SKYPILOT_INTERNAL_JOB_ID": "1"}
    for name, value in (call["envs"] | late).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("nanochat.billing.machine._boot", lambda: ("boot", 3600.0))
    assert cli("work", "--run-name", "s", "--store", call["envs"]["STORE"], "--market=spot").code == 0  # too late
    assert 1 < cli("budget", "--json", "--store", cli.settings["store"]).json["spent_usd"] - before < 1.5


def test_a_spot_sweep_is_quoted_with_neither_skypilot_nor_a_store(cli, sky, s3, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *a, **k: None)
    s3.fault = lambda method, path: 403
    result = cli("sweep", "--sky", ROOT / "sky/h100_spot.yaml", "--check", "--json")
    quoted = cli("estimate", "--preset", "h100_d12", "--runs", 3, "--json").json["estimates"][0]["cost_usd"]
    assert problems(result) and json.loads(result.out)["quote"]["cost_usd"] == pytest.approx(quoted)


def test_cuda_graphs_are_refused_with_sampled_softmax(sky):
    (problem,) = problems(sky.launch("--check", "--sampled-softmax", 1, "--cuda-graphs", 1))
    assert "--sampled-softmax 0" in problem


def test_logging_a_model_needs_a_server_that_the_vm_can_reach(sky):
    (problem,) = problems(sky.launch("--check", "--log-model", 1))
    assert "MLFLOW_TRACKING_URI" in problem
    server = "--sky-args=--env MLFLOW_TRACKING_URI=http://127.0.0.1:1"
    assert sky.launch("--check", "--log-model", 1, server).json["problems"] == []


def test_the_time_limit_goes_by_the_published_speed(sky, monkeypatch):
    monkeypatch.setitem(costs.estimate.PROJECTED_STEP_S, ("h100_d12", False), 0.01)
    result = sky.launch("--check", "--sky-args=--env TIME_LIMIT=40m")
    assert "TIME_LIMIT=" in problems(result)[0] and json.loads(result.out)["quote"]["wall_s"] < 20 * 60


@pytest.mark.parametrize(("cloud", "pays"), [("AWS", True), ("Nebius", False)])
def test_a_d12s_text_is_prepared_here_only_where_its_rows_are_cheap_to_fetch(sky, s3, home, monkeypatch, cloud, pays):
    monkeypatch.setenv("TEST_CLOUDS", cloud)
    checked, declined = sky.launch("--check"), sky.launch("--check", "--prepare", 0).json
    assert bool(plan := checked.json["prepare"]) == pays == ("--prepare 0" in checked.err) and not declined["prepare"]
    saved_usd = declined["quote"]["cost_usd"] - checked.json["quote"]["cost_usd"]
    assert saved_usd == pytest.approx(plan["saves_usd"] if pays else 0)
    assert not pays or ("download 2,900.0 MB" in checked.err and "upload 2,396.0 MB" in checked.err)
    assert sky.launch().refused("--yes")
    assert not (sky.hub.gets or s3.objects("/rows/") or (home / "rows").exists())


@pytest.fixture
def slow_vm(cli, sky, monkeypatch):
    """A tiny run whose text would take a VM as long as a real one's does."""
    cli.settings |= {"data": "climbmix", "num_data_shards": 1}
    monkeypatch.setitem(costs.estimate.PACKED_TOKENS_PER_S, "vm", 4)
    return lambda *words: sky.launch(*flags(cli.settings), *words)


@pytest.mark.parametrize("text", ["climbmix", "own", "branch"])
@pytest.mark.slow
def test_after_a_launch_the_vm_downloads_and_packs_nothing(cli, sky, s3, slow_vm, home, monkeypatch, text):
    if text == "own":
        cli.settings["data"] = write(Path("own.jsonl"), saved("jsonl"))
    if text == "branch":
        cli.train(run_name="parent", keep_every=3)
        cli.settings |= {"from": "parent@3", "num_iterations": 12}
    launched = slow_vm("--yes", "--upload-text").json
    assert launched["started"] == ["tiny"] and launched["quote"]["machines"][0]["parts_s"]["data"] < 1

    (call,) = sky.calls()
    sky.forget_jobs()
    shutil.rmtree(home)
    again = slow_vm("--check").json  # the rows are in the store now
    assert not again["prepare"] and again["quote"]["cost_usd"] == pytest.approx(launched["quote"]["cost_usd"], abs=1e-3)

    sky.hub.gets.clear()
    monkeypatch.setattr("nanochat.data.rows.write_rows", None)
    monkeypatch.setattr("nanochat.text.tokenizer.Tokenizer.train", None)
    settings = shlex.split(call["envs"]["SETTINGS"])
    assert cli("train", "--json", "--price-per-hour", 1, *settings).json["status"] == "finished"
    assert not (sky.hub.gets or (home / "corpora").exists() or list(home.glob("downloads/**/*.*")))


def test_rows_in_the_laptops_cache_are_only_uploaded_and_need_no_disk(cli, sky, s3, slow_vm, home, monkeypatch):
    monkeypatch.setattr("nanochat.spot.preparation.free_bytes", lambda folder: 1000)
    full = slow_vm("--check").json
    assert not full["prepare"] and "NANOCHAT_HOME" in str(full["notes"])
    cli.prepare(store=None, num_iterations=60)
    shutil.rmtree(home / "downloads")
    sky.hub.gets.clear()
    plan = slow_vm("--yes").json["prepare"]
    rows = sum(path.stat().st_size for path in home.glob("rows/*/*/*"))
    assert (plan["download_bytes"], plan["upload_bytes"]) == (0, rows)
    assert len(s3.objects("tokens.bin")) == 2 and not sky.hub.gets


def test_a_sweep_prepares_each_text_once_and_never_this_pythons_own(cli, sky, s3, slow_vm):
    assert not slow_vm("--check", "--data", "builtin").json["prepare"]
    one = slow_vm("--check").json["prepare"]
    sweep = ("sweep", "--sky", ROOT / "sky/h100_spot.yaml", "--yes", "--json", "--seeds", "0,1")
    result = cli(*sweep, *flags(cli.settings | {"run_name": None})).json
    assert result["prepare"] == one | {"saves_usd": pytest.approx(one["saves_usd"], rel=0.2)}
    assert len(sky.calls()) == 1 and len(s3.objects("tokens.bin")) == len(sky.hub.gets) == 2


def test_a_failure_or_ctrl_c_while_preparing_starts_no_job(sky, s3, slow_vm):
    def ends(code):
        result = slow_vm("--yes")
        assert result.code == code and "Traceback" not in result.err and not sky.calls(), result.err
        assert result.err.lower().count("no job was started") == 1
        return result.err

    sky.hub.faults += ["changed"]
    assert "checksum" in ends(1)
    s3.fault = lambda method, path: os.kill(os.getpid(), signal.SIGINT) if "tokens.bin" in path and once() else None
    once = iter([True, *[False] * 99]).__next__
    assert "SIGINT" in ends(75)
    assert slow_vm("--yes").json["started"] == ["tiny"] and len(s3.objects("tokens.bin")) == 2


def test_a_launch_counts_your_own_text_at_its_real_size(sky):
    text = write(Path("own.jsonl"), saved("jsonl"))
    quote = sky.launch("--check", "--upload-text", "--prepare", 0, "--data", text).json["quote"]
    packing_s = (2205 + 80) * 2**19 / costs.estimate.PACKED_TOKENS_PER_S["vm"]
    assert packing_s < quote["machines"][0]["parts_s"]["data"] < packing_s + 1
