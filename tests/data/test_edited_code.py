"""What is prepared belongs to the code that made it."""

from pathlib import Path

import pytest

from chats import conversations
from corpora import saved, write
from helpers import flags, sigterm_after
from nanochat.config import Experiment, Finetuning
from nanochat.data import cache, packing
from nanochat.data.cache import no_progress
from nanochat.data.chat import rows as chat_rows
from nanochat.data.chat.rows import prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.data.packing import Row
from nanochat.data.prepare import prepare
from nanochat.data.sources import find_source
from nanochat.plan import make_plan
from nanochat.store.source import own_source
from tasks import jsonl

CACHES = {"corpora", "tokenizers", "surveys", "rows", "chat-rows"}


@pytest.fixture
def edit(monkeypatch):
    """Adds a line to a file, as far as the cache can tell."""

    def add(name, line="EDIT = 1"):
        files = {**own_source(), f"nanochat/{name}": own_source()[f"nanochat/{name}"] + line.encode()}
        monkeypatch.setattr(cache, "own_source", files.copy)
        cache._code_of.cache_clear()

    yield add
    cache._code_of.cache_clear()


@pytest.mark.parametrize(
    ("name", "line", "made_again"),
    [
        ("text/conversation.py", "EDIT = 1", {"chat-rows"}),
        ("data/packing.py", "EDIT = 1", CACHES - {"corpora"}),
        ("text/tokenizer.py", "EDIT = 1", CACHES - {"corpora"}),
        ("data/documents.py", "EDIT = 1", CACHES),
        ("data/documents.py", "# a comment", set()),
        ("model/gpt.py", "EDIT = 1", set()),
    ],
)
def test_an_edit_makes_again_what_it_can_change(home, edit, name, line, made_again):
    shape = {"depth": 2, "vocab_size": 270, "max_seq_len": 64, "total_batch_size": 64, "num_iterations": 1}
    experiment = Experiment(data=str(write(Path("a.jsonl"), saved("jsonl"))), eval_tokens=64, **shape)
    chats = Finetuning("base", str(write(Path("chats.jsonl"), jsonl(conversations(40)))))

    def entries():
        data = prepare(find_source(experiment, 0), experiment, make_plan(experiment))
        prepare_chat(find_conversations(chats), data.tokenizer, 64, cache.Cache(), no_progress)
        return {entry for each in CACHES for entry in (home / each).iterdir()}

    before = entries()
    edit(name, line)
    assert {entry.parent.name for entry in entries() - before} == made_again


def test_after_an_edit_new_runs_get_new_rows_and_stored_ones_keep_theirs(cli, edit, monkeypatch):
    write(Path("chats.jsonl"), jsonl(conversations(40)))
    tune = {"model": "whole", "data": "chats.jsonl", "num_iterations": 4, "tracking": 0, "report": 0}

    def both(name):
        return cli.train(run_name=name), cli("sft", "--json", *flags(tune), "--run-name", f"{name}-sft")

    whole = [each.json["data"] for each in both("whole")]
    with sigterm_after(2):
        assert [each.code for each in both("cut")] == [75, 75]
    edit("data/packing.py")
    for module in (packing, chat_rows):
        monkeypatch.setattr(module, "Row", lambda tokens, documents: Row(tokens[::-1], documents))
    new, resumed = ([each.json["data"] for each in both(name)] for name in ("new", "cut"))
    assert all(ours["rows_sha256"] != theirs["rows_sha256"] for ours, theirs in zip(new, whole, strict=True))
    assert resumed == whole
    score = cli("eval", "--json", "--model", "whole", "--what", "bpb", "--tracking", 0).json
    assert score["val_rows_sha256"] == whole[0]["val_rows_sha256"]
