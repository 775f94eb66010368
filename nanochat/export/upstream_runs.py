"""A model of upstream's into a run of ours, and back."""

import re
from dataclasses import asdict, fields
from pathlib import Path

from safetensors.torch import load_file

from nanochat.checkpoint import MODEL, Checkpoint, trained_template
from nanochat.config import Experiment
from nanochat.errors import UserError
from nanochat.export.formats import claimed
from nanochat.export.imported_run import Imported
from nanochat.export.upstream import UpstreamModel, read_upstream, write_upstream
from nanochat.loading import from_newest_whole, locate, model_source, stored_model
from nanochat.model.probe import is_reference, probe
from nanochat.plan import make_plan
from nanochat.store.bundle import bundle
from nanochat.store.records import CheckpointMeta, Settings
from nanochat.store.source import own_source
from nanochat.text.template_probe import UPSTREAMS


def from_upstream(folder: Path, which: str | None) -> Imported:
    model = read_upstream(folder, which)
    config = model.config
    known = {
        spec.name: model.settings[spec.name] for spec in fields(Experiment) if model.settings.get(spec.name) is not None
    }
    if model.stage != "base":  # a later stage's other flags share names with these, but not meanings
        known = {name: known[name] for name in ("total_batch_size",) if name in known}
    # Upstream writes -1 for a horizon that it was not given.
    known = {name: value for name, value in known.items() if name != "window_pattern" and value != -1}
    shape: Settings = {
        "depth": config.depth,
        "aspect_ratio": config.width // config.depth,
        "head_dim": config.head_dim,
    }
    shape |= {"max_seq_len": config.context, "vocab_size": config.vocab_size, "num_iterations": max(model.step, 1)}
    experiment = Experiment(**known | shape, window_pattern=config.window_pattern)
    described = {"experiment": asdict(experiment), "plan": asdict(make_plan(experiment))}
    meta = CheckpointMeta(step=model.step, model=asdict(config), chat=model.stage != "base")
    meta["data"] = {"tokenizer_sha256": model.tokenizer.sha256}
    return Imported(model.tensors, model.tokenizer, meta, described)


def export_model(name: str, store: str | None, stored_code: bool, folder: Path) -> Path:
    run, _ = locate(name, store)

    def read(source: Checkpoint) -> tuple[str, UpstreamModel]:
        meta = source.meta()
        if stored_code:
            with bundle({**own_source(), **model_source(run, source)}, probe.__module__).imported() as stored:
                model = stored_model(stored.__package__, source)
                is_upstreams = stored.is_reference(model.config)
        else:
            model = source.model()
            is_upstreams = is_reference(model.config) and source.matches(lambda: probe(model))
        if (config := model.config).ngram_rows or config.key_offset:
            raise UserError(
                f"{meta['run']} has n-gram tables or the key offset, so it is not upstream's model and upstream "
                "cannot load it. Export it with --format hf or --format mlflow."
            )
        if trained_template(meta) not in (None, UPSTREAMS):
            raise UserError(
                f"The chat template of {meta['run']} is not upstream's, so upstream would prompt it wrongly. "
                "Export it with --format mlflow."
            )
        if not is_upstreams:
            raise UserError(
                f"The model of {meta['run']}, or this code's, is not upstream's, so upstream would not load it or "
                "would compute something else with it. Add --stored-code, if the unedited code made it."
            )
        with source.verified(MODEL) as path:
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}  # in their stored dtypes
        settings = meta["experiment"] | {"total_batch_size": meta["plan"]["total_batch_size"]}
        # An export is passed on, so it names no folder or bucket.
        settings = {key: value for key, value in settings.items() if not re.match("(?!hf:).*/", str(value))}
        return meta["run"], UpstreamModel(
            config, tensors, source.tokenizer(), meta["step"], "sft" if meta.get("chat") else "base", settings
        )

    with claimed(folder):
        return write_upstream(folder, *from_newest_whole(name, store, read)[1])
