"""`--from`: what a new run takes over from another's checkpoint."""

import logging
import math
from dataclasses import replace

from costs.ledger import total
from nanochat.checkpoint import Checkpoint, list_checkpoints
from nanochat.config import AUTO, HOW_IT_COMPUTES, WHAT_IT_MEASURES, Branch, Execution, Experiment, flag, read_fields
from nanochat.data.sources import find_source
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError
from nanochat.plan import make_plan, model_config
from nanochat.results.compare import recipe_of
from nanochat.results.series import new_points
from nanochat.results.summary import summarize
from nanochat.store.history import History
from nanochat.store.records import Parent, Settings
from nanochat.store.redaction import redact_value
from nanochat.store.run import Run
from nanochat.store.storage import fingerprint
from nanochat.train import job
from nanochat.train.origin import Origin
from nanochat.workflows.models import checked_model, from_newest_whole
from nanochat.workflows.stores import bucket_opener, open_store

SHAPE = ("depth", "aspect_ratio", "head_dim", "vocab_size")
ABOUT_THE_TEXT = ("val_data", "text_column", "encoding", "packing", "num_data_shards")

log = logging.getLogger(__name__)


def inherit(given: Settings, execution: Execution) -> tuple[Branch, Execution]:
    """The flags given, over the parent's settings. A branch that has saved needs its parent no more."""
    seed, given = given.get("seed"), {name: value for name, value in given.items() if name != "seed"}
    if history := _saved_branch(execution):
        experiment = read_fields(Branch, history.record["experiment"] | given)
    else:
        source, history = _find(str(execution.from_), execution.store)
        experiment = _branch_of(source, history, given, execution)
    if seed not in (None, experiment.seed):
        log.warning(
            "--seed sets only the first weights, so a branch keeps its parent's. Branch other parents for seeds."
        )
    earlier = history.last_to_save().info["execution"] if history and history.record.get("source") != "imported" else {}
    inherited = {
        key: earlier[key] for key in HOW_IT_COMPUTES + WHAT_IT_MEASURES if key in earlier.keys() - given.keys()
    }
    return experiment, replace(execution, **inherited)


def _branch_of(source: Checkpoint, history: History | None, given: Settings, execution: Execution) -> Branch:
    meta = source.meta()
    name, before, plan = meta["run"], meta["experiment"], meta["plan"]
    has_text = "rows_sha256" in meta["data"] and not meta.get("chat")
    if changed := [key for key in SHAPE if given.get(key, before[key]) != before[key]]:
        raise UserError(f"{flag(changed[0])} is {before[changed[0]]} in {name}, and a branch has its parent's shape.")
    if not has_text and "data" not in given:
        raise UserError(f"{name} was imported or fine-tuned, so it has no text to go on with. Give --data.")
    base = {"base_run": name, "base_id": history.record["id"] if history else "", "base_step": meta["step"]}
    values = before | base | {"base_weights_sha256": source.weights_sha256(), "first_step": 0}
    branch: Branch = read_fields(Branch, values | given)
    if (same_text := has_text) and "data" in given:
        text = find_source(branch, make_plan(branch).tokens, bucket_opener(execution))
        same_text = text.data == before["data"] or text.identity == (history and history.record.get("source"))
    if not same_text:
        branch = replace(branch, **{key: getattr(Branch(), key) for key in ABOUT_THE_TEXT if key not in given})
    ours, theirs = model_config(branch), source.config()
    if (ours.ngram_rows, ours.key_offset) != (theirs.ngram_rows, theirs.key_offset):
        raise UserError(f"A branch has the n-gram tables and key offset of {name}. Leave out those flags and --recipe.")
    if any(ours.offsets_keys(layer) != theirs.offsets_keys(layer) for layer in range(theirs.depth)):
        raise UserError(
            f"{name} has the key offset in the layers that see the whole context, and these settings change which "
            "those are. Keep its --window-pattern and --max-seq-len."
        )
    if (ours.width, ours.kv_heads) != (theirs.width, theirs.kv_heads):
        raise UserError(f"{name} has a shape that the settings cannot express, so it cannot be trained on here.")
    batch = make_plan(branch).total_batch_size
    if "num_iterations" not in given and branch.num_iterations != AUTO:  # the same tokens, in other batches
        branch = replace(branch, num_iterations=math.ceil(branch.num_iterations * plan["total_batch_size"] / batch))
    if same_text:
        branch = replace(branch, first_step=math.ceil(meta["step"] * plan["total_batch_size"] / batch))
    if branch.first_step >= (steps := make_plan(branch).num_iterations):
        raise UserError(
            f"{name}@{meta['step']} is already at the end of {steps:,} steps. --num-iterations counts the parent's "
            f"too, so give more than {branch.first_step:,}; or give other --data, or an earlier {name}@STEP."
        )
    return branch


