"""A file means what its author meant, as pretraining text and as conversations."""

import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import CASES, exchange, save
from corpora import write
from helpers import documents
from nanochat.config import Experiment, Finetuning
from nanochat.data.cache import Cache, no_progress
from nanochat.data.chat.rows import prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.data.documents import read_documents
from nanochat.data.readers import Reading, text_file
from nanochat.data.readers.text_file import Notes
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.text.conversation import checked, render
from nanochat.text.tokenizer import Tokenizer
from tasks import jsonl

BYTES = Tokenizer([bytes([byte]) for byte in range(256)])
TABLES = ["jsonl", "csv", "parquet"]
END = "<|assistant_end|>"


def texts(path, notes=None):
    return ["".join(each).strip() for _, each in read_documents(path, path.name, Reading(), notes or Notes())]


def chats(path, notes=None, **settings):
    source = find_conversations(Finetuning("base", str(path), **settings))
    return [messages for _, messages in source.conversations(notes or Notes())]


def trained(path, notes=None, **settings):
    """The text of the targets, in each conversation that has any."""
    rendered = (zip(*render(BYTES, each), strict=True) for each in chats(path, notes, **settings))
    return [text for pairs in rendered if (text := BYTES.decode([token for token, is_target in pairs if is_target]))]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("weight", 1, 0),
        ("Train", True, False),
        ("keep", "yes", "No"),
        ("rejected", False, True),
        ("exclude", 0, 1),
        ("skip", "", "x"),
        ("approved", "Y", "N"),
        ("include", "t", "f"),
    ],
)
def test_a_rejected_record_is_left_out_and_counted(name, good, bad, kind):
    rows = [
        {"text": reply, "prompt": "a", "completion": reply, name: mark}
        for reply, mark in zip("bcd", (bad, good, bad), strict=True)
    ]
    for read, expected in ((texts, "c"), (trained, f"c{END}")):
        notes = Notes()
        assert read(save(rows, kind, Path("a")), notes) == [expected]
        assert any(repr(name) in note and note.endswith("and 1 more.") for note in notes.messages())


@pytest.mark.parametrize("mark", [{"label": False}, {"label": 0}, {"rejected": True}])
def test_a_rejected_turn_is_not_trained_on_and_is_counted(mark):
    question, reply = exchange("a", "b")
    rows = [{"messages": [question, reply | mark, *exchange("c", "d")]}] * 2
    notes = Notes()
    assert trained(save(rows, "jsonl", Path("a")), notes) == [f"d{END}"] * 2
    (note,) = notes.messages()
    assert repr(*mark) in note and note.endswith("and 1 more.")
    assert trained(save(rows, "jsonl", Path("a")), columns=f"ignore={next(iter(mark))}") == [f"b{END}d{END}"] * 2


def test_a_replys_label_that_is_no_verdict_is_refused():
    question, reply = exchange("a", "b")
    assert trained(save([{"messages": [question | {"label": 3}, reply]}], "jsonl", Path("a"))) == [f"b{END}"]
    with pytest.raises(UserError, match="ignore=label"):
        trained(save([{"messages": [question, reply | {"label": -1}]}], "jsonl", Path("b")))


def test_a_class_is_no_verdict():
    assert texts(save([{"text": "bad film", "label": 0}], "csv", Path("a"))) == ["bad film"]
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in range(3)]
    assert trained(save(rows[:2], "csv", Path("a"))) == [f"b{END}"]
    with pytest.raises(UserError, match=r"line 4.*'label' is 2.*ignore=label"):
        trained(path := save(rows, "csv", Path("a")))
    assert len(trained(path, columns="ignore=label")) == 3
    answer = save([{"prompt": "a", "label": False}], "jsonl", Path("a"))
    assert trained(answer, columns="response=label") == [f"False{END}"]


