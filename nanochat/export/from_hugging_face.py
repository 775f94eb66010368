"""An export for transformers, read back after training elsewhere. Its code runs only if the user trusts it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nanochat.checkpoint import RELEASED_MODELS
from nanochat.errors import RunFailed, UserError, first_line
from nanochat.export.fast_tokenizer import tokenizer_from
from nanochat.export.hugging_face import PREFIX, Exported, rendered_probe
from nanochat.export.portable import logit_error
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.probe import agree, is_reference, seeded_probe
from nanochat.model.seeding import seeded
from nanochat.store.provenance import model_code_sha256
from nanochat.store.records import CheckpointMeta, checked
from nanochat.store.storage import file_sha256
from nanochat.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TrainedExport:
    model: GPT  # this code's, with the folder's weights
    tokenizer: Tokenizer
    meta: CheckpointMeta  # what is public of the checkpoint that was exported
    parent_sha256: str  # of that checkpoint's weights


def read_export(folder: Path, trust_code: bool) -> TrainedExport:
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} holds an adapter. Merge it with PEFT's `merge_and_unload()`, and save the result and the "
            "tokenizer to a new folder."
        )
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if "exported_from" not in config:
            raise UserError(
                f"{folder} does not say which run it came from. Train on a folder that this version of "
                "`nanochat export --format hf` has written."
            )
        exported, shape, seed = checked(config["exported_from"], Exported), config["gpt"], config["model_seed"]
        meta = checked(exported["meta"], CheckpointMeta, ("run", "step", "experiment", "plan", "data"))
        tokenizer, tensors = tokenizer_from((folder / "tokenizer.json").read_bytes()), _read_tensors(folder)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UserError(
            f"{folder} cannot be read ({first_line(error)}). Save both the model and its tokenizer there with "
            "`save_pretrained`."
        ) from error
    if tokenizer.sha256 != meta["data"].get("tokenizer_sha256"):
        raise UserError(f"The tokenizer in {folder} is not that of {meta['run']}. Train with the export's, unchanged.")
    try:
        with seeded(seed):
            model = GPT(ModelConfig(**shape)).eval()
    except TypeError as error:
        raise _other_code(folder, meta) from error
    if not trust_code:
        _check_code(folder, exported, model.config)
    _fill(model, tensors, folder)
    if trust_code:
        _check_logits(model, folder)
        meta = meta | {"template_probe": rendered_probe(folder)}
    return TrainedExport(model, tokenizer, meta | {"model_seed": seed}, exported["weights_sha256"])


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    is_sharded = index.exists() and not whole.exists()
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if is_sharded else {whole.name}
    return {key.removeprefix(PREFIX): each for name in names for key, each in load_file(folder / name).items()}


def _check_code(folder: Path, exported: Exported, config: ModelConfig) -> None:
    """The folder's code is still the export's, and that computed what this code does."""
    for name, sha256 in exported["code"].items():
        if (folder / name).is_file() and file_sha256(folder / name) != sha256:
            raise UserError(
                f"{folder / name} has changed since the export. Restore it, or make the same edit in nanochat/ and "
                "add --trust-remote-code, which runs the folder's code to check that the two agree."
            )
    meta = exported["meta"]
    if meta.get("seeded_probe"):
        is_same = agree(meta["seeded_probe"], seeded_probe(config))
    elif meta.get("model_code_sha256") in (None, *RELEASED_MODELS):
        is_same = is_reference(replace(config, ngram_rows=0, key_offset=False))
    else:
        is_same = meta["model_code_sha256"] == model_code_sha256()
    if not is_same:
        raise _other_code(folder, meta)


def _other_code(folder: Path, meta: CheckpointMeta) -> UserError:
    return UserError(
        f"The model in {folder} is not the one that your code computes. Add --from {meta['run']}@{meta['step']} "
        "--stored-code to use the code that its run stored, or check out that code."
    )


@torch.no_grad()
def _fill(model: GPT, stored: dict[str, Tensor], folder: Path) -> None:
    ours, head = model.state_dict(keep_vars=True), set(model.head.parameters())
    rows = {name: each[: model.config.vocab_size] if each in head else each for name, each in ours.items()}
    given = {ours[name] for name in stored.keys() & ours.keys()}  # of tied weights, only one is saved
    differing = [name for name, each in ours.items() if each not in given]
    differing += stored.keys() - ours.keys() - dict(model.named_buffers()).keys()
    differing += [name for name in stored.keys() & ours.keys() if stored[name].shape != rows[name].shape]
    if differing:
        raise UserError(
            f"{len(differing)} tensors in {folder} differ from the model's in name or shape "
            f"({', '.join(sorted(differing)[:3])}). Merge any adapters, and save it unquantized, as a causal LM."
        )
    for name in stored.keys() & ours.keys():
        if not stored[name].isfinite().all():
            raise UserError(f"{name} in {folder} is not finite, so training diverged. Import an earlier checkpoint.")
        rows[name].copy_(stored[name])


def _check_logits(model: GPT, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    try:
        logit_error(model, lambda tokens: theirs(tokens).logits)
    except RunFailed as error:
        raise UserError(
            f"The code in {folder} gives other logits than yours. Make the same edits in nanochat/model/."
        ) from error
