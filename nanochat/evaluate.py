"""What `eval` does: load and check all that it needs, then measure into the run's journal."""

import logging
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from nanochat.config import Execution, Experiment, Scoring, comma_list, read_fields
from nanochat.data.cache import Cache
from nanochat.data.holdout import BY_POSITION, PUBLISHED, Trained, split_rule
from nanochat.data.prepare import keep_trained, one_process_at_a_time, prepare_validation
from nanochat.data.readers import Reading
from nanochat.data.readers.columns import TextColumn
from nanochat.data.rows import Rows
from nanochat.data.sources import find_source, find_validation
from nanochat.device.context import RankContext
from nanochat.device.runtime import choose_runtime, configure_torch
from nanochat.errors import RunFailed, UserError, is_out_of_memory
from nanochat.evals.bpb import bits_per_byte, row_scores
from nanochat.evals.chat_tasks import CHAT_TASKS, evaluate_chat, load_questions
from nanochat.evals.core.bundle import load_tasks
from nanochat.evals.core.evaluate import evaluate_core
from nanochat.evals.samples import sample
from nanochat.loading import LoadedModel, load_model
from nanochat.model.gpt import GPT
from nanochat.plan import Plan
from nanochat.results.report import refresh_report
from nanochat.store.attempt import Attempt, attempt_info
from nanochat.store.locations import bucket_opener
from nanochat.store.run import EVALUATIONS, MODELS
from nanochat.text.tokenizer import Tokenizer
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker
from nanochat.train.command import Command

CPU_BATCH_TOKENS = 4096

log = logging.getLogger(__name__)


