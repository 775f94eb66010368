"""A Hugging Face model and its tokenizer, with as much of our own interface as evaluation uses."""

import copy
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.errors import UserError, first_line

NO_LIMIT = 2**31


class HuggingFaceModel:
    def __init__(self, model: Any) -> None:
        self._model, self.device, self.dtype = model, model.device, model.dtype
        self.max_positions: int = getattr(model.config, "max_position_embeddings", None) or NO_LIMIT

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._model.base_model(input_ids=tokens, use_cache=False).last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.get_output_embeddings()(hidden).float()
        cap = getattr(self._model.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        rows = zip(hidden, targets, strict=True)
        return torch.stack([F.cross_entropy(self.logits(row), wanted, reduction="none") for row, wanted in rows])

    @torch.no_grad()
    def greedy(self, prompts: Sequence[list[int]], count: int) -> list[list[int]]:
        def continued(tokens: list[int]) -> list[int]:
            for _ in range(count):
                hidden = self(torch.tensor([tokens[-self.max_positions :]], device=self.device))
                tokens = [*tokens, int(self.logits(hidden[0, -1]).argmax())]
            return tokens[-count:]

        return [continued(prompt) for prompt in prompts]

    def weights_sha256(self) -> str:
        return weights_sha256(self._model)


def weights_sha256(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


class HuggingFaceTokenizer:
    def __init__(self, backend: Any, bos: int) -> None:
        self._backend, self.bos = backend, bos
        self.vocab_size: int = backend.get_vocab_size()
        self.sha256 = hashlib.sha256(backend.to_str().encode()).hexdigest()
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # text that spells one is ordinary text

    def copy(self) -> "HuggingFaceTokenizer":
        return copy.copy(self)

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_to_array(self, text: str) -> np.ndarray:
        return np.array(self.encode(text), dtype=np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids)))

    def token_bytes(self) -> np.ndarray:
        if (json.loads(self._backend.to_str())["decoder"] or {}).get("type") != "ByteLevel":
            raise UserError("val_bpb needs a byte-level tokenizer, which this model lacks. Leave bpb out of --what.")
        sizes = np.zeros(self.vocab_size, dtype=np.int64)
        for token, index in self._backend.get_vocab().items():
            sizes[index] = len(token)  # such a vocabulary spells each byte as one character
        for index, added in self._backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        return sizes


def _refuse_own_code(name: str, config: dict[str, Any]) -> None:
    from transformers import CONFIG_MAPPING

    if config.get("model_type") == "nanochat_on_spot":
        raise UserError(f"hf:{name} is a nanochat export. Give hf:FOLDER, for a local one that this version wrote.")
    if "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING:
        raise UserError(f"hf:{name} needs code of its own, which `eval` does not run. Use another model.")


@torch.no_grad()
def load_hugging_face(
    name: str, device: torch.device, dtype: torch.dtype
) -> tuple[HuggingFaceModel, HuggingFaceTokenizer]:
    """Runs no code from the model's repository."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

    is_local = name.startswith((".", "/")) or Path(name).exists()
    if is_local and not Path(name, "config.json").is_file():
        raise UserError(f"hf:{name} has no config.json. Give the folder that `save_pretrained` wrote.")
    try:
        _refuse_own_code(name, PretrainedConfig.get_config_dict(name)[0])
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        remedy = "the folder's files" if is_local else "the name and the network, and HF_TOKEN if it is gated"
        raise UserError(f"hf:{name} cannot be loaded: {first_line(error)} Check {remedy}.") from error
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    model = HuggingFaceModel(loaded.to(device).eval())
    probe = torch.arange(4, device=device)[None]
    if bos is None or not torch.allclose(model.logits(model(probe)), loaded(probe).logits.float(), atol=0.1, rtol=0.02):
        raise UserError(f"hf:{name} has no BOS token, or its logits are more than a linear head. Use another model.")
    return model, HuggingFaceTokenizer(tokenizer.backend_tokenizer, bos)
