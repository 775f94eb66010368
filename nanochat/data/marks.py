"""The side that an author gave to a file, by its name, or to a row, in a column named `split`."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from nanochat.data.files import File
from nanochat.data.holdout import TEST, TRAIN, VALIDATION
from nanochat.data.readers import TEXT, format_of
from nanochat.data.readers.columns import Records, TextColumn, plain
from nanochat.errors import UserError

_WORDS = {
    TRAIN: "train",
    TEST: "test|devtest|h[eo]ld ?out",
    VALIDATION: "val|valid|validation|dev|eval|evaluation",
}
_MARKS = {side: re.compile(rf"\b({words})(s|ing)?( ?(set|data|mini))?\b") for side, words in _WORDS.items()}

log = logging.getLogger(__name__)


def _side_named(name: str, anywhere: bool) -> int | None:
    words = " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return next((side for side, mark in _MARKS.items() if (mark.search if anywhere else mark.fullmatch)(words)), None)


def by_name(files: list[File], location: str) -> tuple[list[File], list[File]]:
    """Those for training and those for validation. If all have one side, the user has named that very split."""
    paths = [file.name.split("/") for file in files]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    is_split = any(_side_named(part, True) == TRAIN for path in paths for part in path[shared:])
    groups: dict[int, list[File]] = {TRAIN: [], VALIDATION: [], TEST: []}
    for file, (*folders, name) in zip(files, paths, strict=True):
        # Among notes, "blood test.md" is a title. It takes a table, or a file named "train", to make it a mark.
        anywhere = is_split or format_of(name) != TEXT
        marks = [_side_named(name if anywhere else name.partition(".")[0], anywhere)]
        marks += [_side_named(folder, anywhere) for folder in reversed(folders[shared:])]
        groups[next((side for side in marks if side is not None), TRAIN)].append(file)
    if files in groups.values():
        return files, []
    if not groups[TRAIN]:
        raise UserError(
            f"{location} has only validation and test files, so there is nothing to train on. Name one of them alone."
        )
    for side, what in ((VALIDATION, "validation"), (TEST, "test")):
        if groups[side]:
            log.info("Not trained on, since they are named as %s data: %s.", what, names_of(groups[side]))
    return groups[TRAIN], groups[VALIDATION]


def names_of(files: Sequence[File]) -> str:
    return ", ".join(file.name for file in files[:10]) + f" and {len(files) - 10:,} more" * (len(files) > 10)


def _is_split(column: str) -> bool:
    return "plit" in column.lower() and plain(column) == "split"  # the first test is for speed


def side_of(record: Any) -> int:
    for column, value in record.items() if isinstance(record, dict) else ():
        if _is_split(column) and isinstance(value, str):
            return _side_named(value, True) or TRAIN
    return TRAIN


class Latest:
    """The side of the record that a reader has last taken."""

    side = TRAIN

    def following(self, records: Records) -> Records:
        for place, record in records:
            self.side = side_of(record)
            yield place, record


class TextAndSplit(TextColumn):
    def to_read(self, schema: pa.Schema, name: str) -> list[str]:
        return list(dict.fromkeys([*super().to_read(schema, name), *filter(_is_split, schema.names)]))
