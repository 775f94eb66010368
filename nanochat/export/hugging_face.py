"""A folder that transformers loads with `trust_remote_code`."""

from pathlib import Path

from transformers import PreTrainedTokenizerFast

from nanochat.checkpoint import trained_template
from nanochat.errors import UserError
from nanochat.export.fast_tokenizer import tokenizer_files
from nanochat.export.portable import Portable
from nanochat.store.bundle import Bundle, bundle
from nanochat.store.storage import json_bytes
from nanochat.text.template_probe import CONVERSATION


def write_hugging_face(folder: Path, portable: Portable, card: str) -> float:
    """Loads it again, and returns how far its logits are from the model's."""
    code = bundle(portable.source, "nanochat.export.modeling")
    config, tokenizer = portable.model.config, portable.tokenizer
    ends = [tokenizer.special["<|assistant_end|>"], tokenizer.bos]
    ids = {"bos_token_id": tokenizer.bos, "pad_token_id": tokenizer.bos, "eos_token_id": ends}
    described = {
        "model_type": "nanochat_on_spot",
        "architectures": ["NanochatForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{code.entry}.NanochatConfig",
            "AutoModelForCausalLM": f"{code.entry}.NanochatForCausalLM",
        },
        "dtype": "float32",
        **portable.described(),
        # For tools that look for the usual names.
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.context,
    }
    files = {
        **code.files,
        f"{code.entry}.py": code.files[f"{code.entry}.py"] + _listing(code),
        **tokenizer_files(tokenizer, config.context, portable.meta.get("chat", False)),
        "config.json": json_bytes(described | ids),
        "generation_config.json": json_bytes(ids),
        "requirements.txt": "".join(f"{each}\n" for each in code.requirements()).encode(),
        "README.md": card.encode(),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    _check_template(folder, portable)
    portable.save_weights(folder / "model.safetensors", prefix="model.")

    with code.imported() as modeling:
        copy = modeling.NanochatForCausalLM.from_pretrained(folder)
        return portable.check(lambda tokens: copy(tokens).logits)


def _check_template(folder: Path, portable: Portable) -> None:
    if (trained := trained_template(portable.meta)) is None:
        return
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False) != trained:
        raise UserError(
            "The model was trained with another chat template than the Jinja one in "
            "nanochat/export/fast_tokenizer.py. Edit that to match, or export it with --format mlflow."
        )


def _listing(code: Bundle) -> bytes:
    lines = [f"    from .{name.removesuffix('.py')} import __name__\n" for name in sorted(code.files)]
    heading = "\n\nif False:  # transformers fetches only the files that it sees imported in this form\n"
    return (heading + "".join(line for line in lines if f".{code.entry} " not in line)).encode()
