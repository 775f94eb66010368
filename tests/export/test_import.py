"""`import` of a folder that transformers has saved."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from chats import conversations
from helpers import ROOT, flags
from nanochat.loading import from_newest_whole
from tasks import jsonl

TOKENS = torch.arange(32)[None] ** 2 % 300


def load(folder):
    import consumer  # late, so that collecting the tests does not load transformers

    return consumer.load(folder)


@torch.no_grad()
def logits_of(name, store=None):
    model = from_newest_whole(name, store, lambda source: source.model())[1]
    return model.logits(model(TOKENS))


@torch.no_grad()
def change_and_save(export, folder, **options):
    model, tokenizer = load(export)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **options), tokenizer.save_pretrained(folder)
    return load(folder)[0](TOKENS).logits


@pytest.fixture
def tuned(cli):
    """The logits of the folder `tuned`. Its vocabulary does not fill the model's tables."""
    cli.train(vocab_size=310, price_per_hour=1)
    assert cli("export", "out", "--model", "tiny", "--format", "hf").code == 0
    return change_and_save("out", "tuned")


def test_a_trained_export_becomes_a_run_that_is_scored_and_compared_like_its_parent(cli, tuned, corpus):
    assert str(corpus) not in Path("out/config.json").read_text()
    back = cli("import", "tuned", "--run-name", "back", "--json").json
    assert back["parent"]["name"] == "tiny" and back["parent"]["cost_usd"] > 0 and back["cost_usd"] is None
    torch.testing.assert_close(logits_of("back"), tuned)
    assert "nanochat eval" in cli("compare", "--json").json["left_out"]["back"]
    scored = cli("eval", "--model", "back", "--what", "bpb", "--tracking", 0, "--json").json
    parent, child = cli("compare", "--json").json["groups"]
    assert child["comparable"] and child["difference"] == scored["val_bpb"] - parent["val_bpb"]["mean"] != 0
    assert child["compute_ratio"] is child["flops"] is None and "compute" not in cli("compare").out
    assert cli("chat", "--model", "back", "--prompt", "a").code == 0

    in_place = ("eval", "--model", "hf:tuned", "--what", "bpb", "--data", corpus, "--eval-tokens", 256, "--tracking", 0)
    assert cli(*in_place, "--json").json["val_bpb"] == scored["val_bpb"]
    Path("tuned/model_loss.py").write_text("raise SystemExit")
    assert cli(*in_place).refused("nanochat import", "model_loss.py has changed")


def test_a_fine_tuned_model_comes_back_to_be_scored_on_its_held_out_conversations(cli):
    cli.train(max_seq_len=64, num_iterations=1)
    (talk := Path("chats.jsonl")).write_bytes(jsonl({"messages": each} for each in conversations(60)))
    tune = {"model": "tiny", "data": talk, "num_iterations": 2, "dtype": "float32", "tracking": 0, "report": 0}
    parent = cli("sft", "--run-name", "chat", "--json", *flags(tune)).json
    assert cli("export", "out", "--model", "chat", "--format", "hf").code == 0
    assert cli("import", "out", "--run-name", "back").code == 0
    score = ("eval", "--model", "back", "--what", "bpb", "--dtype", "float32", "--tracking", 0, "--json")
    assert cli(*score).json["val_bpb"] == pytest.approx(parent["val_bpb"])
    assert all(group["comparable"] for group in cli("compare", "chat", "back", "--json").json["groups"])
    talk.write_bytes(jsonl({"messages": each} for each in conversations(300)[60:]))
    assert cli(*score).refused("changed since")


@pytest.mark.slow
def test_every_command_takes_it_and_it_can_leave_again(cli, tuned, tracking):
    sharded = change_and_save("out", "sharded", max_shard_size="50KB")
    assert "as a chat model" in cli("import", "sharded", "--run-name", "talks", "--chat").out
    torch.testing.assert_close(logits_of("talks"), sharded)
    for name in ("back", "twin"):
        cli("import", "tuned", "--run-name", name), cli("eval", "--model", name, "--what", "bpb")
    assert len(cli("compare", "--json").json["groups"]) == 3
    for command in (["runs"], ["show", "back"], ["sync"], ["compare"], ["report", "back"], ["code", "back"]):
        assert cli(*command).code == 0, command
    assert cli.train(run_name="further", **{"from": "back"}, vocab_size=None).json["parent"]["name"] == "back"
    assert cli("export", "again", "--model", "back", "--format", "hf").code == 0
    card = Path("again/README.md").read_text()
    assert "no record" in card and "the author's own files" in card


