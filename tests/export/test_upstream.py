"""In and out of upstream nanochat's layout."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch

from helpers import flags, reference, shared
from nanochat.checkpoint import Checkpoint
from nanochat.model.generate import greedy
from nanochat.store.storage import LocalStore
from nanochat.text.conversation import render


def test_upstreams_checkpoint_gives_its_figures_and_exports_unchanged(cli, home):
    expected, folder = reference("training")["upstream_checkpoint"], shared("upstream_checkpoint")
    imported = Checkpoint(LocalStore(home), cli("import", folder, "--run-name", "theirs", "--json").json["checkpoint"])
    options = {"data": shared("wikipedia"), "eval_tokens": expected["eval_tokens"], "dtype": "float32", "tracking": 0}
    scored = cli("eval", "--json", "--model", "theirs", "--what", "bpb", *flags(options)).json
    assert scored["val_bpb"] == pytest.approx(expected["val_bpb"], abs=1e-4)
    tokenizer, conversation = imported.tokenizer(), expected["conversation"]
    assert greedy(imported.model(), [[tokenizer.bos, *tokenizer.encode(expected["prompt"])]], 16) == [
        expected["greedy_16_ids"]
    ]
    assert render(tokenizer, conversation["messages"]) == (conversation["ids"], conversation["trained"])

    written = cli("export", "out", "--model", "theirs", "--json").json["model"]
    torch.testing.assert_close(torch.load(written), dict(torch.load(next(folder.rglob("model_*.pt")))), atol=0, rtol=0)
    torch.testing.assert_close(*(torch.load(base / "tokenizer/token_bytes.pt") for base in (Path("out"), folder)))
    ours, theirs = (json.loads(next(base.rglob("meta_*.json")).read_text()) for base in (Path("out"), folder))
    assert ours["model_config"] == theirs["model_config"]


@pytest.fixture
def exported(cli):
    cli.train(dtype="bfloat16", num_iterations=1, eval_tokens=32)
    return Path(cli("export", "out", "--model", "tiny", "--json").json["model"])


def test_a_run_comes_back_as_it_left_and_every_view_takes_it(cli, exported, tracking):
    back = cli("import", "out", "--run-name", "back", "--json").json
    assert (back["status"], back["step"], back["cost_usd"]) == ("finished", 1, None)
    assert back["weights_sha256"] == cli.show()["weights_sha256"]
    for command in ("runs", "show back", "sync", "compare", "report back", "chat --model back --prompt a"):
        assert cli(*command.split()).code == 0, command
    assert cli("import", "out", "--run-name", "back").refused("exists")
    assert cli("export", "out", "--model", "tiny").refused("already")
    stored = cli("export", "stored", "--model", "tiny", "--stored-code", "--json").json["model"]
    assert Path(stored).read_bytes() == exported.read_bytes()
    assert cli("import", "out", "--run-name", "x", "--checkpoint", "sft/tiny").refused("--checkpoint: base/tiny")


def test_another_architecture_is_named(cli, exported):
    tensors = torch.load(exported)
    tensors["transformer.h.0.attn.bias"] = tensors.pop("smear_lambda")
    tensors["lm_head.weight"] = tensors["lm_head.weight"][:7]
    torch.save(tensors, exported)
    assert cli("import", "out", "--run-name", "x").refused(
        "lacks smear_lambda", "also has transformer.h.0.attn.bias", "[7, 32], not [320, 32]"
    )


@pytest.mark.parametrize("target", ["model", "tokenizer"])
def test_nothing_in_a_pickle_is_executed(cli, exported, target):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    if target == "model":
        torch.save({"a": MakesAFolder()}, exported)
    else:
        Path("out/tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    assert cli("import", "out", "--run-name", "x").refused("more than tensors") and not Path("executed").exists()


def test_a_model_whose_horizon_was_not_a_ratio_imports(cli, exported):
    path = next(Path("out").rglob("meta_*.json"))
    meta = json.loads(path.read_text())
    meta["user_config"]["target_param_data_ratio"] = -1
    path.write_text(json.dumps(meta))
    assert cli("import", "out", "--run-name", "back").code == 0
