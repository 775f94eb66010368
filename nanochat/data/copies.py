"""Finds the text that two sets share, however it was cut into documents, wrapped or capitalized.

A text is known by the hash of its whole, of each line, and of windows whose places follow from their content
(Manber, 1994), so that a copy has the same windows wherever it stands.
"""

import hashlib
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

WINDOW = 48  # bytes, not counting white space
DENSE, SPARSE = 32, 256  # bytes from one window to the next, on average
IN_A_ROW = {DENSE: 6, SPARSE: 2}  # so many windows are a copy, and fewer a phrase
COMMON = 4  # a window that the validation text has so often is boilerplate
DRAFT = 64  # windows; but if a text has so many of those, and they are most of it, it is one of many drafts
LINE_BYTES = range(20, 400)  # a shorter line may be anyone's, and a longer one has windows enough

_BATCH_CHARS = 2**18
_SPACE = string.whitespace.encode()
_FACTORS = np.frombuffer(hashlib.sha512().digest(), "<u8")[: WINDOW // 8] | np.uint64(1)


def _bare(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, _SPACE).lower()


def _key(bare: bytes) -> int:
    return int.from_bytes(hashlib.sha256(bare).digest()[:8])


def key_of(text: str) -> int:
    """The same for copies that differ only in the spacing and case of ASCII."""
    return _key(_bare(text))


class RunningKey:
    """The same, of a text that comes in parts."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def after(self, text: str) -> int:
        self._digest.update(_bare(text))
        return int.from_bytes(self._digest.digest()[:8])


def among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which of the keys are in `known`, which is sorted."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return np.asarray(known.take(np.searchsorted(known, keys), mode="clip") == keys)


class _Marks(NamedTuple):
    """Stretches of a batch's texts, in order."""

    keys: np.ndarray
    owners: np.ndarray  # the number of each one's text
    starts: np.ndarray  # within that text, once it is bare
    ends: np.ndarray


class _Batch:
    """Some texts, hashed together, since one at a time would take many times as long."""

    def __init__(self, texts: list[str], spacing: int) -> None:
        self.texts, self.bare = texts, (bare := [_bare(text) for text in texts])
        self.sizes = np.array([len(each) for each in bare])
        self.wholes = np.fromiter(map(_key, bare), np.uint64)
        self.windows = self._windows(b"".join(bare), spacing)
        self.window_counts = np.bincount(self.windows.owners, minlength=len(texts))

    def _windows(self, data: bytes, spacing: int) -> _Marks:
        words = np.ndarray(len(data), "<u8", data + bytes(8), strides=1)  # the eight bytes at each place
        starts, ends = np.flatnonzero(words * _FACTORS[0] < 2**64 // spacing), np.cumsum(self.sizes)
        owners = np.searchsorted(ends, starts, "right")
        fits = starts + WINDOW <= ends[owners]
        starts, owners = starts[fits], owners[fits]
        content = words[starts[:, None] + np.arange(0, WINDOW, 8)]
        starts -= (ends - self.sizes)[owners]
        return _Marks((content ^ content >> np.uint64(32)) @ _FACTORS, owners, starts, starts + WINDOW)

    def lines(self, wanted: set[int] | None = None) -> _Marks:
        """`wanted` has `hash` of the bare lines that matter, which spares most of the work."""
        keys, places = [], []
        for owner, text in enumerate(self.texts):
            lines = text.encode(errors="replace").translate(None, b" \t\r\v\f").lower().split(b"\n")
            if len(lines) > 1 and (wanted is None or not wanted.isdisjoint(map(hash, lines))):
                for line, end in zip(lines, accumulate(map(len, lines)), strict=True):
                    if len(line) in LINE_BYTES:
                        keys.append(_key(line))
                        places.append((owner, end - len(line), end))
        return _Marks(np.array(keys, np.uint64), *np.array(places, int).reshape(-1, 3).T)


def _batches(texts: Iterable[str], spacing: int) -> Iterator[_Batch]:
    waiting, chars = [], 0
    for text in texts:
        waiting.append(text)
        if (chars := chars + len(text)) > _BATCH_CHARS:
            yield _Batch(waiting, spacing)
            waiting, chars = [], 0
    if waiting:
        yield _Batch(waiting, spacing)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *arrays])


def sparse_keys(texts: Iterable[str]) -> np.ndarray:
    """Few enough to be kept for a whole training text."""
    return _joined([keys for batch in _batches(texts, SPARSE) for keys in (batch.wholes, batch.windows.keys)])


