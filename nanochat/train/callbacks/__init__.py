"""What steers a run. `trainer.py` lists them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer


class Callback:
    """Every rank calls each of these."""

    def on_start(self, trainer: "Trainer") -> None:
        """Before the attempt's first step."""

    def after_step(self, trainer: "Trainer") -> None:
        """While a GPU may still be working on that step."""

    def on_loss(self, trainer: "Trainer", step: int, loss: float, seconds: float) -> None:
        """Once a step's loss is known, which on a GPU is one step later."""

    def on_end(self, trainer: "Trainer") -> None:
        """Once the last step is saved and evaluated."""
