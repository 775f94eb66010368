"""How a setting is declared, and those that the model reads. An export takes this file along, so it imports nothing."""

from dataclasses import dataclass, field
from typing import Any


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field with its help and rules: `at_least`, `above`, `at_most`, `choices`, and `also` for an exempt value."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Declare yours here. Each becomes a flag, an MLflow parameter and an attribute of the model's `config`."""
