"""karpathy/nanochat's cache folder, read without executing any of it, and written."""

import json
import pickle
import re
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import tiktoken
import torch
from torch import Tensor

from nanochat.checkpoint import OtherCode, trained_template
from nanochat.config import Experiment
from nanochat.errors import UserError
from nanochat.export.formats import claimed
from nanochat.export.imported_run import Imported
from nanochat.export.portable import Portable, read_portable
from nanochat.model import probe
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.plan import make_plan
from nanochat.store.bundle import bundle
from nanochat.store.records import CheckpointMeta
from nanochat.store.storage import atomic_path, json_bytes
from nanochat.text.template_probe import UPSTREAMS
from nanochat.text.tokenizer import SPECIAL_TOKENS, Tokenizer

STAGES = {"base": "base_checkpoints", "sft": "chatsft_checkpoints", "rl": "chatrl_checkpoints"}
_CONFIG_NAMES = {
    "depth": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "kv_heads": "n_kv_head",
    "context": "sequence_len",
    "vocab_size": "vocab_size",
    "window_pattern": "window_pattern",
}
_RENAMES = {
    r"^embedding\.": "transformer.wte.",
    r"^value_embeddings\.": "value_embeds.",
    r"^head\.": "lm_head.",
    r"^blocks\.\d+\.(resid|x0)_lambda$": r"\1_lambdas",
    r"^blocks\.": "transformer.h.",
    r"attention\.out": "attn.c_proj",
    r"attention\.value_gate": "attn.ve_gate",
    r"attention\.": "attn.c_",
    r"mlp\.up": "mlp.c_fc",
    r"mlp\.down": "mlp.c_proj",
}


