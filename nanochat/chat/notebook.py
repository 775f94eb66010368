"""What `nanochat.load` returns. Its three methods are public, so they keep working from release to release."""

from typing import Any

from nanochat.chat.engine import Engine, sampling_of
from nanochat.evals.core.prompts import Candidate
from nanochat.evals.core.scorer import score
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

    def score(self, text: str, prompt: str = "") -> float:
        """The natural logarithm of the probability that the text follows the prompt, or begins a document."""
        engine, context = self._engine, self._engine.model.config.context
        given, scored = [engine.tokenizer.bos, *engine.encode(prompt.removeprefix("<|bos|>"))], engine.encode(text)
        if (count := len(given) - 1 + len(scored)) > context:
            raise ValueError(f"these {count} tokens overflow the model's context of {context}; score them in parts")
        ((result,),) = score(self._engine.model, [[Candidate(given + scored, len(given))]])
        return -result.mean_loss * len(scored) if scored else 0.0

    def __repr__(self) -> str:
        engine = self._engine
        return f"<nanochat {'chat' if engine.is_chat_model else 'base'} model {engine.name} on {engine.model.device}>"
