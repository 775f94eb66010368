"""`--from`: what a new run takes over from another's checkpoint."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from costs.ledger import total
from nanochat.checkpoint import OPTIMIZER, Checkpoint, list_checkpoints, model_seed
from nanochat.config import (
    AUTO,
    HOW_IT_COMPUTES,
    WHAT_IT_MEASURES,
    Branch,
    Execution,
    Experiment,
    flag,
    read_fields,
    user_path,
)
from nanochat.data.ancestors import ancestors_texts, hash_texts, lineage
from nanochat.data.cache import no_progress
from nanochat.data.holdout import BY_POSITION, PUBLISHED, Trained, split_rule
from nanochat.data.prepare import keep_trained, one_process_at_a_time
from nanochat.data.shards import Shards
from nanochat.data.sources import Source, find_source
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError
from nanochat.loading import checked_model, from_newest_whole
from nanochat.plan import Plan, make_plan, model_config
from nanochat.results.compare import recipe_of
from nanochat.results.series import new_points
from nanochat.results.summary import summarize
from nanochat.store.history import History
from nanochat.store.journal import redact_value
from nanochat.store.locations import bucket_opener, open_store, writable_store
from nanochat.store.records import CheckpointMeta, Parent, Settings
from nanochat.store.run import Run, run_names
from nanochat.store.storage import fingerprint
from nanochat.train import job
from nanochat.train.origin import Origin

SHAPE = ("depth", "aspect_ratio", "head_dim", "vocab_size")
HOW_IT_IS_READ, HOW_IT_IS_USED = ("text_column", "encoding"), ("packing", "num_data_shards")

log = logging.getLogger(__name__)


def inherit(given: Settings, execution: Execution) -> tuple[Branch, Execution]:
    """The flags given, over the parent's settings. A branch that has saved needs its parent no more."""
    seed, given = given.get("seed"), {name: value for name, value in given.items() if name != "seed"}
    if history := saved_descendant(execution, execution.from_):
        experiment = read_fields(Branch, history.record["experiment"] | given)
    else:
        try:
            source, history = _find(str(execution.from_), execution.store)
        except UserError as error:
            if begun := [each.record["name"] for each in descendants(execution, execution.from_) if not each.finished]:
                raise UserError(f"{error} To resume a branch of it, add --run-name {' or '.join(begun)}.") from error
            raise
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
    identity = _identity(meta, history)
    same_text = has_text and _parents_text(meta, identity, execution, branch) is not None
    if not same_text:  # --val-data stays, with the way to read it, since the parent is known not to have seen it
        in_place = has_text and (branch.data == before["data"] or str(user_path(branch.data)) == before["data"])
        keys = () if in_place else HOW_IT_IS_USED if before.get("val_data") else HOW_IT_IS_USED + HOW_IT_IS_READ
        branch = replace(branch, **{key: getattr(Branch(), key) for key in keys if key not in given})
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


def _identity(meta: CheckpointMeta, history: History | None) -> str:
    return history.record.get("source", "") if history else meta["record"].get("source", "") if "record" in meta else ""


def _parents_text(
    meta: CheckpointMeta, identity: str, execution: Execution, branch: Experiment | None = None
) -> Source | None:
    """The text that this checkpoint was trained on, if the branch's --data has it; without one, if it is in place."""
    before: Experiment = read_fields(Experiment, meta["experiment"])
    by_position = split_rule(meta["experiment"], meta["data"]) == BY_POSITION

    def candidates(experiment: Experiment) -> Iterator[Source]:
        with suppress(UserError):  # what is wrong with the branch's own text is said later
            yield (text := find_source(experiment, Plan(**meta["plan"]).tokens, bucket_opener(execution), by_position))
            if isinstance(shards := text.train, Shards) and type(shards) is Shards:  # more of them may have come
                for count in range(1, len(shards.files)):
                    yield replace(text, train=replace(shards, files=shards.files[:count]))

    now = branch or before
    reading = {key: getattr(now, key) for key in HOW_IT_IS_READ}
    for val_data in dict.fromkeys([before.val_data, now.val_data]):  # it may have moved too
        for text in candidates(replace(before, data=now.data, val_data=val_data, **reading)):
            if text.identity == identity or (not identity and text.data == before.data):
                return text
    return None