def upstream_name(name: str) -> str:
    for ours, theirs in _RENAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def as_upstream(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Upstream keeps each kind of scalar in one vector."""
    grouped: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():
        grouped.setdefault(upstream_name(name), []).append(tensor)
    return {name: torch.stack(each) if each[0].ndim == 0 else each[0].clone() for name, each in grouped.items()}


def export_upstream(name: str, store: str | None, stored_code: bool, folder: Path) -> Path:
    """Returns the file of the weights."""
    with claimed(folder):
        portable = _read_if_upstreams(name, store, stored_code)
        meta, config, tokenizer = portable.meta, portable.model.config, portable.tokenizer
        target = folder / STAGES["sft" if meta.get("chat") else "base"] / meta["run"] / f"model_{meta['step']:06d}.pt"
        pickled = folder / "tokenizer/tokenizer.pkl"
        if target.exists() or (pickled.exists() and _read_tokenizer(pickled).sha256 != tokenizer.sha256):
            raise UserError(f"{folder} already has that model, or another tokenizer. Give another folder.")

        ranks = {token: rank for rank, token in enumerate(tokenizer.tokens)}
        encoding = tiktoken.Encoding(
            "rustbpe", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens=tokenizer.special
        )
        batch = {"total_batch_size": meta["plan"]["total_batch_size"]}
        # An export is passed on, so it names no folder or bucket.
        settings = {key: value for key, value in meta["experiment"].items() if not re.match("(?!hf:).*/", str(value))}
        described = {"step": meta["step"], "user_config": settings | batch, "max_seq_len": config.context, **batch}
        described["model_config"] = {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()}
        tensors = {key: tensor.to(portable.dtypes[key]) for key, tensor in portable.model.state_dict().items()}
        with atomic_path(pickled) as path:
            path.write_bytes(pickle.dumps(encoding))
        with atomic_path(pickled.with_name("token_bytes.pt")) as path, path.open("wb") as file:
            torch.save(torch.tensor(tokenizer.token_bytes(), dtype=torch.int32), file)
        with atomic_path(_meta_beside(target)) as path:
            path.write_bytes(json_bytes(described))
        with atomic_path(target) as path, path.open("wb") as file:
            torch.save(as_upstream(tensors), file)
        return target


def _read_if_upstreams(name: str, store: str | None, stored_code: bool) -> Portable:
    edited = UserError(
        f"The model of {name}, or this code's, is not upstream's, so upstream would not load it or "
        "would compute something else with it. Add --stored-code, if the unedited code made it."
    )
    try:
        _, portable = read_portable(name, store, stored_code)
    except OtherCode as error:
        raise edited from error
    if (config := portable.model.config).ngram_rows or config.key_offset:
        raise UserError(
            f"{name} has n-gram tables or the key offset, so it is not upstream's model and upstream "
            "cannot load it. Export it with --format hf or --format mlflow."
        )
    if trained_template(portable.meta) not in (None, UPSTREAMS):
        raise UserError(f"The chat template of {name} is not upstream's. Export it with --format mlflow.")
    with bundle(portable.source, probe.__name__).imported() if stored_code else nullcontext(probe) as its_probe:
        if not its_probe.is_reference(config):
            raise edited
    return portable


def import_upstream(folder: Path, choice: str | None) -> Imported:
    """`choice` is STAGE/TAG; its last step is taken."""
    path = _choose(folder, choice)
    try:
        meta, step = json.loads(_meta_beside(path).read_bytes()), int(path.stem.removeprefix("model_"))
        theirs = {"window_pattern": "L"} | meta["model_config"]
        config = ModelConfig(**{ours: theirs[name] for ours, name in _CONFIG_NAMES.items()})
        with torch.device("meta"):
            shapes = GPT(config).state_dict()
        compiled = torch.load(path, "cpu", weights_only=True)
        stored = {name.removeprefix("_orig_mod."): tensor for name, tensor in compiled.items()}
        tokenizer = _read_tokenizer(folder / "tokenizer/tokenizer.pkl")
        differences = _differences(stored, as_upstream(shapes))
    except Exception as error:
        is_unsafe = isinstance(error, pickle.UnpicklingError)
        cause = "it holds more than tensors and a vocabulary" if is_unsafe else repr(error)[:300]
        raise UserError(f"{path} cannot be read: {cause}. Copy model, meta and tokenizer again.") from error
    if tokenizer.vocab_size != config.vocab_size:
        differences.append(f"the tokenizer has {tokenizer.vocab_size} tokens and the model {config.vocab_size}")
    if differences:
        raise UserError(f"{path} is of another architecture: {'; '.join(differences)}. Use one of nanochat at 92d63d4.")

    tensors = {name: stored[upstream_name(name)] for name in shapes}
    for name in (name for name, tensor in shapes.items() if tensor.ndim == 0):
        tensors[name] = tensors[name][int(name.split(".")[1]) if name.startswith("blocks.") else 0]
    is_chat = path.parents[1].name != STAGES["base"]
    experiment = _experiment(meta, config, step, is_chat)
    ours = CheckpointMeta(step=step, model=asdict(config), chat=is_chat, data={"tokenizer_sha256": tokenizer.sha256})
    return Imported(tensors, tokenizer, ours, {"experiment": asdict(experiment), "plan": asdict(make_plan(experiment))})


def _choose(folder: Path, choice: str | None) -> Path:
    found = {
        f"{stage}/{path.parent.name}": path
        for stage, name in STAGES.items()
        for path in sorted(folder.glob(f"{name}/*/model_*.pt"))
    }
    if not found:
        raise UserError(
            f"{folder} has none of upstream's models. Give the folder that holds base_checkpoints and tokenizer, "
            "or an export's config.json."
        )
    if choice not in found and (choice or len(found) > 1):
        raise UserError(f"Choose one of the models in {folder} with --checkpoint: {', '.join(found)}.")
    return found[choice or next(iter(found))]


def _experiment(meta: dict[str, Any], config: ModelConfig, step: int, is_chat: bool) -> Experiment:
    """Our settings, as far as upstream's flags tell them."""
    flags = meta.get("user_config", {}) | {key: meta[key] for key in ("total_batch_size",) if key in meta}
    # A later stage's other flags share names with ours, but not meanings.
    names = ["total_batch_size"] if is_chat else [spec.name for spec in fields(Experiment)]
    known = {name: flags[name] for name in names if flags.get(name) not in (None, -1)}  # -1: it was not given
    known |= {"depth": config.depth, "aspect_ratio": config.width // config.depth, "head_dim": config.head_dim}
    known |= {"max_seq_len": config.context, "vocab_size": config.vocab_size, "window_pattern": config.window_pattern}
    known["num_iterations"] = max(step, 1)
    return Experiment(**known)


def _meta_beside(weights: Path) -> Path:
    return weights.with_name(weights.stem.replace("model_", "meta_") + ".json")


def _differences(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    shapes = {name: (list(stored[name].shape), list(expected[name].shape)) for name in stored.keys() & expected.keys()}
    kinds = {
        "it lacks ": expected.keys() - stored.keys(),
        "it also has ": stored.keys() - expected.keys(),
        "": {f"{name} is {found}, not {wanted}" for name, (found, wanted) in shapes.items() if found != wanted},
    }
    return [kind + ", ".join(sorted(names)[:6]) + ", ..." * (len(names) > 6) for kind, names in kinds.items() if names]


def _read_tokenizer(path: Path) -> Tokenizer:
    class Fields:
        """Takes the place of tiktoken's class, and only holds what the pickle gives it."""

    class Inert(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            if (module, name) != ("tiktoken.core", "Encoding"):
                raise pickle.UnpicklingError(f"{module}.{name}")
            return Fields

    with path.open("rb") as file:
        fields = vars(Inert(file).load())
    ranks, special = fields["mergeable_ranks"], fields["special_tokens"]
    tokenizer = Tokenizer(sorted(ranks, key=ranks.get), fields["pat_str"], SPECIAL_TOKENS)
    if tokenizer.special != special or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("the tokenizer's ids or special tokens are not nanochat's")
    return tokenizer
