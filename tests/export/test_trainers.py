"""TRL and PEFT train an export, by their defaults and in examples/, and `import` takes what they save."""

from pathlib import Path

import pytest
import torch
from test_import import logits_of

from chats import exchange
from helpers import documents, flags
from tasks import jsonl

TRAINED = ["sft", "dpo", "grpo", "lora", "rewarded", "example-lora", "example-dpo", "example-grpo_gsm8k"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["reference", "fast"])
def test_each_trainer_trains_an_export_and_the_import_gives_its_logits(cli, trainers, recipe):
    texts = documents(400, 3)
    # Half of the replies give a number, so that the example's reward tells some samples from others.
    replies = [f"#### {n % 3}" if n % 2 else text[:12] for n, text in enumerate(texts)]
    chats = [exchange(text[:16], reply) for text, reply in zip(texts, replies, strict=True)]
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in chats))
    worse = [{"role": "assistant", "content": "no"}]
    Path("pairs.jsonl").write_bytes(jsonl({"prompt": [a], "chosen": [b], "rejected": worse} for a, b in chats[:32]))
    Path("gsm8k").mkdir()
    Path("gsm8k/README.md").write_text("---\nconfigs: [{config_name: main, data_files: train.jsonl}]\n---\n")
    Path("gsm8k/train.jsonl").write_bytes(jsonl({"question": text[:16], "answer": "#### 1"} for text in texts))

    cli.train(recipe=recipe, vocab_size=310, matrix_lr=0.5, unembedding_lr=0.5, embedding_lr=5)
    tune = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 60, "tracking": 0, "report": 0}
    assert cli("sft", "--run-name", "chat", *flags(tune)).code == 0
    assert cli("export", "out", "--model", "chat", "--format", "hf").code == 0
    trainers.run(Path(__file__).with_name("trainers.py"), *TRAINED)
    found, before = torch.load("found.pt"), logits_of("chat")

    for way in found["losses"].values():
        assert way == pytest.approx(found["losses"]["whole"], rel=1e-4)
    assert found["rewards"][-1] > found["rewards"][0] + 0.1
    assert found["graded"] == [[1, 0, 0], [0.1, 0.1, 0]]
    torch.testing.assert_close(found["merged"], found["unmerged"], atol=0.2, rtol=0)  # the trainer leaves bf16 on
    for name in TRAINED:
        assert cli("import", name, "--run-name", name, "--json").json["parent"]["name"] == "chat"
        torch.testing.assert_close(logits_of(name), found["logits"][name], atol=1e-4, rtol=0)
        assert not torch.equal(logits_of(name), before), name
