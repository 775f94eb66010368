"""From `--model` to a loaded model, and to the run that keeps its results."""

import importlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from nanochat.chat.engine import Engine
from nanochat.checkpoint import MODEL, Checkpoint, Damaged, OtherCode, committed_checkpoints, model_seed
from nanochat.config import Execution, home, user_path
from nanochat.device.runtime import Runtime, choose_runtime, configure_torch
from nanochat.errors import UserError
from nanochat.evals.core.scorer import Model
from nanochat.evals.hugging_face import load_hugging_face
from nanochat.model.gpt import GPT
from nanochat.model.kernels.choice import place_for_inference
from nanochat.model.probe import agree, probe
from nanochat.model.seeding import seeded
from nanochat.store.bundle import bundle
from nanochat.store.history import AttemptLog
from nanochat.store.journal import redact
from nanochat.store.locations import open_store
from nanochat.store.provenance import training_sha256
from nanochat.store.records import CheckpointMeta
from nanochat.store.run import MODELS, Run, run_names
from nanochat.store.source import Files, source_of
from nanochat.store.storage import LocalStore
from nanochat.text import conversation
from nanochat.text.tokenizer import Encoder
from nanochat.tracking.mlflow.view import MlflowView

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Encoder
    weights_sha256: str
    meta: CheckpointMeta  # its checkpoint's; empty for a Hugging Face model
    run: Run
    code_matches: bool = True  # whether the model computes what it did when it was trained


def load_model(name: str, execution: Execution, runtime: Runtime) -> LoadedModel:
    store = execution.store
    if name.startswith("hf:"):
        foreign, tokenizer = load_hugging_face(name[3:], runtime.device, runtime.dtype)
        weights = foreign.weights_sha256()
        return LoadedModel(foreign, tokenizer, weights, {}, stand_in_run(name, name, weights, {}, store))

    run, (source, own_tokenizer, model, matches) = from_newest_whole(
        name, store, lambda source: (source, source.tokenizer(), *checked_model(source, execution.mix_code))
    )
    meta, weights = source.meta(), source.weights_sha256()
    if not (matches and run and _is_writable(run)):
        run = stand_in_run(source.uri, _label(meta, matches), weights, meta, store)
    return LoadedModel(place_for_inference(model, runtime), own_tokenizer, weights, meta, run, matches)


def from_newest_whole(name: str, store: str | None, read: Callable[[Checkpoint], T]) -> tuple[Run | None, T]:
    """What `read` makes of the model's newest checkpoint that verifies, and its run if it has one."""
    run, candidates = locate(name, store)
    for source in candidates:
        try:
            return run, read(source)
        except Damaged as error:
            if source is candidates[-1]:
                raise UserError(
                    f"{source.uri} is not a whole checkpoint: {error}. Check --model, or restore it."
                ) from error
            log.warning("Passing over the damaged checkpoint %s: %s.", source.uri, error)
    if run and run.history().removed:
        raise UserError(f"`nanochat rm` took the checkpoints of {name}. Train it again under another name.")
    raise UserError(f"{name} has no checkpoint yet. Train it further.")


def checked_model(source: Checkpoint, mix_code: bool = False) -> tuple[GPT, bool]:
    """In float32 on the CPU, with whether it is known to compute what it did when it was saved."""
    model = source.model()
    if not (matches := source.matches(lambda: probe(model))) and not mix_code:
        change = "model's mathematics have" if matches is False else "model's mathematics may have"
        change = "chat template has" if source.has_other_template() else change
        raise OtherCode(
            f"The {change} changed since {source.meta()['run']} was trained. {source.how_to_restore()} "
            "Or add --mix-code (in Python, mix_code=True) to put its weights through your code, which is then recorded."
        )
    return model, bool(matches)


def _label(meta: CheckpointMeta, code_matches: bool) -> str:
    """Weights that go through other code are another model."""
    return meta["run"] if code_matches else f"{meta['run']}-code-{training_sha256()[:7]}"


def maker_of(run: Run | None, source: Checkpoint) -> tuple[Run, AttemptLog]:
    """The attempt that saved the checkpoint."""
    if run and (found := [each for each in run.history().attempts if each.number == source.order[0]]):
        return run, found[0]
    raise UserError(f"{source.uri} is in no run, so it comes with no stored source. Leave out --stored-code.")


def model_source(run: Run | None, source: Checkpoint) -> Files:
    """gpt.py, the chat template if it differs from ours, and what they import, as the run stored them."""
    files = source_of(*maker_of(run, source))
    template = bundle(files, conversation.__name__).originals if source.has_other_template() else {}
    return {**template, **bundle(files, GPT.__module__).originals}