@pytest.mark.parametrize("kind", TABLES)
def test_an_empty_reply_is_not_trained_on(kind):
    notes, rows = Notes(), [{"prompt": "a", "completion": reply} for reply in ("", " \n", None, "<|endoftext|>", "b")]
    assert trained(save(rows, kind, Path("a")), notes) == [f"b{END}"]
    assert [note.endswith("and 3 more.") for note in notes.messages()] == [True]
    assert trained(save([{"messages": exchange("a", "") + exchange("a", "b")}], kind, Path("b"))) == [f"b{END}"]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("beside", "as_context"),
    [
        ({"A": "3", "B": "4", "C": "5", "D": "6"}, "A: 3\nB: 4\nC: 5\nD: 6"),
        ({"Option 1": 3, "Option 2": 4}, "Option 1: 3\nOption 2: 4"),
        ({"left": "3", "right": "4"}, "left: 3\nright: 4"),
        ({"choices": ["3", "4"]}, "3\n4"),
        ({"passage": "It is on the right."}, "It is on the right."),
    ],
)
def test_columns_that_would_change_the_meaning_are_used_or_ignored_by_name(beside, as_context, kind):
    path = save([{"id": 7, "question": "Which?", **beside, "answer": "right"}] * 2, kind, Path("a"))
    with pytest.raises(UserError, match=r"line \d.*--columns.*context=.*ignore=") as refusal:
        chats(path, skip_bad_rows=True)
    assert repr([*beside][-1]) in str(refusal.value) and "'id'" not in str(refusal.value)
    as_context = '["3", "4"]' if kind == "csv" and "choices" in beside else as_context
    assert chats(path, columns=f"context={'+'.join(beside)}")[0] == exchange(f"Which?\n\n{as_context}", "right")
    assert chats(path, columns=f"ignore={'+'.join(beside)}")[0] == exchange("Which?", "right")


def test_the_refusal_names_a_way_that_works_for_a_list_of_turns():
    turns = exchange("a", "b")
    path = write(Path("a.jsonl"), jsonl([{"messages": turns, "context": "Paris"}]))
    with pytest.raises(UserError, match="--columns system=context"):
        chats(path)
    assert chats(path, columns="system=context") == [exchange("Paris\n\na", "b")]
    write(path, jsonl([[turns[0], turns[1] | {"tool_calls": [{"id": 1}]}]]))
    with pytest.raises(UserError, match=r"without that\. To train without it, give --columns ignore=tool_calls"):
        chats(path)
    assert chats(path, columns="ignore=tool_calls") == [turns]


@pytest.mark.parametrize("named", [None, "prompt=question"])
@pytest.mark.parametrize(
    "beside",
    [
        {"tone": "rude"},
        {"language": "French"},
        {"x": 3},
        {"correct": False},
        {"notes": "Answer in French"},
        {"reasoning": "let me think"},
        {"source": "Le chat noir dort sur le toit de la maison."},
        {"meta": {"passage": "The black cat sleeps on the roof of the house."}},
    ],
    ids=str,
)
def test_an_unused_field_is_refused_however_short_or_descriptive(beside, named):
    path = write(Path("a.jsonl"), jsonl([{"id": 1, "question": "Which?", "answer": "That.", **beside}]))
    with pytest.raises(UserError, match=f"ignore={next(iter(beside))}$"):
        chats(path, columns=named)


def test_a_field_around_the_records_or_within_a_part_is_one_of_the_conversation():
    turns = exchange("a", [{"type": "text", "text": "b", "reasoning": "let me think"}])
    path = write(Path("a.json"), json.dumps({"rules": "Be brief.", "version": 2, "data": [{"messages": turns}]}))
    with pytest.raises(UserError, match=r"ignore=rules\+reasoning$"):
        chats(path)
    assert chats(path, columns="system=rules,ignore=reasoning") == [exchange("Be brief.\n\na", "b")]


def test_metadata_and_repeats_of_the_conversation_are_no_obstacle():
    ask, reply = "What is the capital of France?", "It is Paris, on the Seine."
    about = {"topic": "world geography", "author": "Jane Doe", "source": "A book of all the capitals", "A": None}
    about |= {"Unnamed: 0": 0, "promptId": "a1", "created_at": "2024-03-01 10:00", "num_tokens": 9, "notes": "ok"}
    question, answer = exchange(ask, reply)
    rows = [
        {"instruction": ask, "output": reply, "text": f"### Instruction: {ask}\n### Response: {reply}", **about},
        {"prompt": ask, "messages": [question, answer | {"name": "bot"}], "rejected": "It is Lyon. " * 9},
    ]
    assert chats(write(Path("a.jsonl"), jsonl(rows)), notes := Notes()) == [exchange(ask, reply)] * 2
    assert not notes.messages()


