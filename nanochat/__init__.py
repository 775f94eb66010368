"""Train and compare nanochat models, cheaply and exactly, on GPUs that may vanish."""

from os import PathLike, fspath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanochat.notebook import Model

__version__ = "0.1.0"


def load(
    model: str | PathLike[str],
    store: str | PathLike[str] | None = None,
    *,
    stored_code: bool = False,
    mix_code: bool = False,
) -> "Model":
    """A model to `generate`, `chat` and `score` with. The arguments are as the flags of the same names."""
    from nanochat.notebook import load

    return load(fspath(model), fspath(store) if store else None, stored_code, mix_code)
