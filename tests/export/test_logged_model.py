"""`--log-model 1`, `export --format mlflow` and `nanochat.load`."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch

import nanochat
from chats import conversations, exchange
from environments import Environment
from helpers import flags, free_port, logged_steps, server_process
from nanochat.errors import UserError
from nanochat.loading import from_newest_whole
from nanochat.store.source import own_source
from tasks import jsonl

pytestmark = pytest.mark.usefixtures("float32")
LIVELY = {"matrix_lr": 0.5, "unembedding_lr": 0.5, "embedding_lr": 5}
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(autouse=True)
def mlflow_left_as_found(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a model adds its code


def fine_tune(cli, **settings):
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(60)))
    usual = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 3, "report": 0, "run_name": "chat"}
    return cli("sft", "--json", *flags(usual | {"store": cli.settings.get("store")} | settings)).json


def test_a_logged_model_is_linked_to_its_metrics_answers_and_is_logged_once(cli, tracking):
    import mlflow

    summary = cli.train(tracking=1, log_model=1, recipe="fast", price_per_hour=36, **LIVELY).json
    (row,), (logged,) = tracking.search_runs(["0"]), tracking.search_logged_models(["0"])
    assert (logged.source_run_id, logged.status, row.info.status) == (row.info.run_id, "READY", "FINISHED")
    assert {each.key: each.value for each in logged.metrics}["val_bpb"] == summary["val_bpb"]
    cost = cli("reprice", "tiny", "--price-per-hour", 18, "--json").json["cost_usd"]
    assert cli("sync").code == 0
    (row,), linked = tracking.search_runs(["0"]), tracking.get_logged_model(logged.model_id).metrics
    costs = {each.timestamp: each.value for each in linked if each.key == "cost_usd"}
    assert len(costs) == 2 and costs[max(costs)] == row.data.metrics["cost_usd"] == pytest.approx(cost, rel=1e-3)
    assert cli("export", "--model", "tiny", "--format", "mlflow", "--json").json == {"model": logged.model_uri}
    assert len(tracking.search_logged_models(["0"])) == 1 and logged_steps(tracking, row, "loss") == [1, 2, 3, 4, 5, 6]

    model, ours = mlflow.pyfunc.load_model(f"runs:/{row.info.run_id}/model"), nanochat.load("tiny")
    assert model.predict(["the", "a n"], GREEDY) == [ours.generate(each, **GREEDY) for each in ("the", "a n")]
    assert model.predict("the", {"seed": 1}) == [ours.generate("the", seed=1)] != model.predict("the", {"seed": 2})
    with pytest.raises(mlflow.MlflowException, match="context"):
        model.predict(["the " * 99])
    folder = Path(logged.artifact_location)
    pins = (folder / "requirements.txt").read_text().split()
    assert {pin.split("==")[0] for pin in pins} == {"mlflow", "msgspec", "numpy", "safetensors", "tiktoken", "torch"}
    assert all("==" in pin and "+" not in pin for pin in pins)
    assert not [path for path in folder.rglob("*") if path.suffix in (".pkl", ".pt", ".pyc")]


@pytest.mark.slow
def test_a_chat_model_in_a_folder_takes_a_prompt_or_messages(cli):
    import mlflow
    from mlflow.pyfunc.scoring_server import invocations

    cli.train(max_seq_len=64, **LIVELY)
    fine_tune(cli, tracking=0)
    assert cli("export", "out", "--model", "chat", "--format", "mlflow").code == 0
    model, ours, asked = mlflow.pyfunc.load_model("out"), nanochat.load("chat"), exchange("a", "b") + exchange("e", "")
    replies, schema = [ours.chat(asked[:count], **GREEDY) for count in (1, 3)], model.metadata.get_input_schema()
    assert model.predict({"prompt": "a"}, GREEDY) + model.predict({"messages": asked[:3]}, GREEDY) == replies
    assert model.predict(["a", "e"], GREEDY) == [replies[0], ours.chat(asked[2:3], **GREEDY)]
    for body in ({"inputs": ["a"]}, {"inputs": {"prompt": "a"}}, {"inputs": {"messages": asked[:1]}}):
        served = invocations(json.dumps(body | {"params": GREEDY}), "application/json", model, schema)
        assert json.loads(served.response) == {"predictions": replies[:1]}
    briefed = [[{"role": role, "content": "b"}, asked[0]] for role in ("developer", "system")]
    unlimited = {"seed": 1, "top_k": -1, "max_tokens": -1}
    assert model.predict({"messages": briefed[0]}, unlimited) == [ours.chat(briefed[1], seed=1, top_k=0)]
    for wrong in ({"question": "a"}, {"prompt": "a", "messages": asked[:3]}):
        with pytest.raises(mlflow.MlflowException, match="either"):
            model.predict(wrong)


def test_a_failure_to_log_leaves_the_run_finished_and_a_command_logs_it_later(cli, tracking, monkeypatch):
    Path("blocked").touch()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := tracking.create_experiment("e", "blocked/artifacts"))
    result = cli.train(tracking=1, log_model=1)
    assert result.json["status"] == "finished" and "--format mlflow" in " ".join(result.err.split())
    assert not tracking.search_logged_models([experiment])
    failed = cli("export", "--model", "tiny", "--format", "mlflow")
    assert failed.code == 1 and "did not take" in failed.err and "Traceback" not in failed.err
    Path("blocked").unlink()
    uri = cli("export", "--model", "tiny", "--format", "mlflow", "--json").json["model"]
    assert [each.model_uri for each in tracking.search_logged_models([experiment])] == [uri]


def test_a_model_that_belongs_to_no_run_gets_a_finished_row(cli, home, tracking):
    cli.train()
    shutil.copytree(max(home.glob("runs/tiny/checkpoints/*")), "loose")
    assert cli("export", "--model", "loose", "--format", "mlflow").code == 0
    assert [row.info.status for row in tracking.search_runs(["0"])] == ["FINISHED"]


def test_logging_that_cannot_work_is_refused_before_training(cli, tracking, monkeypatch):
    from nanochat.export import formats as export

    assert cli.train(log_model=1).refused("--log-model", "tracking")
    edited = own_source() | {"nanochat/model/loss.py": b"import my_layers"}
    monkeypatch.setattr(export, "own_source", lambda: edited)
    assert cli.train(log_model=1, tracking=1).refused("my_layers")
    assert cli("runs", "--json").json["runs"] == []


def test_a_notebook_generates_chats_and_scores(cli, home):
    cli.train(**LIVELY)
    model = nanochat.load("tiny", store=home)
    said = cli("chat", "--model", "tiny", "--prompt", "the", "--json", *flags(GREEDY)).json["text"]
    assert model.generate("the", **GREEDY) == said != ""
    assert model.chat(exchange("a", "")[:1], **GREEDY) == model.generate("User: a\nAssistant:", **GREEDY)

    gpt, tokenizer = from_newest_whole("tiny", None, lambda source: (source.model(), source.tokenizer()))[1]
    tokens = torch.tensor([[tokenizer.bos, *tokenizer.encode("the rest of it")]])
    expected = -gpt.token_losses(gpt(tokens[:, :-1]), tokens[:, 1:]).sum().item()
    assert math.isclose(model.score("the rest of it"), expected, abs_tol=1e-4) and model.score("") == 0
    assert math.isclose(model.score("the") + model.score(" rest of it", prompt="the"), expected, abs_tol=1e-4)
    assert math.isclose(nanochat.load("tiny", stored_code=True).score("the rest of it"), expected, abs_tol=1e-4)
    with pytest.raises(ValueError, match="context"):
        model.score("the " * 99)
    with pytest.raises(UserError, match="not a run"):
        nanochat.load("other")


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, nanochat; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
def test_a_model_from_s3_is_registered_loaded_by_its_alias_and_served_on_its_own_pins(cli, s3, tracking):
    cli.train(max_seq_len=64, **LIVELY)
    fine_tune(cli, tracking=0)
    store, asked = cli.settings["store"], exchange("a", "")[:1]
    uri = cli("export", "--model", "chat", "--store", store, "--format", "mlflow", "--json").json["model"]
    expected = nanochat.load("chat", store).chat(asked, **GREEDY)
    pins = Path(tracking.get_logged_model(uri.removeprefix("models:/")).artifact_location, "requirements.txt")
    fresh = Environment(*pins.read_text().split())
    script = f"""
import json, mlflow
version = mlflow.register_model({uri!r}, "tiny-chat")
mlflow.MlflowClient().set_registered_model_alias("tiny-chat", "best", version.version)
print(json.dumps(mlflow.pyfunc.load_model("models:/tiny-chat@best").predict({{"messages": {asked}}}, {GREEDY})))
"""
    assert json.loads(fresh.run("-c", script).splitlines()[-1]) == [expected] != [""]

    port = free_port()
    serve = ["-m", "mlflow", "models", "serve", "-m", "models:/tiny-chat@best", "--env-manager=local", f"--port={port}"]
    with server_process([fresh.python, *serve], port, env=fresh.variables) as url:
        answer = requests.post(f"{url}/invocations", json={"inputs": {"prompt": "a"}, "params": GREEDY})
        assert answer.json() == {"predictions": [expected]}
        assert requests.post(f"{url}/invocations", json={"messages": asked, **GREEDY}).json() == [expected]
        refused = requests.post(f"{url}/invocations", json={"messages": exchange("a", "b")})
        assert refused.status_code == 400 and "last message" in refused.text
