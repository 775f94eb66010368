"""From the files that people have to conversations and their rows."""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import CASES, COLUMNS, FORMS, KINDS, exchange, records, save, write_sets
from corpora import write
from helpers import documents
from nanochat.config import Finetuning
from nanochat.data import packing
from nanochat.data.cache import Cache, no_progress
from nanochat.data.chat import sets
from nanochat.data.chat.rows import pack_whole, prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError
from nanochat.text.conversation import checked, render
from nanochat.text.tokenizer import Tokenizer
from tasks import jsonl

BYTES = Tokenizer([bytes([byte]) for byte in range(256)])
DOUBLING = [exchange(f"Double {number}.", str(2 * number)) for number in range(4)]


def read(data, notes=None, **settings):
    source = find_conversations(Finetuning("base", str(data), **settings))
    return [messages for _, messages in source.conversations(notes or Notes())]


def of_rows(*rows, **settings):
    return read(write(Path("a.jsonl"), jsonl(rows)), **settings)


def prepared(data, context=96, by_position=False, **settings):
    source = find_conversations(Finetuning("base", str(data), **settings))
    return prepare_chat(source, BYTES, context, Cache(), no_progress, by_position)


def trained_text(messages):
    return BYTES.decode([token for token, is_target in zip(*render(BYTES, messages), strict=True) if is_target])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format_gives_the_same_conversations(form):
    expected, notes = [row["messages"] for row in records("messages")], Notes()
    for kind in KINDS:
        assert read(save(records(form), kind, Path("chats")), notes, columns=COLUMNS.get(form)) == expected, kind
    assert read("chats.folder/**/[ac].*", notes, columns=COLUMNS.get(form)) == expected and not notes.messages()


@pytest.mark.parametrize("name", ["list.json", "prompt_completion.jsonl", "text_parts.jsonl"])
def test_a_list_a_completion_and_parts_are_read(name):
    assert read(CASES / name) == DOUBLING


def test_context_and_history_are_kept():
    assert read(CASES / "context.jsonl") == read(CASES / "context_as_input.jsonl")
    first = exchange("My kite is red.", "Noted.") + exchange("What colour is the kite?", "It is red.")
    assert read(CASES / "history.jsonl")[0] == first
    assert of_rows({"history": first[:2], "prompt": first[2]["content"], "response": "It is red."}) == [first]


def test_a_turn_of_weight_0_is_read_but_not_trained_on():
    zero, one = (read(CASES / f"weight{weight}.jsonl")[0] for weight in (0, 1))
    assert render(BYTES, zero)[0] == render(BYTES, one)[0]
    assert trained_text(zero) == "It is 0.<|assistant_end|>" != trained_text(one)
    (within_a_prompt,) = of_rows({"prompt": one[:3], "completion": one[3:]})
    assert render(BYTES, within_a_prompt) == render(BYTES, zero)


def test_neighbours_of_one_role_are_joined():
    assert read(CASES / "one_odd_row.jsonl") == [*DOUBLING, exchange("Hello.\n\nDouble 9.", "18")]
    roles = ["system", "system", "user", "assistant", "assistant", "system", "user"]
    turns = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert checked(turns) == [*exchange("0\n\n1\n\n2", "3\n\n4"), {"role": "user", "content": "5\n\n6"}]
    turns[3]["weight"] = 0
    assert trained_text(turns) == trained_text(checked(turns)) == "4<|assistant_end|>"
    assert turns[3]["content"] == "3"


