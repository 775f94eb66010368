"""karpathy/nanochat's cache folder, read without executing any of it, and written."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import tiktoken
import torch
from torch import Tensor

from nanochat.errors import UserError
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.store.records import Settings
from nanochat.store.storage import atomic_path, json_bytes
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


@dataclass(frozen=True)
class UpstreamModel:
    config: ModelConfig
    tensors: dict[str, Tensor]  # under our names, in their dtypes
    tokenizer: Tokenizer
    step: int
    stage: str
    settings: Settings  # the flags that it was trained with


def upstream_name(name: str) -> str:
    for ours, theirs in _RENAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def as_upstream(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Upstream keeps each kind of scalar in one vector."""
    grouped: dict[str, list[Tensor]] = {}
    for name in _shapes(config):
        grouped.setdefault(upstream_name(name), []).append(tensors[name])
    return {name: torch.stack(each) if each[0].ndim == 0 else each[0].clone() for name, each in grouped.items()}


def read_upstream(folder: Path, choice: str | None) -> UpstreamModel:
    """`choice` is STAGE/TAG; its last step is taken."""
    found = {
        f"{stage}/{path.parent.name}": path
        for stage, name in STAGES.items()
        for path in sorted(folder.glob(f"{name}/*/model_*.pt"))
    }
    if (choice := choice or (next(iter(found)) if len(found) == 1 else None)) not in found:
        there = (
            f"Choose with --checkpoint: {', '.join(found)}"
            if found
            else "Give the folder that holds base_checkpoints and tokenizer, or an export's config.json"
        )
        raise UserError(f"{folder} has {len(found)} of upstream's models. {there}.")
    path = found[choice]
    try:
        meta = json.loads(path.with_name(path.stem.replace("model_", "meta_") + ".json").read_bytes())
        theirs = {"window_pattern": "L"} | meta["model_config"]
        config = ModelConfig(**{ours: theirs[name] for ours, name in _CONFIG_NAMES.items()})
        stored = {
            name.removeprefix("_orig_mod."): tensor
            for name, tensor in torch.load(path, "cpu", weights_only=True).items()
        }
        shapes, step = _shapes(config), int(path.stem.removeprefix("model_"))
        tokenizer = _read_tokenizer(folder / "tokenizer/tokenizer.pkl")
        differences = _differences(stored, as_upstream(shapes, config))
    except Exception as error:
        cause = (
            "it holds more than tensors and a vocabulary"
            if isinstance(error, pickle.UnpicklingError)
            else repr(error)[:300]
        )
        raise UserError(
            f"{folder} cannot be read as upstream's {choice}: {cause}. Copy model, meta and tokenizer again."
        ) from error
    if tokenizer.vocab_size != config.vocab_size:
        differences.append(f"the tokenizer has {tokenizer.vocab_size} tokens and the model {config.vocab_size}")
    if differences:
        raise UserError(
            f"{path} is of another architecture: {'; '.join(differences)}. Use one from nanochat at 92d63d4."
        )

    tensors = {name: stored[upstream_name(name)] for name in shapes}
    for name in (name for name, tensor in shapes.items() if tensor.ndim == 0):
        tensors[name] = tensors[name][int(name.split(".")[1]) if name.startswith("blocks.") else 0]
    settings = meta.get("user_config", {}) | {key: meta[key] for key in ("total_batch_size",) if key in meta}
    return UpstreamModel(config, tensors, tokenizer, step, choice.partition("/")[0], settings)


def write_upstream(folder: Path, tag: str, model: UpstreamModel) -> Path:
    target = folder / STAGES[model.stage] / tag / f"model_{model.step:06d}.pt"
    tokenizer, pickled = model.tokenizer, folder / "tokenizer/tokenizer.pkl"
    if target.exists() or (pickled.exists() and _read_tokenizer(pickled).sha256 != tokenizer.sha256):
        raise UserError(
            f"{folder} already has that model, or another tokenizer that its models need. Give another folder."
        )
    ranks = {token: rank for rank, token in enumerate(tokenizer.tokens)}
    encoding = tiktoken.Encoding(
        "rustbpe", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens=tokenizer.special
    )
    config = {name: getattr(model.config, ours) for ours, name in _CONFIG_NAMES.items()}
    sizes = {"max_seq_len": model.config.context, "total_batch_size": model.settings["total_batch_size"]}
    with atomic_path(pickled) as path:
        path.write_bytes(pickle.dumps(encoding))
    with atomic_path(pickled.with_name("token_bytes.pt")) as path, path.open("wb") as file:
        torch.save(torch.tensor(tokenizer.token_bytes(), dtype=torch.int32), file)
    with atomic_path(target.with_name(f"meta_{model.step:06d}.json")) as path:
        path.write_bytes(
            json_bytes({"step": model.step, "model_config": config, "user_config": model.settings, **sizes})
        )
    with atomic_path(target) as path, path.open("wb") as file:
        torch.save(as_upstream(model.tensors, model.config), file)
    return target


def _shapes(config: ModelConfig) -> dict[str, Tensor]:
    with torch.device("meta"):
        return GPT(config).state_dict()


def _differences(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    reshaped = [
        f"{n} is {list(stored[n].shape)}, not {list(t.shape)}"
        for n, t in expected.items()
        if n in stored and stored[n].shape != t.shape
    ]
    kinds = {
        "it lacks ": sorted(expected.keys() - stored.keys()),
        "it also has ": sorted(stored.keys() - expected.keys()),
        "": reshaped,
    }
    return [kind + ", ".join(names[:6]) + ", ..." * (len(names) > 6) for kind, names in kinds.items() if names]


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
