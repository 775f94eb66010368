"""Small made-up conversations, and copies of the public chat sets in their own columns."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from helpers import documents


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(count):
    rng = random.Random(0)
    return [exchange(text[: rng.randint(2, 14)], "the end.") for text in documents(count, 3)]


def write_sets(folder):
    texts = [text[:12] for text in documents(30, 4)]
    arc = [
        {"question": t, "choices": {"text": ["a", "e", "t"], "label": ["1", "2", "3"]}, "answerKey": "2"} for t in texts
    ]
    mmlu = [{"question": text, "choices": ["a", "e", "o", "t"], "answer": 1} for text in texts]
    gsm8k = [{"question": text, "answer": "<<6*7=42>>42\n#### 42"} for text in texts]
    talk = [{"messages": messages} for messages in conversations(60)]
    sets = {
        "allenai--ai2_arc/ARC-Easy": (arc, ["test"]),
        "allenai--ai2_arc/ARC-Challenge": (arc[:10], ["test"]),
        "cais--mmlu/all": (mmlu, ["auxiliary_train", "validation", "test"]),
        "openai--gsm8k/main": (gsm8k, ["train", "test"]),
        "HuggingFaceTB--smol-smoltalk/default": (talk, ["train", "test"]),
    }
    for name, (rows, splits) in sets.items():
        for split in splits:
            (folder / name / split).mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(rows), folder / name / split / "00000.parquet")
    return folder
