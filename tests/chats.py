"""Small made-up conversations, and copies of the public chat sets in their own columns."""

import csv
import json
import random
from itertools import cycle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from corpora import write
from helpers import documents, flags
from tasks import jsonl

CASES = Path(__file__).parent / "data/cases"


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(count):
    rng = random.Random(0)
    return [exchange(text[: rng.randint(2, 14)], "the end.") for text in documents(count, 3)]


def _of_parts(messages):
    return [turn | {"content": [{"type": "text", "text": turn["content"]}], "weight": 1} for turn in messages]


def _of_sharegpt(messages):
    return [{"from": {"user": "human"}.get(turn["role"], "gpt"), "value": turn["content"]} for turn in messages]


# Each makes a record of a question, its context and the answer. The last needs --columns.
FORMS = {
    "messages": lambda q, c, a: {"messages": exchange(f"{q}\n\n{c}", a)},
    "system": lambda q, c, a: {"messages": [{"role": "system", "content": q}, *exchange(c, a)]},
    "parts": lambda q, c, a: {"messages": _of_parts(exchange(f"{q}\n\n{c}", a))},
    "ShareGPT": lambda q, c, a: {"id": "x1", "conversations": _of_sharegpt(exchange(c, a)), "system": q},
    "Alpaca": lambda q, c, a: {"instruction": q, "input": c, "output": a, "history": []},
    "Dolly": lambda q, c, a: {"Instruction": q, "context": c, "response": a, "category": "closed_qa"},
    "completion": lambda q, c, a: {"prompt": f"{q}\n\n{c}", "completion": a},
    "turns and completion": lambda q, c, a: {
        "prompt": exchange(f"{q}\n\n{c}", a)[:1],
        "completion": exchange(q, a)[1:],
    },
    "own": lambda q, c, a: {"ask": q, "output": c, "My Reply": a},
}
COLUMNS = {"own": "prompt=ask, input=output, response=my_reply"}
KINDS = ["jsonl", "json", "csv", "parquet", "datasets", "folder"]


def records(form, count=24):
    return [FORMS[form](text[:9], f'"é, {number}"', text[-9:]) for number, text in enumerate(documents(count, 6))]


def save(rows, kind, stem):
    """Returns the path."""
    path = stem.with_suffix(f".{kind}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "datasets":
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=2)
    elif kind == "folder":
        save(rows[:5], "csv", path / "a"), save(rows[5:], "parquet", path / "b/c")
        (path / "README.md").write_text("About these conversations.")
    elif kind == "csv":
        cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text(json.dumps(rows, indent=1) if kind == "json" else "".join(f"{json.dumps(r)}\n" for r in rows))
    return path


def write_sets(folder):
    """The training splits teach "C" and 42, which are right for another share of each test split."""
    texts = [text[:12] for text in documents(30, 4)]
    golds = [(2, 2, 2, 0, 0, 1)[index % 6] for index in range(30)]
    choices = {"text": ["a", "e", "t"], "label": ["1", "2", "3"]}
    arc = [{"question": t, "choices": choices, "answerKey": "123"[gold]} for t, gold in zip(texts, golds, strict=True)]

    def mmlu(*golds):
        return [{"question": t, "choices": [*"aeot"], "answer": gold} for t, gold in zip(texts, cycle(golds))]

    def gsm8k(*factors):
        return [
            {"question": t, "answer": f"<<6*{n}={6 * n}>>{6 * n}\n#### {6 * n}"} for t, n in zip(texts, cycle(factors))
        ]

    talk = [{"messages": messages} for messages in conversations(60)]
    sets = {
        "allenai--ai2_arc/ARC-Easy": {"test": arc},
        "allenai--ai2_arc/ARC-Challenge": {"test": arc[:10]},
        "cais--mmlu/all": {"auxiliary_train": mmlu(2), "validation": mmlu(2), "test": mmlu(2, 3, 3, 1, 1)},
        "openai--gsm8k/main": {"train": gsm8k(7), "test": gsm8k(7, 7, 7, 7, 9)},
        "HuggingFaceTB--smol-smoltalk/default": {"train": talk, "test": talk},
    }
    for name, splits in sets.items():
        for split, rows in splits.items():
            (folder / name / split).mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(rows), folder / name / split / "00000.parquet")
    return folder


def tuning(**more):
    write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    settings = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 1, "tracking": 0, "report": 0}
    return "sft", "--json", *flags(settings | more)
