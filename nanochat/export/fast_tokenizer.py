"""Our tokenizer and the form of a conversation, as the files of a transformers tokenizer."""

import json
import re
from itertools import pairwise

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from nanochat.store.storage import json_bytes
from nanochat.text.tokenizer import BREAK, Tokenizer

# Collators leave the pad token out of the loss, so it is one that the model never has to write.
PAD = "<|output_end|>"
TEMPLATE_FILE = "chat_template.jinja"
# `text/conversation.py` in Jinja. A `generation` block marks what fine-tuning trains on.
_TEMPLATE = """\
{%- macro plain(text) -%}
  {%- set escaped = namespace(text=text) -%}
  {%- for name in NAMES -%}
    {%- set escaped.text = escaped.text.replace(name, '<' + BREAK + name[1:]) -%}
  {%- endfor -%}
  {{- escaped.text -}}
{%- endmacro -%}
{%- if messages[0].role == 'assistant' -%}
  {{- raise_exception('Turns must alternate from user to assistant, after any system message.') -}}
{%- endif -%}
{{- '<|bos|>' -}}
{%- for turn in messages -%}
  {%- set is_reply = turn.role == 'assistant' -%}
  {%- set opens = loop.first or (loop.previtem.role == 'assistant') != is_reply -%}
  {%- set closes = loop.last or (loop.nextitem.role == 'assistant') != is_reply -%}
  {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
  {%- if turn.role in ('system', 'developer', 'user') -%}
    {{- ('<|user_start|>' if opens else '') + plain(parts | map(attribute='text') | join) -}}
    {{- '<|user_end|>' if closes else '\\n\\n' -}}
  {%- elif is_reply -%}
    {{- '<|assistant_start|>' if opens else '' -}}
    {%- for part in parts + [{'type': 'end'}] -%}
      {%- if part.type == 'end' -%}
        {%- set text = '<|assistant_end|>' if closes else '\\n\\n' -%}
      {%- elif part.type == 'python' -%}
        {%- set text = '<|python_start|>' + plain(part.text) + '<|python_end|>' -%}
      {%- elif part.type == 'python_output' -%}
        {%- set text = '<|output_start|>' + plain(part.text) + '<|output_end|>' -%}
      {%- else -%}
        {%- set text = plain(part.text) -%}
      {%- endif -%}
      {%- if text and part.type != 'python_output' and turn.weight != 0 -%}
        {%- generation -%}{{- text -}}{%- endgeneration -%}
      {%- else -%}
        {{- text -}}
      {%- endif -%}
    {%- endfor -%}
  {%- else -%}
    {{- raise_exception('A role must be system, user or assistant.') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|assistant_start|>' -}}{%- endif -%}
"""


def tokenizer_files(ours: Tokenizer, context: int, is_chat_model: bool) -> dict[str, bytes]:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|assistant_end|>" if is_chat_model else "<|bos|>",
        "pad_token": PAD,
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    template = _TEMPLATE.replace("NAMES", json.dumps(list(ours.special))).replace("BREAK", json.dumps(BREAK))
    return {
        "tokenizer.json": _converted(ours).to_str().encode(),
        "tokenizer_config.json": json_bytes(config),
        TEMPLATE_FILE: template.encode(),
    }


def tokenizer_from(data: bytes) -> Tokenizer:
    """Ours again, from a tokenizer.json."""
    stored, byte_of = json.loads(data), {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = stored["model"]["vocab"]
    tokens = [bytes(byte_of[letter] for letter in token) for token in sorted(vocabulary, key=vocabulary.get)]
    pattern = stored["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    return Tokenizer(tokens, pattern, [added["content"] for added in stored["added_tokens"]])


def _converted(ours: Tokenizer) -> tokenizers.Tokenizer:
    letters, ranks = bytes_to_unicode(), {token: rank for rank, token in enumerate(ours.tokens)}
    spelled = {token: "".join(letters[byte] for byte in token) for token in ours.tokens}
    merges = [(spelled[pair[0]], spelled[pair[1]]) for token in ours.tokens if len(pair := _halves(token, ranks)) == 2]
    vocabulary = {spelled[token]: rank for token, rank in ranks.items()}

    fast = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    fast.add_special_tokens([tokenizers.AddedToken(name, normalized=False, special=True) for name in ours.special])
    endings = "|".join(re.escape(name[1:]) for name in ours.special)
    fast.normalizer = normalizers.Replace(tokenizers.Regex(f"(?<=<){BREAK}(?={endings})"), "")
    fast.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(ours.pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    fast.post_processor = processors.TemplateProcessing("<|bos|> $A", "<|bos|> $A <|bos|> $B", [("<|bos|>", ours.bos)])
    fast.decoder = decoders.ByteLevel()
    return fast


def _halves(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two parts that tiktoken joins to make it, which are the same in any text. tiktoken stores no merges."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        joins = [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]
        if not joins:
            break
        _, at = min(joins)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
