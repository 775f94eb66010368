"""`nanochat eval`, and CORE during training."""

import math
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
import torch

from chats import conversations
from helpers import (
    TINY,
    QuietHandler,
    documents,
    flags,
    logged_steps,
    serving,
    sigterm_after,
    wait_for,
    write_corpus,
    write_shard,
)
from nanochat.cli.main import main
from nanochat.evals.core import bundle as bundle_module
from nanochat.evals.core import evaluate
from nanochat.text.tokenizer import Tokenizer
from tasks import jsonl, rows_of, write_bundle


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle/eval_bundle")


@pytest.fixture(scope="module")
def trained_once(corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOCHAT_HOME", str(home))
        assert main(["train", *flags(TINY | {"data": corpus})]) == 0
    return home


@pytest.fixture
def tiny(trained_once, home):
    """The store has that run."""
    shutil.copytree(trained_once, home)


@pytest.fixture
def run_eval(cli, bundle):
    def run(**settings):
        defaults = {"model": "tiny", "eval_bundle": bundle, "dtype": "float32", "tracking": 0}
        return cli("eval", "--json", *flags(defaults | settings))

    return run


@pytest.fixture
def scored(monkeypatch):
    """Labels of the tasks scored in this process. Those in `.stop_at` get a SIGTERM instead, once."""

    class Scored(list):
        stop_at = set()  # noqa: RUF012

    def spy(model, tokenizer, task, *rest):
        if task.label in labels.stop_at:
            labels.stop_at.remove(task.label)
            signal.raise_signal(signal.SIGTERM)
        result = real(model, tokenizer, task, *rest)
        labels.append(task.label)
        return result

    real, labels = evaluate.accuracy, Scored()
    monkeypatch.setattr(evaluate, "accuracy", spy)
    return labels


def test_eval_repeats_what_training_measured_and_changes_neither_status_nor_time(cli, run_eval, bundle):
    trained = cli.train(core_metric_every=100, sample_every=100, eval_bundle=bundle).json
    result = run_eval()
    assert [result.json[key] for key in ("val_bpb", "core", "samples")] == [
        trained[key] for key in ("val_bpb", "core", "samples")
    ]
    tasks = result.json["tasks"]
    assert [task["baseline"] for task in tasks.values()] == [0.25, 0.5, 0]
    assert tasks["schema"]["centered"] == pytest.approx(2 * tasks["schema"]["accuracy"] - 1)
    assert result.json["core"] == pytest.approx(sum(task["centered"] for task in tasks.values()) / 3)
    variances = [t["accuracy"] * (1 - t["accuracy"]) / 12 / (1 - t["baseline"]) ** 2 for t in tasks.values()]
    assert result.json["core_stderr"] == pytest.approx(math.sqrt(sum(variances)) / 3)
    assert all(words in result.err for words in ("GPT-2 XL", "0.1400", "not the 22-task CORE"))
    assert cli.show() == trained


def test_every_way_of_naming_a_model(cli, run_eval, s3, tracking, tmp_path, home):
    trained = cli.train(tracking=1, upload_checkpoint=1).json
    row_id, uri = tracking.search_runs(["0"])[0].info.run_id, f"{cli.settings['store']}/{trained['checkpoint']}"
    copy = tracking.download_artifacts(row_id, "checkpoint", str(tmp_path))
    for model, store in (("tiny", cli.settings["store"]), (row_id, None), (uri, None), (copy, None)):
        result = run_eval(model=model, store=store, what="bpb").json
        assert (result["val_bpb"], result["weights_sha256"]) == (trained["val_bpb"], trained["weights_sha256"])
    assert len(cli.history().evaluations) == 3 and len(list(home.glob("models/tiny-*"))) == 1
    for key in s3.objects("/runs/"):
        s3.client.delete_object(Bucket=s3.bucket, Key=key)
    assert run_eval(model=row_id, what="bpb").json["val_bpb"] == trained["val_bpb"]  # from the artifact


def test_an_interrupted_evaluation_resumes_at_its_task(cli, run_eval, scored, tiny):
    scored.stop_at.add("schema")
    assert run_eval(what="core").code == 75 and cli.show()["status"] == "finished"
    assert len(run_eval(what="core").json["tasks"]) == 3
    assert scored == ["multiple_choice", "schema", "language_modeling"]
    assert run_eval(what="core", max_per_task=5).json["tasks"]["schema"]["examples"] == 5 and len(scored) == 6


def test_training_runs_core_after_the_checkpoint_and_resumes_at_its_task(cli, bundle, scored):
    cli.settings |= {"core_metric_every": 4, "eval_bundle": bundle, "core_metric_max_per_task": 5}
    scored.stop_at.add("schema")
    assert cli.train().code == 75 and cli.train().code == 0
    assert scored == ["multiple_choice", "schema", "language_modeling"] * 2
    events = [event for attempt in cli.history().attempts for event in attempt.events]
    order = [(event["type"], event["step"]) for event in events if event["type"] in ("checkpoint", "core")]
    assert order == [("checkpoint", 4), ("core", 4), ("checkpoint", 6), ("core", 6)]


def test_a_store_that_is_away_at_a_core_step_does_not_stop_training(cli, bundle, s3, no_retries):
    s3.fault = lambda method, path: 503 if "step0000004" in path else None
    result = cli.train(core_metric_every=4, eval_bundle=bundle)
    assert "goes on without core" in result.err and result.json["core_result"]["step"] == 6


def test_a_copied_checkpoints_row_takes_val_bpb_only_on_its_own_rows(cli, run_eval, home, tracking, tiny):
    trained = cli.show()
    shutil.copytree(home / trained["checkpoint"], "copy")
    for eval_tokens in (32, None):
        assert run_eval(model="./copy", what="bpb", eval_tokens=eval_tokens, tracking=1).code == 0
    assert tracking.search_runs(["0"])[0].data.metrics["val_bpb"] == trained["val_bpb"]


@pytest.mark.slow
def test_eval_core_through_mlflow_run_logs_to_the_trained_runs_row(cli, run_eval, bundle, tracking):
    cli.train(tracking=1)
    assert cli.mlflow_run("eval_core", {"model": "tiny", "eval_bundle": bundle, "max_per_task": 10}).exits_with(0)
    wait_for(lambda: len(tracking.search_runs(["0"])) == 1, "the spare row to go")
    full = cli.show()["core_result"]
    run_eval(tracking=1, tasks="schema")  # a quick look
    Path("mine.jsonl").write_bytes(jsonl(rows_of("schema", 4)))
    own = run_eval(tasks="mine.jsonl").json["tasks"]["mine"]
    assert cli("sync").code == 0
    (row,) = tracking.search_runs(["0"])
    expected = {"core": full["core"], "core_stderr": full["core_stderr"], "core_max_per_task": 10, "core_tasks": 3}
    assert expected.items() <= row.data.metrics.items() and cli.show()["core"] == full["core"]
    assert row.data.metrics["tasks.schema.centered"] == full["tasks"]["schema"]["centered"]
    assert row.data.metrics["tasks.mine.accuracy"] == own["accuracy"]
    assert row.info.status == "FINISHED" and logged_steps(tracking, row, "core") == [6]
    tables = [tracking.load_table("0", each.path) for each in tracking.list_artifacts(row.info.run_id, "core")]
    assert sorted(map(len, tables)) == [1, 1, 3]


def test_a_bundle_as_folder_zip_or_url_downloaded_once(run_eval, bundle, tmp_path, tiny):
    archive = Path(shutil.make_archive(tmp_path / "bundle", "zip", bundle.parent))
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("../../escaped", "never written")
    bodies = [archive.read_bytes()[:500], archive.read_bytes()]

    class Host(QuietHandler):
        def do_GET(self):
            self.reply(200, bodies.pop(0))

    expected = run_eval(what="core").json
    with serving(Host) as url:
        assert run_eval(what="core", eval_bundle=url).refused("not a whole zip")
        for location in (bundle.parent, archive, url, url):
            assert run_eval(what="core", eval_bundle=location).json == expected
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path.parent / "escaped").exists()
    with zipfile.ZipFile("partial.zip", "w") as file:
        file.write(bundle / "core.yaml", "core.yaml")
    assert run_eval(what="core", eval_bundle="partial.zip").refused("multiple_choice.jsonl is missing")


