"""Best-fit packing of documents into rows that each start with BOS."""

import itertools
import threading
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from nanochat.config import usable_cores
from nanochat.errors import UserError
from nanochat.text.tokenizer import Encoder

BUFFER_DOCUMENTS = 1000
SHUFFLE_TOKENS = 2**22

E = TypeVar("E", bound=Encoder)
A = TypeVar("A")
B = TypeVar("B")


class Document(NamedTuple):
    tokens: np.ndarray  # BOS first; for cropping, it may stop after one row's worth
    length: int  # of the whole document
    epoch: int = 0  # the pass over the text that it came from
    number: int | None = None  # shared by the parts of a document that was divided


class Row(NamedTuple):
    tokens: np.ndarray
    documents: list[Document]


_length = attrgetter("length")


def _take_best_fit(waiting: list[Document], room: int) -> Document:
    """The longest that fits, or else the shortest. `waiting` is sorted by length, with ties in order of arrival."""
    fitting = bisect_right(waiting, room, key=_length)
    return waiting.pop(bisect_left(waiting, waiting[fitting - 1].length, key=_length) if fitting else 0)


def pack_crop(groups: Iterator[list[Document]], row_length: int) -> Iterator[Row]:
    """What does not fit in its row is dropped. `groups` must never end."""
    waiting = list[Document]()
    while True:
        placed, room = [], row_length
        while room > 0:
            while len(waiting) < BUFFER_DOCUMENTS:
                for document in next(groups):
                    insort(waiting, document, key=_length)
            placed.append(_take_best_fit(waiting, room))
            room -= placed[-1].length
        yield Row(np.concatenate([document.tokens for document in placed])[:row_length], placed)


def pack_keep(groups: Iterator[list[Document]], row_length: int) -> Iterator[Row]:
    """What does not fit goes on in another row, after a BOS of its own. An epoch is used up before the next begins.

    If `groups` ends, the last row is filled with BOS, which no score counts.
    """
    numbered = (each._replace(number=number) for number, each in enumerate(itertools.chain.from_iterable(groups)))
    arriving = (part for document in numbered for part in _row_sized(document, row_length))
    waiting, upcoming, epoch = list[Document](), next(arriving, None), 0
    while waiting or upcoming:
        placed, room = [], row_length
        while room and (waiting or upcoming):
            while upcoming and len(waiting) < BUFFER_DOCUMENTS and (upcoming.epoch == epoch or not waiting):
                insort(waiting, upcoming, key=_length)
                epoch, upcoming = upcoming.epoch, next(arriving, None)
            if (document := _take_best_fit(waiting, room)).length > room:
                insort(waiting, _continuation(document, room, document.length), key=_length)
                document = document._replace(tokens=document.tokens[:room], length=room)
            placed.append(document)
            room -= document.length
        filler = placed[0].tokens[:1].repeat(room)
        yield Row(np.concatenate([*(document.tokens for document in placed), filler]), placed)


def shuffled(rows: Iterator[Row], row_length: int) -> Iterator[Row]:
    """Within stretches of an epoch. Otherwise a long document would fill whole batches, and short ones come last."""
    for epoch, of_epoch in itertools.groupby(rows, lambda row: row.documents[0].epoch):
        order = np.random.RandomState(epoch)
        while stretch := list(itertools.islice(of_epoch, SHUFFLE_TOKENS // row_length)):
            yield from (stretch[index] for index in order.permutation(len(stretch)))


class Seen:
    """Tells a document's first part from its others, in a byte for each document."""

    def __init__(self) -> None:
        self._seen = bytearray()

    def is_new(self, document: Document) -> bool:
        if (number := document.number) is None:
            return True
        self._seen.extend(bytes(max(number + 1 - len(self._seen), 0)))
        was_seen, self._seen[number] = self._seen[number], True
        return not was_seen


def _row_sized(document: Document, row_length: int) -> Iterator[Document]:
    if document.length <= row_length:
        yield document
        return
    yield document._replace(tokens=document.tokens[:row_length].copy(), length=row_length)
    for start in range(row_length, document.length, row_length - 1):
        yield _continuation(document, start, start + row_length - 1)


def _continuation(document: Document, start: int, end: int) -> Document:
    tokens = np.concatenate([document.tokens[:1], document.tokens[start:end]])
    return document._replace(tokens=tokens, length=len(tokens))


def tokenize(
    groups_of: Callable[[int], Iterable[list[str]]], tokenizer: Encoder, epochs: int | None, most_tokens: int | None
) -> Generator[list[Document], None, None]:
    """Each epoch's groups in order. Without `epochs` it never ends."""
    bos = np.array([tokenizer.bos], dtype=np.uint32)

    def groups() -> Iterator[tuple[list[str], int]]:
        for epoch in itertools.islice(itertools.count(), epochs):
            documents = 0
            for texts in groups_of(epoch):
                documents += len(texts)
                yield texts, epoch
            if not documents:
                raise UserError("The data has no documents. Check --data.")

    def encode(own: Encoder, group: tuple[list[str], int]) -> list[Document]:
        encoded = map(own.encode_to_array, group[0])
        return [Document(np.concatenate([bos, ids[:most_tokens]]), len(ids) + 1, group[1]) for ids in encoded]

    return on_all_cores(encode, tokenizer, groups())


def on_all_cores(work: Callable[[E, A], B], tokenizer: E, groups: Iterable[A]) -> Generator[B, None, None]:
    """The results in order, worked out a little ahead by threads that each have their own tokenizer."""
    thread = threading.local()

    def in_thread(group: A) -> B:
        if not hasattr(thread, "tokenizer"):
            thread.tokenizer = tokenizer.copy()
        return work(thread.tokenizer, group)

    cores = usable_cores()
    pool, ahead = ThreadPoolExecutor(cores), deque[Future[B]]()
    try:
        for group in groups:
            ahead.append(pool.submit(in_thread, group))
            if len(ahead) > 2 * cores:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
    finally:
        pool.shutdown(cancel_futures=True)
