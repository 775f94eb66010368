"""The command that trains a run again."""

import shlex
from dataclasses import asdict

from nanochat.config import HOW_IT_COMPUTES, WHAT_IT_MEASURES, Execution, Experiment, as_flags
from nanochat.store.history import History
from nanochat.store.redaction import redact_value

LINE_CHARS = 76  # a longer line widens the page that shows it
_FINETUNING = ("data", "encoding", "columns", "skip_bad_rows", "num_iterations", "total_batch_size", "lr_frac", "seed")


def reproducing_command(history: History) -> str | None:
    """None for a model that was trained elsewhere."""
    record = history.record
    if not history.attempts or record.get("source") == "imported":
        return None
    experiment, execution, parent = record["experiment"], history.last_to_save().info["execution"], record.get("parent")
    base = (f"{parent['name']}@{parent['step']}" if parent["id"] else parent["checkpoint"]) if parent else None
    usual, how = asdict(Experiment()) | asdict(Execution()), [*HOW_IT_COMPUTES, "device", "eval_every"]
    if "lr_frac" in experiment:
        command, settings = "sft", {"model": base or experiment["base_run"]}
        settings |= {name: experiment.get(name) for name in _FINETUNING}
    else:
        command, settings = "train", {"from": base} | {name: experiment.get(name) for name in asdict(Experiment())}
        how += [*WHAT_IT_MEASURES, "dry_run", "project_steps"]
    settings |= {name: execution.get(name) for name in how}
    if "base_run" in experiment:  # what is left out would be the base's, which need not be the default
        settings |= {"store": execution.get("store"), "mix_code": parent and parent.get("other_code")}
    else:
        settings = {name: value for name, value in settings.items() if value != usual.get(name)}
    settings = {name: value for name, value in settings.items() if value is not None}
    flags = as_flags(settings | {"run_name": f"{record['name'][:122]}-again"})
    lines = [f"nanochat {command}"]
    for word in (shlex.quote(redact_value(flag)) for flag in flags):
        if len(lines[-1] + word) > LINE_CHARS:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)
