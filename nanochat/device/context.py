"""What every rank knows of the attempt that it works on."""

from collections.abc import Callable
from typing import Any, TypeVar

from nanochat.device.ranks import Ranks
from nanochat.stop import Stop
from nanochat.store.attempt import Attempt
from nanochat.store.storage import Store

T = TypeVar("T")


class RankContext:
    """Only the leader has the attempt, with its journal and store. Other code reaches it through these methods."""

    def __init__(self, stop: Stop, store: Store, attempt: Attempt | None, ranks: Ranks = Ranks()) -> None:
        self.stop, self.store, self.ranks, self._attempt = stop, store, ranks, attempt

    def on_leader(self, work: Callable[[Attempt], T]) -> T | None:
        """Do the work on the leader alone. The other ranks do not wait."""
        if not self.ranks.leader:
            return None
        assert self._attempt
        return work(self._attempt)

    def ask_leader(self, question: Callable[[Attempt], T]) -> T:
        """The leader's answer, on every rank. All of them must ask together."""
        answer: Any = self.on_leader(question)
        return self.ranks.from_leader(answer)

    def record(self, kind: str, **values: Any) -> None:
        """Append an event to the journal."""
        self.on_leader(lambda attempt: attempt.journal.append(kind, **values))

    def stop_if_asked(self) -> None:
        """On all ranks, if any was asked."""
        with self.ranks.together():
            self.stop.check()