def stored_model(package: str | None, source: Checkpoint) -> GPT:
    """The checkpoint in the model of an imported bundle."""
    stored, meta = importlib.import_module(".model_gpt", package), source.meta()
    with seeded(model_seed(meta)):
        model: GPT = stored.GPT(stored.ModelConfig(**meta["model"]))
    source.load_into(MODEL, model.state_dict())
    if "probe" in meta and not agree(meta["probe"], probe(model)):
        raise UserError(
            f"The stored code no longer computes what {meta['run']} did. Install the packages that trained it."
        )
    return model


def locate(name: str, store: str | None) -> tuple[Run | None, list[Checkpoint]]:
    """The run, if there is one, and the checkpoints to try."""
    if name.startswith("hf:"):
        raise UserError("Only `nanochat eval` takes a Hugging Face model. Give a run's name or a checkpoint.")
    if at := re.fullmatch(r"(.+)@(\d+)", name):
        run, candidates = locate(at[1], store)
        steps = {each: each.order[1] if each.folder.count("/") else each.meta()["step"] for each in candidates}
        if int(at[2]) not in steps.values():
            raise UserError(
                f"{at[1]} has no checkpoint at step {at[2]}, only at {sorted(set(steps.values()))}. "
                "Choose one of those, or train with --keep-every N to keep more."
            )
        return run, [each for each, step in steps.items() if step == int(at[2])]
    if "/" not in name and name in run_names(open_store(store)):
        return _newest_of(Run(open_store(store), name))
    if "://" in name or user_path(name).is_dir():
        uri = name.rstrip("/") if "://" in name else str(user_path(name).resolve())
        if inside := re.fullmatch(r"(.+)/runs/([^/]+)(/checkpoints/[^/]+)?", uri):
            run = Run(open_store(inside[1]), inside[2])
            if run.read():
                return (run, [Checkpoint(run.store, run.folder + inside[3])]) if inside[3] else _newest_of(run)
        return None, [Checkpoint(open_store(uri), "")]
    if re.fullmatch("[0-9a-f]{32}", name):
        return _by_mlflow_id(name)
    raise UserError(
        f"{name} is not a run in {open_store(store).uri} (`nanochat runs` lists them), an MLflow run id, "
        "a checkpoint's folder or URI, or hf:ID."
    )


def _is_writable(run: Run) -> bool:
    try:
        open_store(run.store.uri, for_writing=True)
    except UserError:
        log.warning("The store of %s is read-only, so any results are kept in your own.", run.name)
        return False
    return True


def _newest_of(run: Run) -> tuple[Run, list[Checkpoint]]:
    return run, committed_checkpoints(run.store, run.folder)


def _by_mlflow_id(row_id: str) -> tuple[Run | None, list[Checkpoint]]:
    view = MlflowView()
    try:
        tags = view.client.get_run(row_id).data.tags
    except Exception as error:
        raise UserError(
            f"MLflow at {view.uri} has no run {row_id} ({str(error)[:200]}). Check MLFLOW_TRACKING_URI."
        ) from error
    if location := tags.get("execution.store"):
        try:
            run = Run(open_store(location), tags["execution.run_name"])
            if (history := run.read()) and history.record["id"] == tags.get("nanochat.id"):
                return _newest_of(run)
        except (OSError, UserError) as error:
            log.warning("The run's store cannot be read: %s", error)
    if "nanochat.checkpoint" not in tags:
        raise UserError(
            f"The MLflow run {row_id} has no checkpoint here: none in its store ({location}), and no artifact. "
            "Evaluate where that store is, or train with --upload-checkpoint 1."
        )
    folder = home() / "downloads" / f"mlflow-{row_id}"
    folder.mkdir(parents=True, exist_ok=True)
    view.client.download_artifacts(row_id, "checkpoint", str(folder))
    return None, [Checkpoint(LocalStore(folder), "checkpoint")]


def stand_in_run(origin: str, label: str, weights_sha256: str, meta: CheckpointMeta, store: str | None) -> Run:
    """A model that belongs to no run of ours still needs a journal, to resume from and to show in MLflow."""
    name = f"{re.sub('[^A-Za-z0-9._]+', '-', label)[-100:].strip('-._')}-{weights_sha256[:8]}"
    run = Run(open_store(store, for_writing=True), name, MODELS)
    run.create(
        experiment={"model": redact(origin)}, plan={"num_iterations": meta.get("step", 0)}, **meta.get("data", {})
    )
    return run


def load_engine(name: str, execution: Execution) -> Engine:
    configure_torch(runtime := choose_runtime(execution, 0))
    return engine_on(runtime, name, execution)


def engine_on(runtime: Runtime, name: str, execution: Execution) -> Engine:
    def read(source: Checkpoint) -> Engine:
        meta, tokenizer = source.meta(), source.tokenizer()
        model, matches = checked_model(source, execution.mix_code)
        model = place_for_inference(model, runtime).for_inference()
        return Engine(_label(meta, matches), model, tokenizer, meta.get("chat", False))

    return from_newest_whole(name, execution.store, read)[1]