def test_a_missing_bundle_is_known_before_training(cli, home, monkeypatch):
    with serving(QuietHandler) as closed:
        monkeypatch.setattr(bundle_module, "PUBLIC_BUNDLE", closed)
    for location in (closed, "nowhere.zip"):
        assert cli.train(core_metric_every=3, eval_bundle=location).refused("--eval-bundle")
    assert not (home / "runs").exists()
    result = cli.train(core_metric_every=3)
    assert result.json["core"] is None and "without CORE" in result.err.splitlines()[0]


def test_a_users_own_task_needs_no_bundle(run_eval, tmp_path, tiny):
    (tmp_path / "mine.jsonl").write_bytes(jsonl(rows_of("multiple_choice", 6)))
    task = run_eval(tasks="mine.jsonl", eval_bundle="nowhere").json["tasks"]["mine"]
    assert (task["examples"], task["baseline"]) == (6, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"query": ', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"query": "q", "choices": ["a", "b"]}', "lacks gold"),
        (b'{"query": "q", "choices": ["a", "b"], "gold": 2}', "from 0 to 1"),
        (b'{"query": "q", "choices": "ab", "gold": 0}', "list of two or more"),
        (b'{"query": "caf\x81", "choices": ["a", "b"], "gold": 0}', "UTF-8"),
    ],
)
def test_a_malformed_row_is_reported_with_file_and_line(cli, bundle, line, cause):
    (bundle / "eval_data/multiple_choice.jsonl").write_bytes(jsonl(rows_of("multiple_choice", 3)) + b"\n" + line)
    assert cli.train(core_metric_every=3, eval_bundle=bundle).refused("multiple_choice.jsonl, line 5", cause)


