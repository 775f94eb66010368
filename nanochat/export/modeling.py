"""transformers' interface around nanochat's model. An export holds this file, with the model's own source beside it."""

from contextlib import ExitStack
from functools import cache as memoized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, GradientCheckpointingLayer, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple, is_peft_available

from nanochat.model import gpt
from nanochat.model.cache import KVCache
from nanochat.model.seeding import seeded

SPARE_SLOTS = 256
_UNSUPPORTED = {
    "inputs_embeds": "its layers look up the tokens themselves. Pass input_ids; for adapters, use LoRA",
    "past_key_values": "it has a cache of its own. Pass the `cache` that it returned",
    "output_attentions": "its attention kernel does not keep the weights. Leave that out",
}


class NanochatConfig(PretrainedConfig):
    """Its `gpt` holds the fields of ModelConfig."""

    model_type = "nanochat_on_spot"  # transformers' own `nanochat` is an earlier architecture
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012


# Under label smoothing, Trainer shifts the labels only for the classes in this table.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(NanochatConfig.model_type, "NanochatForCausalLM")
if is_peft_available():  # PEFT takes LoRA's default targets from this table
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS

    LORA_TARGETS.setdefault(NanochatConfig.model_type, ["q", "v"])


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


class NanochatPreTrainedModel(PreTrainedModel):
    config_class = NanochatConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _is_stateful = True  # the cache cannot be rolled back, as assisted decoding would need

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *others: Any, **named: Any) -> nn.Module:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise ValueError("A nanochat model's vocabulary is fixed. Use its own special tokens and chat template.")
        return self.get_input_embeddings()

    def _init_weights(self, module: nn.Module) -> None:
        """GPT draws its own."""


