"""Small made-up tasks in CORE's formats."""

import json

import yaml

from helpers import documents
from nanochat.evals.core.tasks import FIELDS


def rows_of(kind, count):
    texts = iter(documents(5 * count, 7))

    def row(index):
        options = [next(texts) for _ in range(3)]
        if kind == "multiple_choice":
            return {"query": next(texts), "choices": options if index % 2 else list("ABC"), "gold": index % 3}
        if kind == "schema":
            return {"context_options": options[:2], "continuation": next(texts), "gold": index % 2}
        return {"context": f" {next(texts)}\n", "continuation": next(texts)[:5]}

    return [row(index) for index in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_bundle(folder):
    (folder / "eval_data").mkdir(parents=True)
    entries = [
        {"label": kind, "dataset_uri": f"{kind}.jsonl", "icl_task_type": kind, "num_fewshot": [2]} for kind in FIELDS
    ]
    for kind in FIELDS:
        (folder / f"eval_data/{kind}.jsonl").write_bytes(jsonl(rows_of(kind, 12)))
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": entries}))
    (folder / "eval_meta_data.csv").write_text("Eval Task,Random baseline\nmultiple_choice,25\nschema,50\n")
    return folder
