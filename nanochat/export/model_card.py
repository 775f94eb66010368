"""The page that goes with an exported model: what it is, how it scored, what it cost, and its data's licences."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import yaml

from nanochat.data.chat.sets import MIXTURE as MIXED_SETS
from nanochat.data.chat.sources import MIXTURE
from nanochat.data.shards import NAMED_SETS
from nanochat.data.sources import BUILTIN
from nanochat.results.core_results import chat_scores, core_headline, core_results
from nanochat.results.report import markdown_table, markdown_text
from nanochat.results.summary import summarize
from nanochat.results.tables import Table, chat_table, core_table, dollars, duration
from nanochat.store.history import History
from nanochat.store.records import CheckpointMeta

_USE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # or its name on the hub
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
inputs = {inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))
```

The Python files here are the model's own source. It was checked with the versions in `requirements.txt`."""
_BASE_INPUTS = 'tokenizer("The capital of France is", return_tensors="pt")'
_CHAT_INPUTS = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Why is the sky blue?"}], add_generation_prompt=True, return_tensors="pt"
)"""


def model_card(
    meta: CheckpointMeta, history: History | None, data: Sequence[str | None], parameters: int, weights_sha256: str
) -> str:
    """`data` has the --data of its run and of each ancestor, and None where that is not known."""
    sets = list(dict.fromkeys(each for name in reversed(data) for each in _data_sets(name)))
    header: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["nanochat"],
    }
    if repos := [repo for _, repo, _ in sets if repo]:
        header["datasets"] = repos
    shape, is_chat_model = meta["model"], meta.get("chat", False)
    kind = "fine-tuned on conversations" if is_chat_model else "a base model, which continues text"
    page = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {markdown_text(meta['run'])}",
        f"This nanochat model is {kind}. It has {parameters:,} parameters, {shape['depth']} layers and a context of "
        f"{shape['context']:,} tokens. These weights are from step {meta['step']:,}; their checkpoint's "
        f"SHA-256 is `{weights_sha256}`.",
        "## Use",
        _USE.format(inputs=_CHAT_INPUTS if is_chat_model else _BASE_INPUTS),
        "## Results and cost",
        *(_results(history, meta["step"], is_chat_model) if history else ["The record of its run was not at hand."]),
        "## Training data",
        markdown_table([["data", "licence"], *([name, licence] for name, _, licence in sets)]),
        "Check that these licences allow your use of the model.",
    ]
    return "\n\n".join(page) + "\n"


def _results(history: History, step: int, is_chat_model: bool) -> list[str]:
    """Only the scores of this step's weights."""
    summary, rows, tables = summarize(history), list[list[str]](), list[Table]()
    if scores := [each["val_bpb"] for each in history.events("eval") if each["step"] == step and each["val_bpb"]]:
        rows.append([f"val_bpb, on its held-out {'replies' if is_chat_model else 'text'}", f"{scores[-1]:.4f}"])
    if cores := [event for event, leads in core_results(history) if leads and event["step"] == step]:
        rows.append(["CORE", core_headline(cores[-1])])
        tables.append(core_table(cores[-1]["tasks"]))
    if chats := chat_scores(history, step):
        tables.append(chat_table(chats))
    if summary["source"] != "imported":
        rows.append([f"time of the run's {summary['step']:,} steps", duration(summary["wall_s"])])
    rows.append(["cost of the run", dollars(summary["cost_usd"])])
    if summary["parent"]:
        rows.append(["cost with the runs that it started from", dollars(summary["cost_with_ancestors_usd"])])
    return [markdown_table(each) for each in ([["measure", "value"], *rows], *tables)]


def _data_sets(data: str | None) -> list[tuple[str, str | None, str]]:
    """Each one's name, repository on the hub and licence. A card is public, so it shows no folder or bucket."""
    if data is None:
        return [("earlier training, of which there is no record", None, "unknown")]
    if named := NAMED_SETS.get(data):
        return [(named.name, named.repo, named.licence)]
    if data == BUILTIN:
        return [("Python's standard library", None, "PSF licence")]
    if data == MIXTURE or data.startswith("hf:"):
        repos = [repo for (repo, _), _, _ in MIXED_SETS] if data == MIXTURE else [data.split(":")[1]]
        return [(repo, repo, f"see https://huggingface.co/datasets/{repo}") for repo in repos]
    name = "" if data.rstrip("/").count("/") == 2 and "://" in data else f" ({PurePosixPath(data).name})"
    return [(f"the author's own files{name}", None, "not stated")]
