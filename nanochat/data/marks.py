"""What an author says of a file or a row: that it is for validation or test, or that it is rejected."""

import logging
import os
import re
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