def make_branch_job(experiment: Experiment, execution: Execution, ranks: Ranks) -> job.Job:
    origin = find_origin(execution, ranks.leader)
    made = job.make_job(experiment, execution, ranks, origin)
    if not (origin.checkpoint and ranks.leader):
        return made
    meta, identity = origin.checkpoint.meta(), origin.parent["texts"][0]
    rule = split_rule(meta["experiment"], meta["data"])
    trained = take_over_keys(origin, execution)
    # The keys of shards, and of a run that kept none, are taken only now that they are needed.
    own = made.source
    assert isinstance(own, Source)
    may_overlap = rule != PUBLISHED or (own.rule != PUBLISHED and isinstance(own.validation, Shards))
    if may_overlap and identity and not meta.get("chat") and not trained.has(origin.trained[0]):
        text = _parents_text(meta, identity, execution, experiment) or _parents_text(meta, identity, execution)
        with one_process_at_a_time():
            if text and not (rule == PUBLISHED and text.train.missing_bytes()):
                keep_trained(text, trained, no_progress)
    if rule == BY_POSITION and made.first_step and (older := made.split_by_position()).source.identity == identity:
        return older  # it goes on with its parent's rows
    records = lineage(meta["record"], origin.checkpoint.store) if "record" in meta else iter(())
    if hash_texts(own.must_avoid(origin.trained), records, trained, bucket_opener(execution), no_progress):
        log.warning("An ancestor's training text is not in place, so any of it in the validation text stays there.")
    return made


def take_over_keys(origin: Origin, execution: Execution) -> Trained:
    """A parent in another store has the keys of what it and its ancestors trained on there."""
    assert origin.checkpoint
    ours, theirs = Trained(writable_store(execution)), Trained(origin.checkpoint.store)
    for name in origin.trained:
        if not ours.has(name) and theirs.has(name):
            ours.copy(name, theirs)
    return ours


def own_origin(history: History, execution: Execution) -> Origin:
    """Of a run that has saved, and so needs its parent no more."""
    tokenizer = from_newest_whole(history.record["name"], execution.store, Checkpoint.tokenizer)[1]
    return Origin(history.record["parent"], None, tokenizer)


def find_origin(execution: Execution, check: bool = True) -> Origin:
    if history := saved_descendant(execution, execution.from_):
        return own_origin(history, execution)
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
        trained=[f"{_identity(meta, history)}-{split_rule(meta['experiment'], meta['data'])}"],
        model_seed=model_seed(meta),
        fresh_moments=OPTIMIZER not in source.files(),
        cost_usd=None,
        wall_s=None,
    )
    if not matches:
        parent["other_code"] = True
    record = history.record if history else meta.get("record")
    if record:
        parent["trained"] += ancestors_texts(record, source.store)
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


def saved_descendant(execution: Execution, base: str | None) -> History | None:
    """The run itself, if it has a checkpoint and `base` names its parent as before.

    If that name has passed to another run, an unfinished descendant still resumes, but a finished one is no answer.
    """
    if not (execution.run_name and base):
        return None
    run = Run(open_store(execution.store), execution.run_name)
    if not any(list_checkpoints(run.store, run.folder).values()) or "run.json" not in run.store.sizes(run.folder):
        return None
    history = run.history()
    if not (parent := history.record.get("parent")):
        return None
    names = parent["name"], parent["checkpoint"], parent["checkpoint"].partition("/checkpoints/")[0]
    name = base.removesuffix(f"@{parent['step']}").rstrip("/")
    if name not in names and not ("/" in name and str(user_path(name).resolve()) in names):
        return None
    with suppress(UserError, OSError):
        source, now = _find(base, execution.store)
        has_other_weights = source.weights_sha256() != history.record["experiment"]["base_weights_sha256"]
        if has_other_weights and (history.finished or not now or now.record["id"] == parent["id"]):
            return None
    return history


def descendants(execution: Execution, base: str | None) -> Iterator[History]:
    """The runs that the command may mean: the one that it names, or else any."""
    for name in [execution.run_name] if execution.run_name else run_names(open_store(execution.store)):
        if history := saved_descendant(replace(execution, run_name=name), base):
            yield history