PAIRS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": 4}]
TURNS = [exchange("a", "b"), exchange("c", "4")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", jsonl(TURNS)),
        ("a.json", json.dumps(TURNS)),
        ("a.json", json.dumps({"version": 1, "data": PAIRS})),
        ("a.json", json.dumps({"conversations": [{"messages": each} for each in TURNS]})),
        ("a.json", json.dumps({"x": PAIRS[0], "y": PAIRS[1]})),
        ("a.json", json.dumps({"prompt": ["a", "c"], "completion": ["b", "4"]})),
        ("a.json", json.dumps({"prompt": {"0": "a", "1": "c"}, "completion": {"0": "b", "1": "4"}})),
        ("a.txt", jsonl(PAIRS)),
        ("a", gzip.compress(jsonl(PAIRS), mtime=0)),
        ("a.jsonl", jsonl(PAIRS).decode().replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.jsonl", jsonl([{"input": "a", "output": "b"}, {"question": "c", "input": float("nan"), "answer": "4"}])),
        ("a.csv", "Our chats;March\n\nPrompt;Completion\na;b\nc;4\n"),
        ("a.tsv", "id\tmessages\n" + "".join(f"1\t{each!r}\n" for each in TURNS)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_layouts(name, data):
    assert read(write(Path(name), data)) == TURNS


TWO = TURNS[0] + TURNS[1]
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": TWO[:1], "completion": "b"}, TURNS[0]),
        ({"prompt": "a", "completion": TWO[1:2]}, TURNS[0]),
        ({"prompt": SHAREGPT[:1], "completion": SHAREGPT[1:]}, TURNS[0]),
        ({"prompt": "a", "completion": TURNS[0]}, TURNS[0]),
        ({"prompt": TWO[:1], "completion": TWO}, TWO),
        ({"system": "s", "messages": [SYSTEM, *TURNS[0]]}, exchange("s\n\na", "b")),
        ({"messages": TWO[:1], "response": "b"}, TURNS[0]),
        ({"messages": [], "prompt": "a", "completion": "b"}, TURNS[0]),
        ({"conversations": ["a", "b", "c", "4"]}, TWO),
        ({"conversation": [{"input": "a", "output": "b"}, {"input": "c", "output": "4"}]}, TWO),
        ({"history": [{"user": "a", "bot": "b"}], "prompt": "c", "response": 4}, TWO),
        ({"question": "a", "answer": 3.5}, exchange("a", "3.5")),
        ({"question": "a", "answer": True}, exchange("a", "True")),
        ({"instruction": "[{a}]", "output": '[{"role": "admin"}]'}, exchange("[{a}]", '[{"role": "admin"}]')),
        ({"instruction": "a", "output": json.dumps(TURNS[1])}, exchange("a", json.dumps(TURNS[1]))),
    ],
)
def test_shapes_of_public_sets(record, expected, kind):
    notes = Notes()
    assert read(save([record] * 2, kind, Path("a")), notes) == [expected] * 2 and not notes.messages()


@pytest.mark.parametrize(
    "beside",
    [
        {"conversation": TURNS[1]},
        {"conversation": "[10:01] Ann: hi"},
        {"history": "[2021] It was founded."},
        {"history": ["founded", "sold"]},
        {"options": {"A": 3, "B": 4}},
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_what_lies_beside_an_exchange_is_not_taken_for_a_part_of_it(beside, kind):
    path = save([{"instruction": "a", "output": "b", "id": 0} | beside], kind, Path("a"))
    with pytest.raises(UserError, match=f"ignore={next(iter(beside))}$"):
        read(path)
    assert read(path, columns=f"ignore={next(iter(beside))}") == TURNS[:1]


@pytest.mark.parametrize("name", ["loss", "train", "training"])
def test_other_trainers_marks_are_weights(name):
    (messages,) = of_rows({"messages": [TWO[0], TWO[1] | {name: False}, TWO[2], TWO[3] | {name: True}]})
    assert trained_text(messages) == "4<|assistant_end|>"


@pytest.mark.parametrize("turns", [TURNS[0], exchange("it's } {" * 9, 'a "b"\n'), ["a", "b c"]])
def test_a_csv_file_that_datasets_wrote(turns):
    import datasets

    datasets.Dataset.from_list(rows := [{"messages": turns}] * 2).to_csv("a.csv")
    assert read("a.csv") == of_rows(*rows)


def test_a_table_within_a_cell_is_no_header():
    table = "See:\n| Input | Output |\n|---|---|\n" + "| a long input | a long output |\n" * 9
    rows = [{"instruction": "a", "input": "", "output": table, "text": f"a {table}"}] * 2
    assert read(save(rows, "csv", Path("a"))) == [exchange("a", table)] * 2


def test_a_folder_of_single_conversations_and_a_table_of_bytes():
    write(Path("set/0.json"), json.dumps({"messages": TURNS[0]})), write(Path("set/1.json"), json.dumps(TURNS[1]))
    write(Path("set/notes.txt"), "Some notes. " * 99)
    assert read("set") == TURNS
    as_bytes = [[{key: value.encode() for key, value in turn.items()} for turn in each] for each in TURNS]
    pq.write_table(pa.table({"messages": as_bytes}), "table.bin")
    assert read("table.bin") == TURNS


def test_columns_name_the_parts_of_turns_too_and_mistakes_in_them_are_refused():
    row = {"dialog": [{"who": turn["role"], "text": turn["content"]} for turn in TURNS[0]]}
    assert of_rows(row, columns="messages=dialog,role=who,content=text") == TURNS[:1]
    for columns, message in [
        (None, "'dialog'.*--columns"),
        ("dialog", "PART=COLUMN"),
        ("colour=dialog", "PART=COLUMN"),
        ("messages=dialog,role=who,content=text,system=rules", "'rules', which no row has"),
    ]:
        with pytest.raises(UserError, match=message):
            of_rows(row, row, columns=columns)


def test_all_rows_that_cannot_be_used_are_listed_at_once_and_can_be_skipped():
    bad = {
        "this is not JSON": '{"prompt": "a", ',
        "the assistant speaks first": json.dumps(TURNS[0][::-1]),
        "is 'tool'": json.dumps([*TURNS[0], {"role": "tool", "content": "x"}]),
        "turn 1 is not text": json.dumps(exchange([{"type": "image_url", "image_url": {}}], "b")),
        "must be 0 or 1": json.dumps([TURNS[0][0], TURNS[0][1] | {"weight": 0.5}]),
        "nor a prompt with a response": '{"prompt": "a"}',
        "not a list of turns": '{"messages": "Hello there"}',
        "must be a turn": json.dumps(PAIRS),
        "among 'instruction'": '{"instruction": null, "input": "a", "output": "b"}',
        "white space": json.dumps(exchange("a", " " * 10**6 + "b")),
        "neither an object": '"some text"',
    }
    path = write(Path("a.jsonl"), "".join(f"{json.dumps(PAIRS[0])}\n{row}\n" for row in [*bad.values(), "7"]))
    with pytest.raises(UserError, match=r"^12 row\(s\)") as refusal:
        read(path)
    notes = Notes()
    assert read(path, notes, skip_bad_rows=True) == [TURNS[0], None] * 12
    for said in (str(refusal.value), *notes.messages()):
        for number, (cause, line) in enumerate(zip(bad, said.splitlines()[1:], strict=True), 1):
            assert f"a.jsonl, line {2 * number}" in line and cause in line
        assert "line 22; line 24" in said
    assert read(write(Path("a.csv"), "prompt,completion\na,b\nc,d,e\n"), skip_bad_rows=True) == [TURNS[0], None]


def test_a_file_of_something_else_is_refused_early_and_briefly():
    with pytest.raises(UserError, match="None of the first 500 rows") as refusal:
        read(write(Path("a.jsonl"), b'{"text": "a"}\n' * 10**5 + b"\0"))
    assert len(str(refusal.value)) < 600


keys = st.sampled_from(
    "messages conversations role content from value instruction output system type text history weight prompt".split()  # noqa: SIM905
)
values = st.recursive(
    st.sampled_from([None, 0, 1.5, "", "user", "gpt", "text", "[", "[{'role': 1}]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


@given(st.binary() | st.lists(values, max_size=4).map(jsonl), st.sampled_from(["jsonl", "csv", "arrow"]))
def test_any_bytes_give_conversations_or_a_clear_error(data, kind):
    try:
        assert all(render(BYTES, each)[0] for each in read(write(Path(f"any.{kind}"), data)))
    except UserError as error:
        assert "any." in str(error)


@given(st.lists(st.integers(1, 20), max_size=60))
def test_conversations_are_packed_whole_and_once(lengths):
    rows = list(pack_whole(range(len(lengths)), lengths, 20))
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[number] for number in row) <= 20 for row in rows)


def many_lengths():
    """More than the packer's buffer holds, and some are cut."""
    rng = random.Random(0)
    return [{"messages": exchange(text[: rng.randint(1, 99)], text)} for text in documents(1500, 7)]


@pytest.mark.parametrize("cores", [1, 3])
def test_the_rows_are_those_that_the_first_release_packed(cores, monkeypatch):
    monkeypatch.setattr(packing, "usable_cores", lambda: cores)
    own = prepared(write(Path("a.jsonl"), jsonl(many_lengths())), by_position=True, seed=3)
    assert (own.train.sha256[:16], own.validation.sha256[:16]) == ("05820643a6d6891a", "66546b945b7343e4")
    assert own.tally["cut"]
    mixture = prepared("mixture", 160, chat_sets=str(write_sets(Path("sets"))), seed=3)
    assert (mixture.train.sha256[:16], mixture.validation.sha256[:16]) == ("50a0c8f2ec34144b", "1f252a47662353c7")


def test_a_public_set_is_read_from_the_files_that_datasets_keeps():
    rows = [{"messages": TURNS[0]}, {"messages": TURNS[0][:1] + TURNS[0]}]
    save(rows, "parquet", Path("set/train")), save(rows[:1], "parquet", Path("set/test"))
    files = sets.set_files((str(Path("set").absolute()), "default"), "train", None)
    assert list(sets.set_conversations(sets.SMOLTALK, files)) == [TURNS[0], None]