def test_mistakes(run_eval, bundle, tiny):
    assert run_eval(model=None).refused("--model") and run_eval(model="other").refused("nanochat runs")
    assert run_eval(what="core,speed").refused("bpb,core,sample")
    assert run_eval(model=bundle).refused("not a whole checkpoint")
    assert run_eval(tasks="copa").refused("no task 'copa'", "schema")
    (bundle / "core.yaml").write_text((bundle / "core.yaml").read_text().replace("schema.jsonl", "../../secret"))
    assert run_eval().refused("outside the bundle")
    (bundle / "core.yaml").write_text("icl_tasks: [{label: x}]")
    assert run_eval().refused("core.yaml is malformed")


def test_a_swapped_tokenizer_and_changed_validation_text_are_refused(cli, run_eval, home, tmp_path):
    folder = write_corpus(tmp_path / "text")
    with sigterm_after(2):
        cli.train(data="text")
    write_shard(folder / "shard_09999.parquet", documents(200, 8))
    assert run_eval(what="bpb").refused("has changed")
    assert run_eval(what="bpb", data=folder, allow_trained_text=1).json["step"] == 2
    other = Tokenizer.train([text.upper() for text in documents(500, 3)], 320)
    (home / cli.show()["checkpoint"] / "tokenizer.json").write_bytes(other.to_json())
    assert run_eval().refused("tokenizer.json")


def test_other_text_gives_no_val_bpb_once_the_training_shards_have_gone(cli, run_eval, tmp_path):
    folder = write_corpus(tmp_path / "text", 400)
    trained = cli.train(data=folder, num_iterations=1).json
    Path("seen.jsonl").write_bytes(jsonl({"text": text} for text in documents(200, 0)))
    moved = folder.rename("moved")
    assert run_eval(what="bpb", val_data="seen.jsonl").refused("changed or gone", "--allow-trained-text")
    unchecked = run_eval(what="bpb", val_data="seen.jsonl", allow_trained_text=1).json
    assert unchecked["unchecked_bpb"] > 0 and "val_bpb" not in unchecked
    assert not any(event["type"] == "eval" for each in cli.history().evaluations for event in each.events)
    assert run_eval(what="bpb", data=moved).json["val_bpb"] == trained["val_bpb"]


def test_a_fine_tuned_model_is_not_scored_on_the_shards_that_its_base_trained_on(cli, run_eval):
    cli.train(max_seq_len=64, num_iterations=1)
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(30)))
    tune = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 1, "tracking": 0, "report": 0}
    assert cli("sft", "--run-name", "chat", *flags(tune)).code == 0
    Path("seen.jsonl").write_bytes(jsonl({"text": text} for text in documents(200, 0)))
    assert run_eval(model="chat", what="bpb", val_data="seen.jsonl").refused("trained on all")


def test_a_hugging_face_model_gets_every_measure_and_a_row_of_its_own(cli, run_eval, corpus, tracking, tmp_path):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(documents(100, 0), 300, special_tokens=["<s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token="<s>").save_pretrained(tmp_path / "theirs")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=300, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "theirs")
    result = run_eval(model="hf:./theirs", what="bpb,core,sample", data=corpus, eval_tokens=640, tracking=1).json
    text = " ".join(documents(200, 1))
    assert result["val_bpb"] == pytest.approx(math.log2(300) * len(bpe.encode(text).ids) / len(text), rel=0.1)
    (row,) = tracking.search_runs(["0"])
    assert (row.info.status, row.data.metrics["core"], row.data.metrics["val_bpb"]) == (
        "FINISHED",
        result["core"],
        result["val_bpb"],
    )
    assert len(result["samples"]) == 5 and cli("runs", "--json").json["runs"] == []

    (tmp_path / "theirs/model.safetensors").unlink()
    assert run_eval(model="hf:./theirs").refused("Check the folder's files")
    (tmp_path / "theirs/config.json").write_text('{"model_type": "new", "auto_map": {"AutoConfig": "new.Config"}}')
    assert run_eval(model="hf:./theirs").refused("code of its own")
    assert run_eval(model="hf:./absent").refused("no config.json")
