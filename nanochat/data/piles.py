"""The working copy of a user's text. Passages are dealt into piles like cards, so each pile samples the whole text,
and a shuffle needs only one of them in memory.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from nanochat.data.copies import Known
from nanochat.data.readers.tables import GROUP_DOCUMENTS

PILES = 256  # for each split
TRAIN, VALIDATION = "train", "validation"
_END = b"\xff"  # of a passage; UTF-8 never has this byte
_FLUSH_BYTES = 2**23


def deal(folder: Path, passages: Iterable[tuple[str, str]], report: Callable[[int], None]) -> dict[str, int]:
    """Each passage comes after its split. Returns the splits' sizes, and reports the training bytes on the way."""
    counts = {split: Counter(passages=0, bytes=0, chars=0) for split in (TRAIN, VALIDATION)}
    waiting, waiting_bytes = defaultdict[str, bytearray](bytearray), 0

    def flush() -> None:
        while waiting:
            pile, data = waiting.popitem()
            with (folder / pile).open("ab") as file:
                file.write(data)

    for split, text in passages:
        data, count = text.encode(), counts[split]
        waiting[f"{split}-{count['passages'] % PILES:03d}"] += data + _END
        count["passages"] += 1
        count["bytes"] += len(data)
        count["chars"] += len(text)
        if (waiting_bytes := waiting_bytes + len(data)) > _FLUSH_BYTES:
            flush()
            waiting_bytes = 0
            report(counts[TRAIN]["bytes"])
    flush()
    return {f"{split}_{name}": value for split, count in counts.items() for name, value in count.items()}


def shuffled(folder: Path, split: str, dealt: int, epoch: int = 0) -> Iterator[list[str]]:
    """In another order each epoch, and in the same whatever the run's seed. `dealt` counts the split's passages."""
    order = np.random.RandomState(epoch)  # the one generator whose stream numpy never changes
    for pile in order.permutation(min(dealt, PILES)):
        texts = texts_in(folder / f"{split}-{pile:03d}")
        indices = order.permutation(len(texts)).tolist()
        for start in range(0, len(texts), GROUP_DOCUMENTS):
            yield [texts[index] for index in indices[start : start + GROUP_DOCUMENTS]]


def cut_out(folder: Path, held: Known) -> dict[str, int]:
    """Take from the training piles whatever the validation text has too. Returns their new sizes."""
    sizes = Counter(train_bytes=0, train_chars=0, copies=0, passages_gained=0)
    for pile in folder.glob(f"{TRAIN}-*"):
        remains = list(held.remains(texts := texts_in(pile)))
        if (kept := list(chain.from_iterable(remains))) != texts:
            pile.write_bytes(b"".join(text.encode() + _END for text in kept))
        sizes["train_bytes"] += pile.stat().st_size - len(kept) * len(_END)
        sizes["train_chars"] += sum(map(len, kept))
        sizes["copies"] += sum(pieces != [text] for pieces, text in zip(remains, texts, strict=True))
        sizes["passages_gained"] += len(kept) - len(texts)
    return dict(sizes)


def texts_in(pile: Path) -> list[str]:
    return [text.decode() for text in pile.read_bytes().split(_END)[:-1]]
