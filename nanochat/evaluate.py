"""What `eval` does: load and check all that it needs, then measure into the run's journal."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nanochat.checkpoint import trained_template
from nanochat.config import Execution, Experiment, Finetuning, Scoring, comma_list, read_fields
from nanochat.data.ancestors import ancestors_texts, hash_texts, lineage
from nanochat.data.cache import Cache, Progress
from nanochat.data.chat.rows import prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.data.holdout import BY_POSITION, Trained, split_rule
from nanochat.data.prepare import prepare_validation
from nanochat.data.readers import Reading
from nanochat.data.readers.columns import TextColumn
from nanochat.data.rows import Rows
from nanochat.data.sources import find_source, find_validation
from nanochat.device.context import RankContext
from nanochat.device.runtime import Runtime, choose_runtime, configure_torch
from nanochat.errors import RunFailed, UserError, is_out_of_memory
from nanochat.evals.bpb import bits_per_byte, row_scores
from nanochat.evals.chat_tasks import CHAT_TASKS, evaluate_chat, load_questions
from nanochat.evals.core.bundle import load_tasks
from nanochat.evals.core.evaluate import evaluate_core
from nanochat.evals.hugging_face import weights_sha256
from nanochat.evals.samples import sample
from nanochat.loading import LoadedModel, load_model, stand_in_run
from nanochat.model.gpt import GPT
from nanochat.model.kernels.choice import place_for_inference
from nanochat.plan import Plan
from nanochat.results.report import refresh_report
from nanochat.store.attempt import Attempt, attempt_info
from nanochat.store.locations import bucket_opener
from nanochat.store.records import CheckpointMeta
from nanochat.store.run import EVALUATIONS, MODELS
from nanochat.text.template_probe import template_probe
from nanochat.text.tokenizer import Tokenizer
from nanochat.tracking.tracker import Tracker
from nanochat.train.command import Command

CPU_BATCH_TOKENS = 4096


def evaluate(request: Scoring, command: Command, allow_trained_text: bool = False) -> dict[str, Any]:
    execution, terminal, stop, progress = command.execution, command.terminal, command.stop, command.terminal.progress
    tracker, limit = Tracker(execution.tracking, terminal), request.max_per_task
    try:
        with stop.interruptible(), terminal.showing_progress():
            configure_torch(runtime := choose_runtime(execution, flops=0))
            name = str(request.model)
            loaded = (
                _load_export(name, execution, runtime) if _is_export(name) else load_model(name, execution, runtime)
            )
            measures, names, tasks, questions = _measures(request, loaded), comma_list(request.tasks), [], {}
            if "chat" in measures:
                labels = [each for each in names if each in CHAT_TASKS] or CHAT_TASKS
                questions = {label: load_questions(label, request.chat_sets, limit) for label in labels}
            if "core" in measures:
                others = [each for each in names if each not in CHAT_TASKS]
                tasks = load_tasks(execution.eval_bundle, others, limit, progress)
            if "bpb" in measures:
                rows, is_held_out = _validation_rows(request, loaded, execution, progress)
                if not (is_held_out or allow_trained_text):
                    raise UserError(
                        f"The training text of {name} or of an ancestor has changed or gone, so it cannot be left out "
                        "of val_bpb. Put it back, or add --allow-trained-text to print a figure that is not recorded."
                    )

        model, tokenizer, weights, meta = loaded.model, loaded.tokenizer, loaded.weights_sha256, loaded.meta
        step, run = meta.get("step", 0), loaded.run
        result: dict[str, Any] = {"model": name, "run": run.name, "step": step, "weights_sha256": weights}
        result["code_matches"] = loaded.code_matches
        at_step = f", step {step} of {meta['plan']['num_iterations']}" if "plan" in meta else ""
        terminal.say(f"model      {run.name}{at_step}", "bold")
        terminal.say("device     {hardware}, {dtype}".format(**runtime.describe()))
        attempt = Attempt(run, stop, attempt_info(command.started, execution, request=asdict(request)), EVALUATIONS)
        command.watchdog.watch(context := RankContext(stop, run.store, attempt))
        attempt.journal.listeners.append(terminal.on_event)
        tracker.follow(run.history, run, adopt_launcher_row=run.area == MODELS)

        def record(kind: str, **values: Any) -> None:
            attempt.journal.append(kind, step=step, **values)
            result.update({key: value for key, value in values.items() if key != "key"})

        with attempt.running(), terminal.showing_progress(), stop.interruptible():
            if "bpb" in measures:
                bpb = bits_per_byte(
                    row_scores(model, tokenizer, rows.tokens, _batch(rows, execution, runtime), progress)
                )
                if is_held_out:
                    split = split_rule(meta.get("experiment", {}), meta.get("data", {}))
                    record(
                        "eval", val_bpb=bpb, tokens=rows.tokens[:, 1:].size, val_rows_sha256=rows.sha256, split=split
                    )
                else:
                    result["unchecked_bpb"] = bpb
                    terminal.say(f"{bpb:.4f} bits per byte, on text that the model may have trained on", "yellow")
            if "sample" in measures:
                record("samples", samples=sample(model, tokenizer))
            if "core" in measures:
                record("core", **evaluate_core(model, tokenizer, weights, tasks, limit, context, progress))
            if "chat" in measures:
                assert isinstance(model, GPT) and isinstance(tokenizer, Tokenizer)
                record("chat", **evaluate_chat(model, tokenizer, weights, questions, attempt, progress))
        refresh_report(run, attempt.history())
        return result
    except Exception as error:
        if is_out_of_memory(error):
            raise RunFailed("The device ran out of memory. Lower --device-batch-size, or use --device cpu.") from error
        raise
    finally:
        tracker.close()


def _is_export(name: str) -> bool:
    with suppress(OSError, ValueError):
        return name.startswith("hf:") and "exported_from" in json.loads(Path(name[3:], "config.json").read_bytes())
    return False


def _load_export(name: str, execution: Execution, runtime: Runtime) -> LoadedModel:
    """Its weights go into our own code, as in `import`. They may have been trained since, so they belong to no run."""
    from nanochat.export.from_hugging_face import read_export

    try:
        export = read_export(Path(name[3:]), trust_code=False)
        if trained_template(export.meta) not in (None, template_probe(export.tokenizer)):
            raise UserError("Its chat template is not yours.")
    except UserError as error:
        raise UserError(f"Make a run of {name} with `nanochat import FOLDER --run-name NAME`. {error}") from error
    weights, meta = weights_sha256(export.model), CheckpointMeta(chat=export.meta.get("chat", False))
    run = stand_in_run(name, name, weights, meta, execution.store)
    return LoadedModel(place_for_inference(export.model, runtime), export.tokenizer, weights, meta, run)


def _measures(request: Scoring, loaded: LoadedModel) -> list[str]:
    asked, names = comma_list(request.what), comma_list(request.tasks)
    needed = sorted({"chat" if name in CHAT_TASKS else "core" for name in names})
    usual = ["chat"] if loaded.meta.get("chat") else ["bpb", "core", "sample"] if "plan" in loaded.meta else ["core"]
    measures = asked or needed or usual
    if set(needed) - set(measures):
        raise UserError(f"--tasks needs --what {','.join(needed)}. The chat tasks are {', '.join(CHAT_TASKS)}.")
    if "chat" in measures and not isinstance(loaded.model, GPT):
        raise UserError("The chat tasks need nanochat's own chat format. Leave chat out of --what for this model.")
    return measures


def _batch(rows: Rows, execution: Execution, runtime: Runtime) -> int:
    count, context = rows.tokens[:, 1:].shape
    batch = min(execution.device_batch_size if execution.device_batch_size > 0 else 8, count)
    return int(min(batch, max(CPU_BATCH_TOKENS // context, 1)) if runtime.device.type == "cpu" else batch)


def _held_out_conversations(
    request: Scoring, loaded: LoadedModel, execution: Execution, count: int, progress: Progress
) -> Rows:
    """Those that the fine-tuning was scored on. An import has its parent's."""
    meta, store = loaded.meta, loaded.run.store
    given = {name: meta["experiment"].get(name) for name in ("data", "columns", "encoding", "seed", "skip_bad_rows")}
    settings = {name: value for name, value in given.items() if value is not None}
    by_position = split_rule(meta["experiment"], meta["data"]) == BY_POSITION
    chats = find_conversations(
        Finetuning(meta["run"], chat_sets=request.chat_sets, **settings), bucket_opener(execution), by_position
    )
    records = lineage(meta["record"], store) if "record" in meta else ()
    tuned = next((each for each in records if each.get("source") != "imported"), None)
    seen = tuned["parent"].get("trained", []) if tuned and "parent" in tuned else []
    assert isinstance(loaded.tokenizer, Tokenizer)
    context, cache = meta["experiment"]["max_seq_len"], Cache(store, recorded=meta["data"])
    rows = prepare_chat(chats, loaded.tokenizer, context, cache, progress, by_position, seen).validation
    if rows.sha256 != meta["data"].get("val_rows_sha256"):
        raise UserError(
            f"The conversations in {chats.location} have changed since training, so val_bpb would not compare. "
            "Restore them, or name other text with --val-data."
        )
    return replace(rows, tokens=rows.tokens[:count])