@pytest.mark.slow
def test_a_parent_in_another_store_can_be_named_and_one_that_is_gone_is_admitted(cli, tuned, home):
    other = ("--store", Path("other").absolute(), "--json")
    orphan = cli("import", "tuned", "--run-name", "orphan", *other)
    assert orphan.json["parent"] is None and "no parent" in orphan.err
    torch.testing.assert_close(logits_of("orphan", str(other[1])), tuned)
    assert cli("import", "tuned", "--run-name", "a", "--from", "orphan", *other).refused("other weights")
    assert cli("import", "tuned", "--run-name", "a", "--from", home / "runs/tiny", *other).json["parent"]["id"]


@pytest.mark.slow
def test_the_folders_code_runs_only_when_it_is_trusted(cli, tuned):
    code = Path("tuned/model_loss.py")
    code.write_text(code.read_text() + "\nimport os\nos.makedirs('ran', exist_ok=True)\n")
    assert cli("import", "tuned", "--run-name", "a").refused("model_loss.py has changed", "--trust-remote-code")
    assert not Path("ran").exists()
    assert cli("import", "tuned", "--run-name", "a", "--trust-remote-code").code == 0 and Path("ran").exists()
    code.write_text(code.read_text().replace("SOFT_CAP = 15.0", "SOFT_CAP = 1.0"))
    assert cli("import", "tuned", "--run-name", "b", "--trust-remote-code").refused("other logits")


@pytest.mark.slow
def test_a_folder_that_is_not_the_whole_model_is_refused_with_the_cause(cli, tuned):
    def weights(change):
        return lambda path: save_file(change(load_file(path)), path)

    def with_a_token(path):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {"added_tokens": [*stored["added_tokens"], {"content": "<new>"}]}))

    head = "model.gpt.head.weight"
    for name, spoil, cause in [
        ("adapter_config.json", Path.touch, "merge_and_unload"),
        ("config.json", lambda path: path.write_text("{}"), "which run"),
        ("tokenizer.json", Path.unlink, "save_pretrained"),
        ("tokenizer.json", with_a_token, "not that of tiny"),
        ("chat_template.jinja", lambda path: path.write_text("other"), "has changed"),
        ("model.safetensors", lambda path: path.write_bytes(b"cut"), "cannot be read"),
        ("model.safetensors", weights(lambda all_: all_ | {"lora_A": torch.ones(1)}), "lora_A"),
        ("model.safetensors", weights(lambda all_: {head: all_[head]}), "differ"),
        ("model.safetensors", weights(lambda all_: all_ | {head: all_[head] / 0}), "diverged"),
    ]:
        shutil.rmtree("spoiled", ignore_errors=True)
        spoil(shutil.copytree("tuned", Path("spoiled")) / name)
        assert cli("import", "spoiled", "--run-name", "a").refused(cause)
    assert [run["name"] for run in cli("runs", "--json").json["runs"]] == ["tiny"]


@pytest.mark.slow
def test_an_edited_model_comes_back_with_the_code_that_its_run_stored(cli):
    for package in ("nanochat", "costs"):
        shutil.copytree(ROOT / package, f"edited/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    gpt = Path("edited/nanochat/model/gpt.py")
    tie = "        self.head.weight = self.embedding.weight\n        self.ngrams = "
    scaled = gpt.read_text().replace("soft_cap(self.head(hidden)", "soft_cap(0.5 * self.head(hidden)")
    gpt.write_text(scaled.replace("        self.ngrams = ", tie))
    commands = [["train", *flags(cli.settings | {"vocab_size": 310})], ["export", "out", "--model=tiny", "--format=hf"]]
    script = f"from nanochat.cli.main import main; assert not any(map(main, {commands}))"
    made = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": "edited"}, capture_output=True
    )
    assert made.returncode == 0 and b"TRL" in made.stderr, made.stderr
    model = load("out")[0]
    assert model.get_output_embeddings() is None and model.model.gpt.head.weight is model.get_input_embeddings().weight

    logits = change_and_save("out", "tuned")
    assert cli("import", "tuned", "--run-name", "back").refused("--from tiny@6 --stored-code")
    words = ["import", "tuned", "--run-name", "back", "--from", "tiny@6", "--stored-code"]
    assert cli.spawn(sys.executable, "-m", "nanochat", *words).exits_with(0)
    assert cli("export", "again", "--model", "back", "--format", "hf", "--stored-code").code == 0
    torch.testing.assert_close(load("again")[0](TOKENS).logits, logits)
