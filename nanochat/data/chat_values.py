"""What a field's value stands for, whichever format it was saved in. Each function gives None for another kind."""

import ast
import json
import re
from typing import Any

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import is_null

_LONGEST_PYTHON_CELL = 2**20  # its syntax tree takes a hundred times as much
_NESTED = re.compile(r"\s*\[\s*[\[{]")
_ITEM_END = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\})(\s+(?=['"{]))?""")


def as_text(value: Any) -> str | None:
    """A number is what it would be in a CSV file."""
    return str(value) if type(value) in (str, int, float) else None


def as_lines(value: Any) -> str:
    """A list with an item on each line, and an object with a name before each."""
    if isinstance(value, dict):
        return "\n".join(f"{name.strip()}: {as_lines(member)}" for name, member in value.items() if has_value(member))
    return "\n".join(map(as_lines, value)) if isinstance(value, list) else str(value)


def has_value(value: Any) -> bool:
    return not is_null(value) and value not in ("", [], {})


def as_text_or_list(value: Any) -> Any:
    return value if isinstance(value, list) else str(value) if isinstance(value, bool) else as_text(value)


def as_list(value: Any) -> list[Any] | None:
    """Raises ValueError for text that can only be meant as a list of turns, and is broken."""
    if isinstance(value, str) and (found := list_in(value)) is None and _NESTED.match(value):
        raise ValueError("a list of turns is not JSON. Write the column with json.dumps")
    return found if isinstance(value, str) else value if isinstance(value, list) else None


def list_in(cell: str) -> list[Any] | None:
    """A cell of a table holds one as JSON, or as pandas prints a list or an array."""
    if cell.lstrip().startswith("["):
        text_file.check_values(cell, "A list of turns")
        for parse in (json.loads, _as_printed)[: 1 + (len(cell) < _LONGEST_PYTHON_CELL)]:
            try:
                return found if isinstance(found := parse(cell.strip()), list) else None
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return None


def _as_printed(cell: str) -> Any:
    """An array has no commas between its items."""
    return ast.literal_eval(_ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), cell))