def make_job(experiment: Experiment, execution: Execution, ranks: Ranks) -> job.Job:
    made = job.make_job(experiment, execution, bucket_opener(execution), ranks)
    return replace(made, origin=find_origin(execution, ranks.leader)) if execution.from_ else made


def find_origin(execution: Execution, check: bool = True) -> Origin:
    if history := _saved_branch(execution):
        tokenizer = from_newest_whole(history.record["name"], execution.store, Checkpoint.tokenizer)[1]
        return Origin(history.record["parent"], None, tokenizer)
    return origin_at(str(execution.from_), execution.store, check, execution.mix_code)


def origin_at(name: str, store: str | None, check: bool, mix_code: bool = False) -> Origin:
    """Checking fetches all the weights, so one of a run's processes does it."""
    source, history = _find(name, store)
    matches = not check or checked_model(source, mix_code)[1]
    meta = source.meta()
    parent = Parent(
        name=meta["run"],
        id=history.record["id"] if history else "",
        step=meta["step"],
        checkpoint=redact_value(source.uri),
        recipe=source.weights_sha256()[:7],
        texts=[meta["record"].get("source", "")] if "record" in meta else [""],
        cost_usd=None,
        wall_s=None,
    )
    if not matches:
        parent["other_code"] = True
    if history:
        summary, older = summarize(history), history.record.get("parent")
        spent = {point.name: point.value for point in new_points(history, {}) if point.step <= meta["step"]}
        cost = None if summary["cost_usd"] is None else spent.get("cost_usd", summary["cost_usd"])
        parent |= {
            "recipe": fingerprint(recipe_of(summary), meta["step"])[:7],
            "texts": [summary["source"], *(older["texts"] if older else [])],
            "cost_usd": total([cost, older["cost_usd"] if older else 0.0]),
            "wall_s": total([spent.get("wall_s", summary["wall_s"]), older["wall_s"] if older else 0.0]),
        }
    return Origin(parent, source, source.tokenizer())


def _find(name: str, store: str | None) -> tuple[Checkpoint, History | None]:
    run, source = from_newest_whole(name, store, lambda source: (source.tokenizer(), source)[1])
    history = run.history() if run else None
    if history and not history.finished and not {"/", "@"} & set(name):  # its newest checkpoint will change
        raise UserError(f"{name} has not finished. Finish it, or name one checkpoint: {name}@{source.meta()['step']}")
    return source, history


def _saved_branch(execution: Execution) -> History | None:
    """The run itself, if it has a checkpoint and --from names its parent as before."""
    if not execution.run_name:
        return None
    run = Run(open_store(execution.store), execution.run_name)
    if not any(list_checkpoints(run.store, run.folder).values()) or "run.json" not in run.store.sizes(run.folder):
        return None
    history = run.history()
    parent = history.record.get("parent")
    names = (parent["name"], f"{parent['name']}@{parent['step']}", parent["checkpoint"]) if parent else ()
    return history if execution.from_ in names else None
