"""What an author says of a file or a row: that it is for validation or test, or that it is rejected."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nanochat.data.files import File, some_of
from nanochat.data.holdout import TEST, TRAIN, VALIDATION
from nanochat.data.readers import TEXT, format_of
from nanochat.data.readers.columns import REJECTING, SPLIT, plain
from nanochat.errors import UserError

_WORDS = {
    TRAIN: "train",
    TEST: "test|devtest|h[eo]ld ?out",
    VALIDATION: "val|valid|validation|dev|eval|evaluation",
}
_MARKS = {side: re.compile(rf"\b({words})(s|ing)?( ?(set|data|mini))?\b") for side, words in _WORDS.items()}

log = logging.getLogger(__name__)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _side_named(name: str, anywhere: bool) -> int | None:
    words = _words(re.sub(r"\d", " ", name if anywhere else name.partition(".")[0]))
    return next((side for side, mark in _MARKS.items() if (mark.search if anywhere else mark.fullmatch)(words)), None)


def _is_a_split(names: set[str]) -> bool:
    """Among notes, "blood test.md" is a title. Beside `train.txt`, or among names that mostly have marks, it is one."""
    sides = {name: _side_named(name, True) for name in names}
    bare = {_words(_MARKS[side].sub("", _words(name))) for name, side in sides.items() if side is not None}
    marks = [TRAIN if side is None and _words(name) in bare else side for name, side in sides.items()]  # a, a_test
    mostly = TRAIN in marks and len(set(marks) - {None}) > 1 and 2 * marks.count(None) < len(marks)
    return mostly or any(_side_named(name, False) == TRAIN for name in names)


def by_name(files: list[File], location: str) -> tuple[list[File], list[File]]:
    """Those for training and those for validation. If all have one side, the user has named that very split."""
    paths = [file.name.split("/") for file in files]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    entries = defaultdict[tuple[str, ...], set[str]](set)
    for path in paths:
        for depth in range(shared, len(path)):
            entries[tuple(path[:depth])].add(path[depth])
    splits = {folder for folder, names in entries.items() if _is_a_split(names)}
    groups: dict[int, list[File]] = {TRAIN: [], VALIDATION: [], TEST: []}
    for file, path in zip(files, paths, strict=True):
        is_table = format_of(path[-1]) != TEXT
        marks = (_side_named(path[at], is_table or tuple(path[:at]) in splits) for at in range(shared, len(path))[::-1])
        groups[next((side for side in marks if side is not None), TRAIN)].append(file)
    if files in groups.values():
        return files, []
    if not groups[TRAIN]:
        raise UserError(
            f"{location} has only validation and test files, so there is nothing to train on. Name one of them alone."
        )
    for side, what in ((VALIDATION, "validation"), (TEST, "test")):
        if names := [file.name for file in groups[side]]:
            log.info("Not trained on, since they are named as %s data: %s.", what, some_of(names))
    return groups[TRAIN], groups[VALIDATION]


def side_of(record: Any) -> int:
    for column, value in record.items() if isinstance(record, dict) else ():
        if plain(column) == SPLIT and isinstance(value, str):
            return _side_named(value, True) or TRAIN
    return TRAIN


def rejection(fields: dict[str, Any], but: Callable[[str], bool] = lambda name: False) -> str | None:
    """Why the record is not to be trained on, if one of its fields says so."""
    for name, value in fields.items():
        if (values := REJECTING.get(plain(name))) and str(value).strip().lower() in values and not but(name):
            return left_out_by(name)
    return None


def left_out_by(name: str) -> str:
    return f"Left out, since the field {name!r} rejects it"
