"""transformers' interface around nanochat's model. An export holds this file, with the model's own source beside it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.seeding import seeded

SPARE_SLOTS = 256


class NanochatConfig(PretrainedConfig):
    """Its `gpt` holds the fields of ModelConfig."""

    model_type = "nanochat_on_spot"  # transformers' own `nanochat` is an earlier architecture


class GrowingCache(KVCache):
    """The model's own cache, for a caller that does not say how long the text will get."""

    is_compileable = False

    def begin(self, count: int, *others: Any, **named: Any) -> Tensor:  # a run's stored code may pass other arguments
        if self.used + count > self.slot_positions.size(1):
            more = count + SPARE_SLOTS
            self.slot_positions = F.pad(self.slot_positions, (0, more))
            self.layers = {layer: F.pad(stored, (0, 0, 0, 0, 0, more)) for layer, stored in self.layers.items()}
        return super().begin(count, *others, **named)

    def get_seq_length(self) -> int:
        return self.used

    def reorder_cache(self, beams: Tensor) -> None:
        self.select(beams)


@dataclass
class Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: GrowingCache | None = None


class NanochatForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = NanochatConfig
    base_model_prefix = "model"
    _is_stateful = True  # the cache cannot be rolled back, as assisted decoding would need

    def __init__(self, config: NanochatConfig) -> None:
        super().__init__(config)
        with seeded(config.model_seed):
            self.model = GPT(ModelConfig(**config.gpt))
        for module in self.model.modules():  # transformers gives values only to the buffers that it loads
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: GrowingCache | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        return_dict: bool = True,
    ) -> Any:
        """Padding may be on either side. It gets the logits of the real token before it, or else of the first."""
        self.model.dtype = self.dtype
        if use_cache and cache is None:
            cache = GrowingCache(len(input_ids), 0, input_ids.device)
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask[:, -input_ids.size(1) :]) != 0
        lengths = None if real.all() else real.sum(1)
        if cache and lengths is not None and not lengths.all():
            raise ValueError("Each row needs a token that is not padding.")

        # The model wants padding last, where no real token sees it.
        hidden = self.model(input_ids.gather(1, (~real).byte().argsort(dim=1, stable=True)), cache, lengths)
        places = (real.cumsum(1) - 1).clamp_min(0)[:, -logits_to_keep:]
        logits = self.model.logits(hidden.take_along_dim(places[..., None], dim=1))

        loss = None
        if labels is not None:
            targets = labels[:, 1:].masked_fill(~real[:, 1:] | (places[:, 1:] == 0), -100)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten())
        output = Output(loss=loss, logits=logits, cache=cache)
        return output if return_dict else output.to_tuple()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: GrowingCache | None = None, **options: Any
    ) -> dict[str, Any]:
        unseen = (input_ids if attention_mask is None else attention_mask).size(1) - (cache.used if cache else 0)
        inputs = {"input_ids": input_ids[:, -unseen:], "attention_mask": attention_mask, "cache": cache}
        return inputs | {"use_cache": options.get("use_cache", True), "logits_to_keep": 1}

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the file."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
