"""Best-fit packing of documents into rows that each start with BOS."""

import itertools
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nanochat.config import usable_cores
from nanochat.errors import UserError
from nanochat.tokenizer import Encoder

BUFFER_DOCUMENTS = 1000


class Document(NamedTuple):
    tokens: np.ndarray  # BOS first; may stop after one row's worth
    length: int  # of the whole document
    repeated: bool = False  # it arrived on a later pass over the text


class Row(NamedTuple):
    tokens: np.ndarray
    documents: list[Document]


def pack_crop(groups: Iterator[list[Document]], row_length: int) -> Iterator[Row]:
    """Place the longest document that fits; if none does, crop the shortest. `groups` must never end."""
    lengths: list[int] = []  # sorted, with ties in order of arrival
    waiting: list[Document] = []
    while True:
        placed, room = [], row_length
        while room > 0:
            while len(waiting) < BUFFER_DOCUMENTS:
                for document in next(groups):
                    index = bisect_right(lengths, document.length)
                    lengths.insert(index, document.length)
                    waiting.insert(index, document)
            fitting = bisect_right(lengths, room)
            index = bisect_left(lengths, lengths[fitting - 1]) if fitting else 0
            room -= lengths.pop(index)
            placed.append(waiting.pop(index))
        yield Row(np.concatenate([document.tokens for document in placed])[:row_length], placed)


def tokenize_forever(
    read_groups: Callable[[], Iterable[list[str]]], tokenizer: Encoder, row_length: int
) -> Generator[list[Document], None, None]:
    """Groups in order, pass after pass, tokenized a little ahead on every core."""
    bos = np.array([tokenizer.bos], dtype=np.uint32)
    thread = threading.local()

    def tokenize(texts: list[str], repeated: bool) -> list[Document]:
        if not hasattr(thread, "tokenizer"):
            thread.tokenizer = tokenizer.copy()
        encoded = map(thread.tokenizer.encode_to_array, texts)
        return [Document(np.concatenate([bos, ids[: row_length - 1]]), len(ids) + 1, repeated) for ids in encoded]

    cores = usable_cores()
    pool = ThreadPoolExecutor(cores)
    ahead: deque[Future[list[Document]]] = deque()
    try:
        for epoch in itertools.count():
            documents = 0
            for texts in read_groups():
                documents += len(texts)
                ahead.append(pool.submit(tokenize, texts, epoch > 0))
                if len(ahead) > 2 * cores:
                    yield ahead.popleft().result()
            if not documents:
                raise UserError("The data has no documents. Check --data.")
    finally:
        pool.shutdown(cancel_futures=True)