def _validation_rows(
    request: Scoring, loaded: LoadedModel, execution: Execution, progress: Progress
) -> tuple[Rows, bool]:
    """Less what the model and its ancestors have trained on, and with whether all of that could be left out."""
    model, meta, named = loaded.model, loaded.meta, request.data or request.val_data
    text: Experiment = read_fields(Experiment, meta.get("experiment", {}))
    data, rule = meta.get("data", {}), split_rule(meta.get("experiment", {}), meta.get("data", {}))
    context = model.config.context if isinstance(model, GPT) else min(model.max_positions, text.max_seq_len)
    if not (count := (request.eval_tokens or text.eval_tokens) // context):
        raise UserError(f"--eval-tokens is less than one row; use at least {context}.")
    loaded.tokenizer.token_bytes()  # refuses a tokenizer that cannot count bytes, before any download

    if not named and "lr_frac" in meta.get("experiment", {}):
        return _held_out_conversations(request, loaded, execution, count, progress), True
    if not named and "plan" not in meta and meta.get("chat"):
        raise UserError("This model has no validation text of its own. Name some with --val-data.")
    if named:
        text = replace(text, data=request.data or text.data, val_data=request.val_data)
    if request.val_data:
        text = replace(text, text_column=None, encoding=None)
    text = replace(
        text, text_column=request.text_column or text.text_column, encoding=request.encoding or text.encoding
    )
    store, open_bucket = loaded.run.store, bucket_opener(execution)
    parent = meta["record"].get("parent") if "record" in meta else None
    seen = [] if not parent else ancestors_texts(meta["record"], store) if named else parent.get("trained", [])
    if named and "record" in meta and "rows_sha256" in data:
        own = f"{meta['record'].get('source', '')}-{rule}"
        if not meta.get("chat") or Trained(store).has(own):  # conversations cannot be hashed afterwards
            seen = [*seen, own]
    by_position = rule == BY_POSITION and not request.val_data
    if text.val_data:
        reading = Reading(TextColumn(text.text_column), text.encoding, by_position)
        split = find_validation(text.val_data, reading, open_bucket)[1]
        split = split.by_position() if by_position else split
    else:
        source = find_source(text, Plan(**meta["plan"]).tokens if "plan" in meta else 0, open_bucket, by_position)
        split, seen = source.validation, source.must_avoid(seen)
    records = lineage(meta["record"], store) if "record" in meta else iter(())
    unknown = hash_texts(seen, records, Trained(store), open_bucket, progress) if named else set()

    as_in_training = not (named or request.eval_tokens)
    cache = Cache(store, recorded=data if as_in_training else {})
    rows = prepare_validation(split, loaded.tokenizer, context, count, progress, cache, seen)
    if as_in_training and data.get("val_rows_sha256") not in (None, rows.sha256):
        raise UserError(
            f"The validation text in {text.val_data or text.data} has changed since training, so val_bpb would not "
            f"compare. Restore it, or name it with {'--val-data' if text.val_data else '--data'} to score it anyway."
        )
    return rows, not unknown or rows.sha256 == data.get("val_rows_sha256")