def test_markers_end_documents_and_replies():
    stories = texts(CASES / "marked_stories.txt")
    assert len(stories) == 6 and all(each.startswith("One morning") and each.endswith("well.") for each in stories)
    assert trained(CASES / "marked_completions.jsonl") == [f"A {each}.{END}" for each in ("kite", "drum", "lantern")]


@pytest.mark.parametrize(
    "marked", ["b</s>", "<s>b </s>\n", "b<|im_end|>\n<|endoftext|>", "<|bos|>b<|eot_id|>", "b<eos>"]
)
def test_other_models_markers(marked):
    path = write(Path("a.jsonl"), jsonl([{"text": marked, "messages": exchange("a", marked)}]))
    assert texts(path) == ["b"] and trained(path) == [f"b{END}"]


@pytest.mark.parametrize("text", ["It was <s>$5</s>", "GPT-2 ends with `<|endoftext|>`", 'eos = "<|endoftext|>"'])
def test_text_about_markers_is_text(text):
    path = write(Path("a.jsonl"), jsonl([{"text": text, "messages": exchange("a", text)}]))
    assert texts(path) == texts(write(Path("a.txt"), text)) == [text] and trained(path) == [text + END]


@given(st.lists(st.sampled_from(["<|endoftext|>", "\n</s>\n", "<|end_of_text|>\n\n"]), max_size=9), st.integers(1, 99))
def test_markers_are_found_wherever_a_chunk_ends(markers, chunk):
    stories = documents(len(markers) + 1, chunk)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "CHUNK_CHARS", chunk)
        path = write(Path("a.txt"), "".join(map(str.__add__, stories, [*markers, ""])))
        assert texts(path) == stories


def test_stored_runs_keep_the_old_reading_and_its_cache_is_not_served_to_new_ones():
    source = find_source(Experiment(data=str(CASES / "marked_stories.txt")), 0)
    for split, count in ((source.by_position().train, 1), (source.train, 6)):
        split.fetch(no_progress)
        assert (split.corpus.summary["documents"], split.corpus.summary["empty_documents"]) == (count, 0)
    replies = {"a": "<|endoftext|>", "b": "", "c": "yes", "d": "no"}
    rows = [{"prompt": ask, "completion": reply, "label": ask != "d"} for ask, reply in replies.items()]
    source = find_conversations(Finetuning("base", str(write(Path("a.jsonl"), jsonl([*rows, exchange("e", "f")])))))
    old = prepare_chat(source.by_position(), BYTES, 96, Cache(), no_progress, by_position=True)
    new = prepare_chat(source, BYTES, 96, Cache(), no_progress)
    assert [each.train.documents + each.validation.documents for each in (old, new)] == [5, 2]


def test_joining_turns_copies_each_once():
    copied = []

    class Text(str):
        def __radd__(self, before):
            copied.append(len(before))
            return before + str(self)

    turns = [{"role": "user", "content": "a"}, *[{"role": "assistant", "content": Text("word")}] * 2000]
    assert checked(turns) == exchange("a", "\n\n".join(["word"] * 2000)) and sum(copied) < 20 * 2000


def test_no_more_of_a_long_reply_is_tokenized_than_a_row_can_hold():
    rows = [{"prompt": ask, "completion": "word " * count} for ask, count in zip("abc", (10**6, 30, 30), strict=True)]
    source = find_conversations(Finetuning("base", str(write(Path("a.jsonl"), jsonl(rows)))))
    chats("a.jsonl")  # so that no import is counted
    tracemalloc.start()
    try:
        data = prepare_chat(source, BYTES, 96, Cache(), no_progress)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.tally["cut"] == 3 and peak < 6 * 5 * 10**6