@dataclass(frozen=True)
class Known:
    """Text that is to be cut out of other text. Keys are sorted."""

    spacing: int
    wholes: np.ndarray
    lines: np.ndarray
    windows: np.ndarray
    in_a_row: np.ndarray  # for each window, how many make a copy: fewer where they are all that its text has
    short: set[int] | None = None  # as `_Batch.lines` wants them

    @classmethod
    def held_out(cls, texts: Iterable[str]) -> "Known":
        seen, lines, windows = set[int](), [], []
        short, counts = set[int](), [np.empty(0, int)]
        for batch in _batches(texts, DENSE):
            is_new = np.zeros(len(batch.texts), bool)  # a text's own copies do not make it boilerplate
            for number, key in enumerate(batch.wholes.tolist()):
                is_new[number] = key not in seen
                seen.add(key)
            lines.append(batch.lines().keys)
            short.update(hash(bare) for bare in batch.bare if len(bare) in LINE_BYTES)
            windows.append(batch.windows.keys[is_new[batch.windows.owners]])
            counts.append(batch.window_counts[is_new])
        sizes, wholes = np.concatenate(counts), np.sort(np.fromiter(seen, np.uint64))
        keys, first, which, times = np.unique_all(_joined(windows))
        owners, is_copy = np.repeat(np.arange(len(sizes)), sizes), times < COMMON
        common = np.bincount(owners, ~is_copy[which], len(sizes))
        is_copy[which[(common > np.maximum(DRAFT, sizes / 2))[owners]]] = True
        in_a_row = np.minimum(sizes, IN_A_ROW[DENSE]).astype(np.uint8)[owners[first[is_copy]]]
        return cls(DENSE, wholes, np.unique(_joined(lines)), keys[is_copy], in_a_row, short)

    @classmethod
    def whole(cls, texts: Iterable[str]) -> "Known":
        """Only a text that is all of one of these is a copy."""
        keys = np.unique(np.fromiter(map(key_of, texts), np.uint64))
        return cls(SPARSE, keys, keys[:0], keys[:0], keys[:0], set())

    @classmethod
    def trained_on(cls, keys: np.ndarray) -> "Known":
        """From `sparse_keys`, sorted."""
        return cls(SPARSE, keys, keys[:0], keys, np.broadcast_to(IN_A_ROW[SPARSE], len(keys)))

    def remains(self, texts: Iterable[str]) -> Iterator[list[str]]:
        """For each text, the pieces of it that are no copy: most often, the text itself."""
        for batch in _batches(texts, self.spacing):
            is_copy = among(batch.wholes, self.wholes) | among(batch.wholes, self.lines)
            spans = dict[int, list[tuple[int, int]]]()
            for owner, start, end in self._copied(batch):
                spans.setdefault(owner, []).append((start, end))
            for owner, text in enumerate(batch.texts):
                yield [] if is_copy[owner] else _outside(text, spans[owner]) if owner in spans else [text]

    def _copied(self, batch: _Batch) -> Iterator[tuple[int, int, int]]:
        lines, (keys, owners, starts, ends) = batch.lines(self.short), batch.windows
        for at in np.flatnonzero(among(lines.keys, self.wholes)):
            yield lines.owners[at], lines.starts[at], lines.ends[at]
        found = np.flatnonzero(among(keys, self.windows))
        breaks = np.flatnonzero((np.diff(found) > 1) | (np.diff(owners[found]) > 0)) + 1
        for run in np.split(found, breaks) if len(found) else ():
            owner, before, after = owners[run[0]], run[0] - 1, run[-1] + 1
            enough = self.in_a_row[np.searchsorted(self.windows, keys[run])].min()
            if len(run) >= min(enough, batch.window_counts[owner]):
                # The copy may reach as far as the windows on either side, which are known to differ.
                start = starts[before] if before >= 0 and owners[before] == owner else 0
                end = ends[after] if after < len(owners) and owners[after] == owner else batch.sizes[owner]
                yield owner, start, end


def _outside(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """The spans count the bytes of the bare text."""
    data = text.encode(errors="replace")
    places = np.append(np.flatnonzero(~np.isin(np.frombuffer(data, np.uint8), list(_SPACE))), len(data))
    pieces, done = [], 0
    for start, end in sorted(spans):
        pieces.append(data[done : places[start]])
        done = max(done, places[end])
    pieces.append(data[done:])
    decoded = (piece.decode(errors="ignore").strip("\n") for piece in pieces)  # a cut may halve a letter
    return [piece for piece in decoded if piece.strip()]
