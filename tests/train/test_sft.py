"""Fine-tuning, chat evaluation and the speedrun."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from chats import CASES, COLUMNS, FORMS, KINDS, conversations, exchange, records, save, write_sets
from helpers import after_each_step, documents, flags, sigterm_after
from models import lively_model
from nanochat.cli.flags import parse_settings
from nanochat.data.chat import rows as chat_rows
from nanochat.data.chat.sets import GSM8K, set_conversation
from nanochat.evals.chat_tasks import final_number
from nanochat.model.loss import IGNORE
from nanochat.text.tokenizer import Tokenizer
from nanochat.train import trainer
from nanochat.train.passes import Passes
from tasks import jsonl

FAST = {"matrix_lr": 0.5, "unembedding_lr": 0.5, "embedding_lr": 5}  # the tiny batch scales rates far down


@pytest.fixture
def sft(cli):
    cli.train(max_seq_len=64, **FAST)
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(200)))

    def run(**settings):
        usual = {
            "model": "tiny",
            "data": "chats.jsonl",
            "run_name": "tuned",
            "num_iterations": 6,
            "device_batch_size": 1,
        }
        return cli("sft", "--json", *flags(usual | {"dtype": "float32", "tracking": 0, "report": 0} | settings))

    return run


def test_fine_tuning_lowers_held_out_loss_ends_turns_and_links_to_its_base(cli, sft, tracking):
    assert cli("sync").code == 0
    result = sft(num_iterations=60, tracking=1, report=1).json
    first, last = (event["val_bpb"] for event in cli.history("tuned").events("eval"))
    assert last < first / 4 and result["data"]["conversations"] == 183
    reply = cli("chat", "--json", "--model", "tuned", "--prompt", "tea", "--temperature", 0).json
    assert reply == {"model": "tuned", "text": "the end.", "finish_reason": "stop"}
    rows = {row.info.run_name: row for row in tracking.search_runs(["0"])}
    assert rows["tuned"].data.tags["mlflow.parentRunId"] == rows["tiny"].info.run_id
    multipliers = [event["lr_multiplier"] for event in cli.history("tuned").events("step")]
    assert multipliers[:31] == [0.8] * 31 and multipliers[45] == pytest.approx(0.4)


def test_it_starts_from_the_bases_weights_and_moments(cli, sft, home):
    seen = []
    with after_each_step(lambda state: seen.append(state.optimizer.earlier_steps)):
        tuned = sft(lr_frac=0, num_iterations=1).json
    assert tuned["weights_sha256"] == cli.show()["weights_sha256"] and seen == [6]
    before, after = (load_file(home / each["checkpoint"] / "optimizer.safetensors") for each in (cli.show(), tuned))
    assert (after["head.weight.square"] >= 0.959 * before["head.weight.square"]).all()


def test_it_resumes_exactly_and_refuses_other_data_or_tokenizer(cli, sft, home):
    for step in (2, 5):
        with sigterm_after(step):
            assert sft().code == 75
    assert sft(seed=1).refused("seed")
    assert sft().json["weights_sha256"] == sft(run_name="unbroken").json["weights_sha256"]
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(100)))
    assert sft().refused("data")
    other = Tokenizer.train([text.upper() for text in documents(500, 3)], 320)
    (home / cli.show()["checkpoint"] / "tokenizer.json").write_bytes(other.to_json())
    assert sft(run_name="new").refused("tokenizer.json") and cli("chat", "--model", "tiny", "--prompt", "a").refused(
        "tokenizer.json"
    )


def test_it_resumes_once_its_bases_checkpoints_are_gone(cli, sft):
    unbroken = sft(run_name="unbroken").json
    with sigterm_after(2):
        assert sft().code == sft(run_name=None).code == 75
    assert cli("rm", "tiny", "--only", "checkpoints", "--yes").code == 0
    assert sft(seed=1).refused("seed") and sft(run_name=None, seed=1).refused("took the checkpoints")
    assert sft().json["weights_sha256"] == sft(run_name=None).json["weights_sha256"] == unbroken["weights_sha256"]


def test_a_new_base_of_the_same_name_stops_no_resume_and_claims_no_result(cli, sft):
    unbroken = sft(run_name="unbroken").json
    with sigterm_after(2):
        assert sft().code == 75
    assert cli("rm", "tiny", "--yes").code == cli.train(max_seq_len=64).code == 0
    assert sft().json["weights_sha256"] == unbroken["weights_sha256"]
    assert sft().refused("base_weights_sha256", "--run-name")


def test_an_unfinished_base_is_taken_only_by_its_checkpoint(cli, sft, home):
    with sigterm_after(2):
        cli.train(run_name="cut", max_seq_len=64)
    assert sft(model="cut").refused("has not finished")
    assert sft(model=home / cli.show("cut")["checkpoint"]).code == 0


def test_mostly_oversized_and_prompt_only_conversations(sft):
    long, ask = " ".join(documents(30, 2)), [{"role": "user", "content": "tea"}]
    Path("odd.jsonl").write_bytes(
        jsonl([exchange(word, long) for word in "tea"] + [exchange(long, "no")] * 40 + [ask] * 50)
    )
    result = sft(data="odd.jsonl")
    counts = [result.json["data"][f"conversations_{name}"] for name in ("cut", "long_prompt", "no_reply")]
    assert counts == [3, 40, 50] and result.json["loss"] > 0 and "40 of 93 conversations were skipped" in result.err
    Path("odd.jsonl").write_bytes(jsonl([ask] * 5))
    assert sft(data="odd.jsonl", run_name="none").refused("5 were skipped")


def test_an_unevenly_masked_batch_split_any_way_gives_one_gradient():
    model, tokens = lively_model(), torch.randint(300, (4, 33))
    targets = tokens[:, 1:].masked_fill(torch.arange(32) >= torch.tensor([[1], [32], [0], [9]]), IGNORE)
    grads = []
    for rows in (4, 2, 1):
        Passes(model, rows).accumulate(tokens[:, :-1], targets, torch.tensor(1 / 42))
        grads.append([parameter.grad.clone() for parameter in model.parameters()])
    torch.testing.assert_close(grads[1:], grads[:1] * 2, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_every_form_in_every_format_gives_one_set_of_weights(sft):
    assert len({weights_of(sft, form, kind) for form in FORMS for kind in KINDS}) == 1


def weights_of(sft, form, kind):
    """The sides are given, since a system text does not decide one and the same words in a prompt do."""
    data = save([row | {"split": "train" if at else "val"} for at, row in enumerate(records(form))], kind, Path(form))
    result = sft(data=data, columns=COLUMNS.get(form), run_name=None, num_iterations=1)
    assert "warning" not in result.err and result.json["data"]["conversations"] in range(20, 24)
    return result.json["weights_sha256"]


def test_a_context_and_a_turns_weight_reach_the_weights(cli, sft):
    cli.train(run_name="long", max_seq_len=128, num_iterations=1)
    context, as_input, weight0, weight1 = (
        sft(model="long", data=CASES / f"{name}.jsonl", run_name=name, num_iterations=1).json["weights_sha256"]
        for name in ("context", "context_as_input", "weight0", "weight1")
    )
    assert context == as_input and weight0 != weight1


def test_bad_rows_leave_no_run_and_can_be_skipped(cli, sft):
    good = Path("chats.jsonl").read_bytes()
    Path("odd.jsonl").write_bytes(b'{"messages": 1}\n' + good + b"{oops\n")
    assert sft(data="odd.jsonl").refused("2 row(s)", "line 1:", "line 202:", "--skip-bad-rows")
    assert [each["name"] for each in cli("runs", "--json").json["runs"]] == ["tiny"]
    skipped = sft(data="odd.jsonl", skip_bad_rows=1, num_iterations=1).json
    assert skipped["data"]["conversations_malformed"] == 2 and "line 202" in "".join(skipped["warnings"])
    assert skipped["weights_sha256"] == sft(run_name="clean", num_iterations=1).json["weights_sha256"]
    assert sft(data="odd.jsonl", run_name="again").refused("2 row(s)")  # though their rows are in the cache


def test_a_preview_marks_the_trained_tokens_checks_the_rest_and_makes_no_run(cli, sft):
    turns = [*exchange("a", "no"), *exchange("b", "yes")]
    turns[1]["weight"] = 0
    rows = [{"messages": turns, "id": 1}, exchange("a", "tea " * 99), exchange("a", "")]
    Path("few.jsonl").write_bytes(jsonl(rows))
    result = sft(data="few.jsonl", preview=2)
    first, second = result.json["conversations"]
    asked = "<|user_start|>{}<|user_end|><|assistant_start|>".format
    assert first["stretches"] == [
        {"use": "read", "text": f"<|bos|>{asked('a')}no<|assistant_end|>{asked('b')}"},
        {"use": "trained", "text": "yes<|assistant_end|>"},
    ]
    assert second["trained_tokens"] == 65 - 5 and second["stretches"][-1]["use"] == "cut off"
    assert "trained  'yes<|assistant_end|>'" in result.err and "A reply is empty" in result.err
    Path("few.jsonl").write_bytes(jsonl([*rows, {"a": 1}]))
    assert sft(data="few.jsonl", preview=1).refused("line 4")
    assert [each["name"] for each in cli("runs", "--json").json["runs"]] == ["tiny"]


def test_a_preemption_while_preparing_is_in_the_ledger(cli, sft, home, tracking):
    by_epochs = {"num_iterations": None, "epochs": 0.2, "price_per_hour": 3600, "tracking": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_rows, "pack_whole", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert sft(**by_epochs).code == 75
    cut = cli.show("tuned")
    assert cut["status"] == "interrupted" and cut["cost_usd"] > 0
    assert [event["name"] for event in cli.history("tuned").events("phase")] == ["data"]
    assert cli("report", "tuned").code == cli("runs").code == cli("show", "tuned").code == 0

    with sigterm_after(2):
        assert sft(**by_epochs).code == 75
    assert sft(**by_epochs | {"epochs": 0.4}).refused("num_iterations")
    done = sft(**by_epochs).json
    steps = -(-done["data"]["rows"] // 10)
    assert done["step"] == done["num_iterations"] == done["experiment"]["num_iterations"] == steps > 2
    assert len(done["attempts"]) == 3 and done["cost_usd"] > cut["cost_usd"]
    assert done["weights_sha256"] == sft(run_name="unbroken", num_iterations=steps).json["weights_sha256"]
    (row,) = tracking.search_runs(["0"], "run_name = 'tuned'")
    assert row.data.params["num_iterations"] == str(steps)


def test_settings_can_be_mended_until_the_rows_are_packed(cli, sft):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_rows, "pack_whole", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert sft().code == 75
    done = sft(skip_bad_rows=1, num_iterations=1).json
    assert done["experiment"]["skip_bad_rows"] and done["step"] == 1 and len(done["attempts"]) == 2
    assert sft(num_iterations=1).refused("skip_bad_rows")


@pytest.mark.slow
def test_a_run_whose_journal_was_lost_after_packing_goes_on(sft, home):
    with sigterm_after(1):
        assert sft(num_iterations=None, epochs=0.1).code == 75
    shutil.rmtree(home / "runs/tuned/attempts"), shutil.rmtree(home / "runs/tuned/checkpoints")
    assert json.loads((home / "runs/tuned/run.json").read_text())["plan"]["num_iterations"] > 1
    assert sft(num_iterations=None, epochs=0.1).json["status"] == "finished"


def test_gsm8ks_calls_and_final_numbers():
    (_, reply) = set_conversation(GSM8K, {"question": "q", "answer": "a <<6*7=42>>42\n#### 1,042"})
    assert [tuple(part.values()) for part in reply["content"]][:3] == [
        ("text", "a "),
        ("python", "6*7"),
        ("python_output", "42"),
    ]
    assert [final_number(text) for text in ("#### 1,042.", "####-3.50", "42")] == ["1042", "-3.5", None]


def test_two_ranks_with_unequal_numbers_of_targets_fine_tune_as_one_does(cli, sft):
    texts = documents(200, 5)
    mixed = [
        exchange(text[:4], text * 9) if index % 2 else exchange(text[:40], "no") for index, text in enumerate(texts)
    ]
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in mixed))
    counts = []

    def count_targets(state, inputs, targets, *rest, real=trainer.train_step):
        counts.append((targets != IGNORE).sum(dim=1).tolist())
        return real(state, inputs, targets, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "train_step", count_targets)
        alone = sft(run_name="alone").json
    assert any(max(rows) > 3 * min(rows) for rows in counts) and {len(rows) for rows in counts} == {2}
    settings = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 6, "dtype": "float32", "tracking": 0}
    command = [sys.executable, "-m", "nanochat", "sft", *flags(settings | {"run_name": "two", "nproc": 2, "report": 0})]
    assert cli.spawn(*command).exits_with(0)
    losses = [[event["loss"] for event in cli.history(name).events("step")] for name in ("alone", "two")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert cli.show("two")["val_bpb"] == pytest.approx(alone["val_bpb"], abs=1e-3)


def test_the_mixture_trains_and_the_chat_tasks_score_what_it_taught(cli, tracking, tmp_path):
    cli.train(max_seq_len=128, total_batch_size=512, **FAST)
    common = flags({"chat_sets": write_sets(tmp_path / "sets"), "dtype": "float32"})
    tuned = cli(
        "sft", "--json", "--model", "tiny", "--run-name", "tuned", "--num-iterations", 80, "--report", 0, *common
    ).json
    assert tuned["data"]["conversations"] == 60 + 3 * 30 + 4 * 30
    tasks = cli("eval", "--json", "--model", "tuned", *common).json["chat_tasks"]
    assert {label: task["accuracy"] for label, task in tasks.items()} == {
        "ARC-Easy": 0.5,
        "ARC-Challenge": 0.6,
        "MMLU": 0.2,
        "GSM8K": 0.8,
    }
    assert tracking.search_runs(["0"])[0].data.metrics["chat.GSM8K.accuracy"] == 0.8
    assert cli("eval", "--model", "tuned", "--chat-sets", "nowhere").refused("no parquet file")


@pytest.mark.slow
def test_the_tiny_speedrun_interrupted_in_each_training_stage(cli, home, tmp_path):
    cli.settings |= {
        "num_iterations": 300,
        "eval_every": 300,
        "max_seq_len": 128,
        "price_per_hour": 1,
        "run_name": None,
    }
    cli.settings |= {"chat_sets": write_sets(tmp_path / "sets"), "sft_iterations": 300, "max_per_task": 2}

    def speedrun(name):
        return cli.spawn(
            sys.executable, "-m", "nanochat", "speedrun", "--preset", "tiny", "--run-name", name, *flags(cli.settings)
        )

    for command, stage in (("train", "cut"), ("sft", "cut-sft")):
        process = speedrun("cut")
        process.wait_until(lambda p=process, c=command: "step 1/" in p.output.partition(f"Stage: {c}")[2])
        process.terminate()
        assert process.exits_with(75) and cli.show(stage)["status"] == "interrupted"
    assert speedrun("cut").exits_with(0) and speedrun("whole").exits_with(0)
    assert cli.show("cut-sft")["weights_sha256"] == cli.show("whole-sft")["weights_sha256"]
    report = (home / "runs/cut-sft/speedrun/report.md").read_text()
    assert all(part in report for part in ("| total |", "## cut\n", "## cut-sft\n", "GSM8K", "2-curves.png"))


def test_a_speedrun_finds_a_later_stages_mistake_first(cli, home):
    assert cli("speedrun", "--preset", "tiny", "--chat-sets", "nowhere").refused("no parquet file")
    assert cli("speedrun", "--preset", "tiny", "--sft-iterations", "0").refused("at least 1")
    assert cli("speedrun", "--preset", "tiny", "--sft-data", CASES / "notes.jsonl").refused("--columns", "'text'")
    mapped = ("--sft-data", CASES / "list.json", "--sft-columns", "input=extra")
    assert cli("speedrun", "--preset", "tiny", *mapped).refused("'extra', which no row has")
    assert not (home / "runs").exists()


@pytest.fixture
def stages(monkeypatch):
    """The commands that a speedrun starts. The first one ends it."""
    started = []
    monkeypatch.setattr("nanochat.study.speedrun.run_child", lambda words, *_: started.append(words) or 3)
    return started


@pytest.mark.parametrize("given", ["--depth=4", "--target-param-data-ratio=40", "--target-flops=1e13"])
def test_the_tiny_speedrun_pretrains_as_the_main_preset_does(cli, stages, tmp_path, given):
    assert cli("speedrun", "--preset", "tiny", "--chat-sets", write_sets(tmp_path / "sets"), given).code == 3
    assert parse_settings(stages[0][1:])[0] == parse_settings(["--preset=main", given])[0]


def test_a_speedruns_encoding_holds_for_its_conversations(cli, stages, tmp_path):
    Path("c.csv").write_text("prompt,completion\n" + "".join(f"café {n},oui\n" for n in range(40)), "cp1252")
    words = "speedrun", "--preset", "tiny", "--chat-sets", write_sets(tmp_path / "sets"), "--sft-data", "c.csv"
    assert cli(*words).refused("--encoding") and cli(*words, "--encoding", "cp1252").code == 3


def test_a_speedrun_whose_hub_stays_away_is_relaunched_only_so_often(cli, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", '{"cloud": "Nebius"}')
    monkeypatch.setenv("NANOCHAT_JOB", "job")
    assert [cli("speedrun", "--preset", "tiny", "--max-stalled-attempts", 2).code for _ in range(3)] == [75, 75, 1]


@pytest.mark.slow
def test_wandb_gets_the_journal_in_offline_mode(cli, home, monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    process = cli.spawn_train(wandb=1)
    assert process.exits_with(0) and "warning" not in process.output
    (log,) = home.glob("wandb/offline-run-*/*.wandb")
    assert cli.history().record["id"] in log.name
    for event in [*cli.history().events("step"), *cli.history().events("eval")]:
        assert repr(event.get("loss") or event["val_bpb"]).encode() in log.read_bytes()
