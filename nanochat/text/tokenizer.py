"""Byte-level BPE: trained with rustbpe, run with tiktoken, stored as JSON."""

import hashlib
import importlib.util
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import tiktoken

from nanochat.errors import UserError, not_installed, require_format

FORMAT = 1
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
# Splits the same, 1.6 times as fast: the group needs no backtracking, so one automaton tries all of it.
_FAST_SPLIT_PATTERN = (
    r"(?:'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n])|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = (
    "<|bos|>",
    "<|user_start|>",
    "<|user_end|>",
    "<|assistant_start|>",
    "<|assistant_end|>",
    "<|python_start|>",
    "<|python_end|>",
    "<|output_start|>",
    "<|output_end|>",
)
# transformers finds special tokens in a rendered conversation by their spelling. So that a message which spells one
# stays text, the export's template breaks the spelling with these noncharacters, which are taken out again later.
BREAK = "\ufdd0\ufdd1\ufdd0"
TRAINING_CHARS = 2_000_000_000
TRAINING_CHARS_PER_DOCUMENT = 10_000


def require_trainer() -> None:
    if not importlib.util.find_spec("rustbpe"):
        raise not_installed("rustbpe")


class Encoder(Protocol):
    """What packing and evaluation need of a tokenizer, ours or another model's."""

    bos: int
    vocab_size: int

    @property
    def sha256(self) -> str: ...

    def copy(self) -> "Encoder": ...

    def encode(self, text: str) -> list[int]: ...

    def encode_to_array(self, text: str) -> np.ndarray: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_bytes(self) -> np.ndarray: ...


class Tokenizer:
    def __init__(
        self, tokens: Sequence[bytes], pattern: str = SPLIT_PATTERN, special_tokens: Sequence[str] = SPECIAL_TOKENS
    ) -> None:
        self.tokens, self.pattern = list(tokens), pattern
        self.special = {name: len(tokens) + index for index, name in enumerate(special_tokens)}
        self.bos = self.special["<|bos|>"]
        self.vocab_size = len(tokens) + len(special_tokens)
        ranks = {token: rank for rank, token in enumerate(tokens)}
        split = _FAST_SPLIT_PATTERN if pattern == SPLIT_PATTERN else pattern
        self._encoding = tiktoken.Encoding(
            "nanochat", pat_str=split, mergeable_ranks=ranks, special_tokens=self.special
        )

    def copy(self) -> "Tokenizer":
        """For another thread: threads that share one contend for its regex."""
        return Tokenizer(self.tokens, self.pattern, list(self.special))

    @classmethod
    def train(cls, documents: Iterable[str], vocab_size: int) -> "Tokenizer":
        import rustbpe

        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(_training_text(documents), vocab_size - len(SPECIAL_TOKENS), pattern=SPLIT_PATTERN)
        tokenizer = cls([bytes(token) for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])])
        if tokenizer.vocab_size < vocab_size:
            raise UserError(
                f"The training text yields {tokenizer.vocab_size} tokens, short of --vocab-size {vocab_size}. "
                f"Add text, or use --vocab-size {tokenizer.vocab_size} or less."
            )
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Without BOS. Text that spells a special token is ordinary text."""
        return self._encoding.encode_ordinary(text)

    def encode_to_array(self, text: str) -> np.ndarray:
        """As `encode`, but no Python integers are built, so that threads scale."""
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError as error:
            raise UserError(
                f"The document that begins {text[:60]!r} cannot be tokenized ({error}). The limit on a run of "
                "white space is about a million characters: remove the document, or shorten the run."
            ) from error

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids)

    def token_bytes(self) -> np.ndarray:
        """Raw bytes per token id; none for special tokens. A token may hold part of a character."""
        return np.array([len(token) for token in self.tokens] + [0] * len(self.special), dtype=np.int64)

    @cached_property
    def sha256(self) -> str:
        identity = "\n".join([self.pattern, *self.special, *(token.hex() for token in self.tokens)])
        return hashlib.sha256(identity.encode()).hexdigest()

    def to_json(self) -> bytes:
        tokens = [token.hex() for token in self.tokens]
        stored = {"format": FORMAT, "pattern": self.pattern, "special_tokens": list(self.special), "tokens": tokens}
        return json.dumps(stored).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Tokenizer":
        stored = json.loads(data)
        require_format(stored["format"], FORMAT, "The tokenizer")
        return cls([bytes.fromhex(token) for token in stored["tokens"]], stored["pattern"], stored["special_tokens"])


def _training_text(documents: Iterable[str]) -> Iterator[str]:
    chars = 0
    for document in documents:
        text = document[:TRAINING_CHARS_PER_DOCUMENT]
        yield text
        chars += len(text)
        if chars > TRAINING_CHARS:
            return
