"""Which column, or key, holds the text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from nanochat.errors import UserError

_MOST_SHOWN = 12


class NoTextColumn(UserError):
    """A file of records that may be about something else."""


@dataclass(frozen=True)
class TextColumn:
    given: str | None = None  # --text-column

    @property
    def name(self) -> str:
        return self.given or "text"

    def find(self, names: Sequence[str]) -> int | None:
        """Its index. Raises ValueError if several names fit."""
        fitting = _fitting(tuple(names), self.name)
        if len(fitting) > 1 and self.given:
            fitting = [index for index in fitting if names[index] == self.given] or fitting
        if len(fitting) > 1:
            raise ValueError(
                f"{_listed([names[index] for index in fitting])} could each be the text. "
                "Rename all but one, or give its exact name as --text-column"
            )
        return fitting[0] if fitting else None

    def is_among(self, names: Sequence[str]) -> bool:
        return any(_plain(name) == _plain(self.name) for name in names)

    def missing(self, where: str, candidates: Sequence[str]) -> NoTextColumn:
        remedy = f"Give --text-column, with one of {_listed(candidates)}" if candidates else "Add one, with strings"
        if {"messages", "conversations"} & set(candidates):
            remedy += "; conversations are for `nanochat sft`"
        return NoTextColumn(f"{where}: there is no column named {self.name!r}. {remedy}.")


@lru_cache(256)
def _fitting(names: tuple[str, ...], wanted: str) -> list[int]:
    return [index for index, name in enumerate(names) if _plain(name) == _plain(wanted)]


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:_MOST_SHOWN]) + (", ..." if len(names) > _MOST_SHOWN else "")
