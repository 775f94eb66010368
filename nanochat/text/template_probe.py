"""A fixed conversation as the chat template spells it. Weights take any tokens, so this shows a change in it."""

from nanochat.text.conversation import Message, render_prompt
from nanochat.text.tokenizer import Tokenizer

_REPLY = [("text", " It is "), ("python", "1+1"), ("python_output", "2"), ("text", ".\n")]
CONVERSATION: list[Message] = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " One and one?\n"},
    {"role": "assistant", "content": [{"type": kind, "text": text} for kind, text in _REPLY]},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Thanks."},
]
UPSTREAMS = (
    "<|bos|><|user_start|>Be brief.\n\n One and one?\n<|user_end|>"
    "<|assistant_start|> It is <|python_start|>1+1<|python_end|><|output_start|>2<|output_end|>.\n<|assistant_end|>"
    "<|user_start|>Sure?<|user_end|><|assistant_start|>Yes.<|assistant_end|>"
    "<|user_start|>Thanks.<|user_end|><|assistant_start|>"
)


def template_probe(tokenizer: Tokenizer) -> str:
    return tokenizer.decode(render_prompt(tokenizer, CONVERSATION))