class NanochatModel(NanochatPreTrainedModel):
    """From tokens to the head's input."""

    def __init__(self, config: NanochatConfig) -> None:
        super().__init__(config)
        with seeded(config.model_seed):
            self.gpt = gpt.GPT(gpt.ModelConfig(**config.gpt))
        for tensor in self.gpt.head.parameters():  # trainers take each of its rows for a token
            tensor.data = tensor.data[: config.vocab_size].clone()
        for module in self.gpt.modules():
            _make_familiar(module)
        for block in self.gpt.blocks:
            _join(block, GradientCheckpointingLayer)
        self._no_split_modules = sorted({type(block).__name__ for block in self.gpt.blocks})
        first = {tensor: name for name, tensor in self.named_parameters()}
        every = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first[tensor] for name, tensor in every if name != first[tensor]}
        config.tie_word_embeddings = bool(self._tied_weights_keys)  # without it, loading would part them
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: GrowingCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Padding may be on either side. Without a mask, a text starts wherever `position_ids` start again."""
        for name, reason in _UNSUPPORTED.items():
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"A nanochat model takes no {name}, since {reason}.")
        if input_ids is None:
            raise ValueError("Pass input_ids.")
        if cache is None and attention_mask is not None and attention_mask.size(-1) > input_ids.size(1):
            raise ValueError("The mask has earlier tokens, so pass their `cache`. use_cache=True returns one.")
        self.gpt.dtype = self.dtype
        if self.training and torch.is_grad_enabled() and self.is_activation_checkpointing:
            if cache:
                raise ValueError("Checkpointing runs each layer twice, so it cannot go on from a cache. Turn it off.")
        elif use_cache and cache is None:
            cache = GrowingCache(len(input_ids), 0, input_ids.device)
        real = _real(input_ids, attention_mask)
        lengths = None if real.all() else real.sum(1)
        if cache and lengths is not None and not lengths.all():
            raise ValueError("Each row needs a token that is not padding.")

        # The model wants a row for each text, with padding last, where no real token sees it.
        rows, places = _layout(real, position_ids if attention_mask is None and not cache else None)
        tokens = input_ids.new_zeros(int(rows.max()) + 1, real.size(1) if cache else int(places.max()) + 1)
        tokens[rows[real], places[real]] = input_ids[real]
        passes = [torch.arange(len(tokens), device=tokens.device)]
        sizes = torch.full_like(passes[0], tokens.size(1))
        if len(tokens) > len(input_ids):  # packed: one long text must not pad all the short ones to its length
            sizes = torch.bincount(rows.flatten())
            classes = sizes.log2().ceil()
            passes = [passes[0][classes == each] for each in classes.unique()]
        states: list[Tensor] = []
        starts, done, outputs = torch.zeros_like(sizes), 0, []
        with ExitStack() as hooks:
            if self.config.output_hidden_states if output_hidden_states is None else output_hidden_states:
                for block in self.gpt.blocks:
                    hooks.enter_context(block.register_forward_pre_hook(lambda _, given: states.append(given[0])))
            for texts in passes:
                width = int(sizes[texts].max())
                last = self.gpt(tokens[texts, :width], cache, lengths)
                outputs.append([state.flatten(0, 1) for state in (*states, last)])
                states.clear()
                starts[texts] = done + width * torch.arange(len(texts), device=tokens.device)
                done += width * len(texts)
        every = tuple(torch.cat(parts)[starts[rows] + places] for parts in zip(*outputs, strict=True))
        return BaseModelOutputWithPast(
            last_hidden_state=every[-1], cache=cache, hidden_states=every if every[1:] else None
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.gpt.embedding

    def set_input_embeddings(self, module: nn.Module) -> None:
        self.gpt.embedding = module  # type: ignore[assignment]


class NanochatForCausalLM(NanochatPreTrainedModel, GenerationMixin):
    def __init__(self, config: NanochatConfig) -> None:
        super().__init__(config)
        self.model = NanochatModel(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: GrowingCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inner = self.model(input_ids, attention_mask, position_ids, cache, use_cache, return_dict=True, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.model.gpt.logits(inner.last_hidden_state[:, kept]), None
        if labels is not None and input_ids is not None:
            real = _real(input_ids, attention_mask)
            labels = labels.masked_fill(~real | (real.cumsum(1) == 1), -100)  # nothing predicts a first token
            loss = self.loss_function(logits.contiguous(), labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=inner.cache, hidden_states=inner.hidden_states)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: GrowingCache | None = None, **options: Any
    ) -> dict[str, Any]:
        unseen = (input_ids if attention_mask is None else attention_mask).size(1) - (cache.used if cache else 0)
        inputs = {"input_ids": input_ids[:, -unseen:], "attention_mask": attention_mask, "cache": cache}
        inputs |= {name: options[name] for name in ("output_hidden_states", *_UNSUPPORTED) if name in options}
        return inputs | {"use_cache": options.get("use_cache", True), "logits_to_keep": 1}

    def get_output_embeddings(self) -> nn.Module | None:
        """Trainers make logits from its weight and the config's soft cap. None where that would give other logits."""
        return self.model.gpt.head if self.config.plain_head else None

    def set_output_embeddings(self, module: nn.Module) -> None:
        self.model.gpt.head = module  # type: ignore[assignment]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _real(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError("attention_mask must be (rows, positions). To pack texts into a row, pass position_ids alone.")
    return (torch.ones_like(input_ids) if attention_mask is None else attention_mask[:, -input_ids.size(1) :]) != 0


def _layout(real: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's text, and its place there. Padding has that of the real token before it, or else of the first."""
    starts = torch.zeros_like(real)
    starts[:, 0] = True
    if position_ids is not None:
        starts[:, 1:] = position_ids.diff() != 1
    seen = real.cumsum(1)
    before = ((seen - real.long()) * starts).cummax(1).values
    return starts.flatten().cumsum(0).view_as(real) - 1, (seen - before - 1).clamp_min(0)


def _make_familiar(module: nn.Module) -> None:
    """Libraries know a layer by torch's class for it. It joins that class, and still computes as its source says."""
    for name, buffer in list(module.named_buffers(recurse=False)):  # transformers fills only the buffers that it loads
        module.register_buffer(name, buffer, persistent=True)
    twin: nn.Linear | nn.Embedding
    if isinstance(module, gpt.Linear):
        twin = nn.Linear(module.weight.size(1), module.weight.size(0), device="meta")
        if not hasattr(module, "bias"):
            module.register_parameter("bias", None)
    elif isinstance(module, getattr(gpt, "Embedding", ())):  # an edit may have put torch's own in its place
        twin = nn.Embedding.from_pretrained(module.get_parameter("weight").to("meta"))
    else:
        return
    for name in twin.__constants__:
        setattr(module, name, getattr(twin, name))
    _join(module, type(twin))


def _join(module: Any, theirs: Any) -> None:
    module.__class__ = _both(module.__class__, theirs)


@memoized
def _both(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {})
