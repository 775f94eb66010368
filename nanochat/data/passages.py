"""Documents cut into passages of bounded size, which are what is shuffled and compared."""

from collections.abc import Iterable, Iterator
from itertools import chain

from nanochat.data.copies import Known

PASSAGE_CHARS = 2**16

Text = str | Iterator[str]  # a document, whole or in chunks; a null one is empty


def passages(document: Text) -> Iterator[str]:
    """The document less any empty lines at its ends, in parts of bounded size. A blank one has none."""
    if isinstance(document, str):
        document = iter([document.replace("\r\n", "\n").replace("\r", "\n") if "\r" in document else document])
    rest, start = "", 0
    for chunk in document:
        rest = rest[start:] + chunk if rest else chunk.lstrip("\n")
        start = 0
        while len(rest) - start > PASSAGE_CHARS:
            end = break_before(rest, start + PASSAGE_CHARS, PASSAGE_CHARS // 2)
            yield rest[start:end]
            start = end
    if (last := rest[start:].rstrip("\n")) and not last.isspace():
        yield last


def break_before(text: str, end: int, within: int) -> int:
    """Between paragraphs, lines or words if it can be. A space belongs to the token that follows it."""
    for mark in ("\n\n", "\n", " "):
        if (position := text.rfind(mark, end - within, end)) >= 0:
            return position + len(mark.strip(" "))
    return end


def passages_in(groups: Iterable[list[str]]) -> Iterator[str]:
    """A shard's documents are not yet cut, and must be known by the same keys as a file's."""
    return (passage for group in groups for text in group for passage in passages(text))


def without(known: Known, texts: list[str]) -> list[str]:
    """What remains of documents of any length. One that loses nothing stays as it is."""
    cut = [list(passages(text)) for text in texts]
    remains, kept = known.remains(chain.from_iterable(cut)), []
    for text, own in zip(texts, cut, strict=True):
        pieces = [piece for _ in own for piece in next(remains)]
        kept += [text] if pieces == own else pieces
    return kept