def evaluate(request: Scoring, command: Command) -> dict[str, Any]:
    execution, terminal, stop = command.execution, command.terminal, command.stop
    tracker = Tracker(execution.tracking, terminal)
    try:
        with stop.interruptible(), terminal.showing_progress():
            runtime = choose_runtime(execution, flops=0)
            configure_torch(runtime)
            loaded = load_model(str(request.model), execution, runtime)
            measures, names, tasks, questions = _measures(request, loaded), comma_list(request.tasks), [], {}
            if "chat" in measures:
                labels = [name for name in names if name in CHAT_TASKS] or CHAT_TASKS
                questions = {label: load_questions(label, request.chat_sets, request.max_per_task) for label in labels}
            if "core" in measures:
                tasks = load_tasks(
                    execution.eval_bundle,
                    [name for name in names if name not in CHAT_TASKS],
                    request.max_per_task,
                    terminal.progress,
                )
            rows = _validation_rows(request, loaded, execution, terminal) if "bpb" in measures else None

        model, tokenizer, step = loaded.model, loaded.tokenizer, loaded.meta.get("step", 0)
        result = {
            "model": request.model,
            "run": loaded.run.name,
            "step": step,
            "weights_sha256": loaded.weights_sha256,
            "code_matches": loaded.code_matches,
        }
        terminal.say(
            f"model      {loaded.run.name}"
            + (f", step {step} of {loaded.meta['plan']['num_iterations']}" if loaded.meta else ""),
            "bold",
        )
        terminal.say("device     {hardware}, {dtype}".format(**runtime.describe()))
        attempt = Attempt(
            loaded.run, stop, attempt_info(command.started, execution, request=asdict(request)), EVALUATIONS
        )
        command.watchdog.watch(context := RankContext(stop, loaded.run.store, attempt))
        attempt.journal.listeners.append(terminal.on_event)
        tracker.follow(loaded.run.history, loaded.run, adopt_launcher_row=loaded.run.area == MODELS)

        def record(kind: str, **values: Any) -> None:
            attempt.journal.append(kind, step=step, **values)
            result.update({key: value for key, value in values.items() if key != "key"})

        with attempt.running(), terminal.showing_progress(), stop.interruptible():
            if rows:
                batch = min(execution.device_batch_size if execution.device_batch_size > 0 else 8, len(rows.tokens))
                if runtime.device.type == "cpu":
                    batch = min(batch, max(CPU_BATCH_TOKENS // rows.tokens[:, 1:].shape[1], 1))
                val_bpb = bits_per_byte(row_scores(model, tokenizer, rows.tokens, batch, terminal.progress))
                split = split_rule(loaded.meta.get("experiment", {}), loaded.meta.get("data", {}))
                record(
                    "eval", val_bpb=val_bpb, tokens=rows.tokens[:, 1:].size, val_rows_sha256=rows.sha256, split=split
                )
            if "sample" in measures:
                record("samples", samples=sample(model, tokenizer))
            if tasks:
                weights, limit = loaded.weights_sha256, request.max_per_task
                record("core", **evaluate_core(model, tokenizer, weights, tasks, limit, context, terminal.progress))
            if questions:
                assert isinstance(model, GPT) and isinstance(tokenizer, Tokenizer)
                record(
                    "chat",
                    **evaluate_chat(model, tokenizer, loaded.weights_sha256, questions, attempt, terminal.progress),
                )
        refresh_report(loaded.run, attempt.history())
        return result
    except Exception as error:
        if is_out_of_memory(error):
            raise RunFailed("The device ran out of memory. Lower --device-batch-size, or use --device cpu.") from error
        raise
    finally:
        tracker.close()


def _measures(request: Scoring, loaded: LoadedModel) -> list[str]:
    asked, names = comma_list(request.what), comma_list(request.tasks)
    needed = sorted({"chat" if name in CHAT_TASKS else "core" for name in names})
    usual = ["chat"] if loaded.meta.get("chat") else ["bpb", "core", "sample"] if loaded.meta else ["core"]
    measures = asked or needed or usual
    if set(needed) - set(measures):
        raise UserError(f"--tasks needs --what {','.join(needed)}. The chat tasks are {', '.join(CHAT_TASKS)}.")
    if "chat" in measures and not loaded.meta:
        raise UserError("The chat tasks need nanochat's own chat format. Leave chat out of --what for this model.")
    if "bpb" in measures and not (request.data or request.val_data) and loaded.meta.get("chat"):
        raise UserError("A fine-tuned model has no validation text of its own. Name some with --val-data.")
    return measures


def _validation_rows(request: Scoring, loaded: LoadedModel, execution: Execution, terminal: Terminal) -> Rows:
    trained: Experiment = read_fields(Experiment, loaded.meta.get("experiment", {}))
    model, store = loaded.model, loaded.run.store
    context = model.config.context if isinstance(model, GPT) else min(model.max_positions, trained.max_seq_len)
    if not (count := (request.eval_tokens or trained.eval_tokens) // context):
        raise UserError(f"--eval-tokens is less than one row; use at least {context}.")
    loaded.tokenizer.token_bytes()  # refuses a tokenizer that cannot count bytes, before any download

    named = request.data or request.val_data
    text = replace(trained, text_column=request.text_column or (None if request.val_data else trained.text_column))
    text = replace(text, encoding=request.encoding or (None if request.val_data else trained.encoding))
    if named:
        text = replace(text, data=request.data or trained.data, val_data=request.val_data)
    parent = loaded.meta["record"].get("parent") if "record" in loaded.meta else None
    seen = parent.get("trained", []) if parent else []
    rule = split_rule(loaded.meta.get("experiment", {}), loaded.meta.get("data", {}))
    if named and "record" in loaded.meta and "rows_sha256" in loaded.meta["data"] and not loaded.meta.get("chat"):
        seen = [*seen, _own_text(loaded, trained, rule, execution, terminal)]
    if text.val_data:
        split = find_validation(
            text.val_data, Reading(TextColumn(text.text_column), text.encoding), bucket_opener(execution)
        )[1]
    else:
        tokens = Plan(**loaded.meta["plan"]).tokens if loaded.meta else 0
        source = find_source(text, tokens, bucket_opener(execution))
        source = source.by_position() if rule == BY_POSITION else source
        split, seen = source.validation, source.must_avoid(seen)
    cache = Cache(store, recorded={} if named or request.eval_tokens else loaded.meta.get("data", {}))
    rows = prepare_validation(split, loaded.tokenizer, context, count, terminal.progress, cache, seen)
    trained_on = loaded.meta.get("data", {}).get("val_rows_sha256")
    if not (named or request.eval_tokens) and trained_on not in (None, rows.sha256):
        flag = "--val-data" if text.val_data else "--data"
        raise UserError(
            f"The validation text in {text.val_data or text.data} has changed since training, so val_bpb would not "
            f"compare. Restore it, or name it with {flag} to score it anyway."
        )
    return rows


def _own_text(loaded: LoadedModel, trained: Experiment, rule: str, execution: Execution, terminal: Terminal) -> str:
    """The name of its training text's keys. Those of shards are taken only now, if the shards are still in place."""
    name, keys = f"{loaded.meta['record'].get('source', '')}-{rule}", Trained(loaded.run.store)
    if rule != PUBLISHED and not keys.has(name):
        with suppress(UserError), one_process_at_a_time():
            source = find_source(trained, Plan(**loaded.meta["plan"]).tokens, bucket_opener(execution))
            if (source := source.by_position() if rule == BY_POSITION else source).trained == name:
                keep_trained(source, keys, terminal.progress)
        if not keys.has(name):
            log.warning("%s has changed or gone, so val_bpb may include text that was trained on.", trained.data)
    return name
