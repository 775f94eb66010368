"""A folder that transformers loads with `trust_remote_code`."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerFast

from nanochat.checkpoint import trained_template
from nanochat.errors import UserError
from nanochat.export.fast_tokenizer import PAD, TEMPLATE_FILE, tokenizer_files
from nanochat.export.portable import Portable, logit_error
from nanochat.model.gpt import GPT
from nanochat.store.bundle import Bundle, bundle
from nanochat.store.records import CheckpointMeta
from nanochat.store.storage import json_bytes
from nanochat.text.template_probe import CONVERSATION

PREFIX = "model.gpt."  # of each tensor's name
_PUBLIC = ("run", "step", "plan", "data", "chat", "seeded_probe", "model_code_sha256")

log = logging.getLogger(__name__)


class Exported(TypedDict):
    """config.json's `exported_from`. Trainers save it again with their weights, and `import` goes by it."""

    meta: CheckpointMeta
    weights_sha256: str
    code: dict[str, str]  # the SHA-256 of each Python file, and of the chat template


def write_hugging_face(folder: Path, portable: Portable, card: str) -> float:
    """Loads it again, and returns how far its logits are from the model's."""
    code = bundle(portable.source, "nanochat.export.modeling")
    config, tokenizer = portable.model.config, portable.tokenizer
    ends = [tokenizer.special["<|assistant_end|>"], tokenizer.bos]
    ids = {"bos_token_id": tokenizer.bos, "pad_token_id": tokenizer.special[PAD], "eos_token_id": ends}
    described = {
        "model_type": "nanochat_on_spot",
        "architectures": ["NanochatForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{code.entry}.NanochatConfig",
            "AutoModel": f"{code.entry}.NanochatModel",
            "AutoModelForCausalLM": f"{code.entry}.NanochatForCausalLM",
        },
        "dtype": "float32",
        **portable.described(),
        # For tools that look for the usual names.
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "max_position_embeddings": config.context,
        **_describe_head(portable.model),
    }
    files = {
        **code.files,
        f"{code.entry}.py": code.files[f"{code.entry}.py"] + _listing(code),
        **tokenizer_files(tokenizer, config.context, portable.meta.get("chat", False)),
        "generation_config.json": json_bytes(ids),
        "requirements.txt": "".join(f"{each}\n" for each in code.requirements()).encode(),
        "README.md": card.encode(),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    if trained_template(portable.meta) not in (None, rendered := rendered_probe(folder)):
        raise UserError(
            "The model was trained with another chat template than the Jinja one in "
            "nanochat/export/fast_tokenizer.py. Edit that to match, or export it with --format mlflow."
        )
    exported = Exported(
        meta=_public(portable.meta) | {"template_probe": rendered},
        weights_sha256=portable.weights_sha256,
        code={name: hashlib.sha256(files[name]).hexdigest() for name in (*sorted(code.files), TEMPLATE_FILE)},
    )
    (folder / "config.json").write_bytes(json_bytes(described | ids | {"exported_from": exported}))
    portable.save_weights(folder / "model.safetensors", PREFIX, config.vocab_size)

    with code.imported() as modeling:
        copy = modeling.NanochatForCausalLM.from_pretrained(folder)
        return logit_error(portable.model, lambda tokens: copy(tokens).logits)


def rendered_probe(folder: Path) -> str:
    """A fixed conversation, as the folder's chat template writes it."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return str(tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False))


@torch.no_grad()
def _describe_head(model: GPT) -> dict[str, Any]:
    """TRL makes logits itself, from the head's weight and the soft cap. Both are measured, since both may be edited."""
    weight = model.head.weight[: model.config.vocab_size]
    hidden = torch.randn(8, weight.size(1), generator=torch.Generator().manual_seed(0))
    hidden *= 10 / weight.norm(dim=1).mean().clamp_min(1e-12)  # large enough for a cap to show
    logits, cap = model.logits(hidden), float(model.logits(1e6 * hidden).max())
    linear = F.linear(hidden, model.head.weight, getattr(model.head, "bias", None))[:, : len(weight)]
    for softcapping, expected in ((None, linear), (cap, cap * torch.tanh(linear / cap))):
        if torch.allclose(logits, expected, atol=1e-3):
            return {"plain_head": True, "final_logit_softcapping": softcapping}
    log.warning(
        "This model's logits are more than a linear head and a soft cap. transformers' Trainer can train the export, "
        "but TRL makes logits in that way itself, and will fail on it."
    )
    return {"plain_head": False}


def _public(meta: CheckpointMeta) -> CheckpointMeta:
    """An export is passed on, so it names no folder or bucket."""
    kept: Any = {key: value for key, value in meta.items() if key in _PUBLIC}
    kept["experiment"] = {
        key: "unpublished" if re.match(r"(?!hf:[\w-]+/).*/", str(value)) else value
        for key, value in meta.get("experiment", {}).items()
    }
    return kept


def _listing(code: Bundle) -> bytes:
    lines = [f"    from .{name.removesuffix('.py')} import __name__\n" for name in sorted(code.files)]
    heading = "\n\nif False:  # transformers fetches only the files that it sees imported in this form\n"
    return (heading + "".join(line for line in lines if f".{code.entry} " not in line)).encode()
