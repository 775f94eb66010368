"""`nanochat.load`. Unlike a command, it leaves torch's settings and the allocator as the notebook has them."""

from typing import Any

import torch

from nanochat.chat.engine import Engine, sampling_of
from nanochat.checkpoint import Checkpoint
from nanochat.config import Execution
from nanochat.device.runtime import choose_runtime
from nanochat.loading import engine_on, from_newest_whole, locate, model_source, stored_model
from nanochat.model.attention import sdpa
from nanochat.store.bundle import bundle
from nanochat.store.source import own_source
from nanochat.text.conversation import Message


class Model:
    """`generate` and `chat` take max_tokens (512), temperature (0.6; 0 is greedy), top_k (50), top_p and seed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(self, prompt: str, **sampling: Any) -> str:
        """The text that follows the prompt."""
        return "".join(self._engine.complete(prompt, sampling_of(sampling)))

    def chat(self, messages: list[Message], **sampling: Any) -> str:
        """The reply to messages such as [{"role": "user", "content": "Hello"}]."""
        return "".join(self._engine.chat(messages, sampling_of(sampling)))

    @torch.no_grad()
    def score(self, text: str, prompt: str = "") -> float:
        """The natural logarithm of the probability that the text follows the prompt, or begins a document."""
        engine, model = self._engine, self._engine.model
        given, scored = [engine.tokenizer.bos, *engine.encode(prompt.removeprefix("<|bos|>"))], engine.encode(text)
        if (count := len(given) - 1 + len(scored)) > (context := model.config.context):
            raise ValueError(f"these {count} tokens overflow the model's context of {context}; score them in parts")
        if not scored:
            return 0.0
        hidden = model(torch.tensor([given + scored[:-1]], device=model.device))[0, -len(scored) :]
        return float(model.logits(hidden).log_softmax(-1)[range(len(scored)), scored].sum())

    def __repr__(self) -> str:
        engine = self._engine
        return f"<nanochat {'chat' if engine.is_chat_model else 'base'} model {engine.name} on {engine.model.device}>"


def load(name: str, store: str | None, stored_code: bool, mix_code: bool) -> Model:
    execution = Execution(store=store, stored_code=stored_code, mix_code=mix_code)
    runtime = choose_runtime(execution, 0)
    if not stored_code:
        return Model(engine_on(runtime, name, execution))
    run, _ = locate(name, execution.store)

    def with_stored_code(source: Checkpoint) -> Model:
        """The run's model and chat template under today's engine, as a package of its own beside this one."""
        meta, tokenizer = source.meta(), source.tokenizer()
        with bundle({**own_source(), **model_source(run, source)}, Engine.__module__).imported() as stored:
            model = stored_model(stored.__package__, source).place(runtime.device, runtime.dtype, sdpa)
            return Model(stored.Engine(meta["run"], model.for_inference(), tokenizer, meta.get("chat", False)))

    return from_newest_whole(name, execution.store, with_stored_code)[1]
