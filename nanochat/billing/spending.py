"""The limit on all that a store's runs spend, and the money that is set aside for work under way."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase

from costs.transfer import NOT_METERED
from nanochat.errors import UserError
from nanochat.results.billing import ledger
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.stop import clock
from nanochat.store.history import History
from nanochat.store.records import Billing
from nanochat.store.requests import this_job
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.storage import Store, json_bytes, retry

BUDGET = "budget"  # a store's folder of numbered versions; a conditional write lets only one writer make the next
CLAIM_S = 120  # for a process to get from its reservation to its first heartbeat


@dataclass(frozen=True)
class Hold:
    """Some runs may go on until together they have cost `max_usd`."""

    runs: list[str]  # names or patterns
    max_usd: float
    until: float  # after this time it lasts only while one of them trains
    job: str | None = None

    def covers(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.runs)

    def is_live(self, runs: list[Summary]) -> bool:
        return clock.now() < self.until or any(run["status"] == "running" for run in runs if self.covers(run["name"]))

    def left(self, runs: list[Summary]) -> float:
        return max(self.max_usd - known_cost([run for run in runs if self.covers(run["name"])]), 0)


@dataclass(frozen=True)
class Book:
    """One version of the store's budget."""

    limit_usd: float | None = None
    removed_usd: float = 0.0  # what no run holds: deleted runs, and idle workers
    holds: dict[str, Hold] = field(default_factory=dict)

    def spent(self, runs: list[Summary]) -> float:
        return self.removed_usd + known_cost(runs)

    def committed(self, runs: list[Summary]) -> float:
        holds = [hold for hold in self.holds.values() if hold.is_live(runs)]
        for run in runs:  # begun while the store had no limit
            if run["status"] == "running" and not any(hold.covers(run["name"]) for hold in holds):
                holds.append(Hold([run["name"]], run["attempts"][-1]["execution"].get("max_dollars") or 0, 0))
        return sum(hold.left(runs) for hold in holds)

    def without(self, *names: str) -> "Book":
        return replace(self, holds={name: hold for name, hold in self.holds.items() if name not in names})

    def with_hold(self, name: str, hold: Hold, runs: list[Summary]) -> "Book":
        """A hold without end takes all that is left. One that does not fit is refused."""
        others = self.without(name, *(name for name, each in self.holds.items() if not each.is_live(runs)))
        if self.limit_usd is not None:
            spent, committed = others.spent(runs), others.committed([r for r in runs if not hold.covers(r["name"])])
            free, own = self.limit_usd - spent - committed, known_cost([r for r in runs if hold.covers(r["name"])])
            if hold.max_usd == math.inf and free > 0:
                hold = replace(hold, max_usd=own + free)
            elif free <= 0 or hold.left(runs) > free + 1e-9:
                fits = math.floor(100 * (own + free)) / 100
                raise UserError(
                    f"{name} could pass the store's budget of ${self.limit_usd:g}, of which ${spent:.2f} is spent and "
                    f"${committed:.2f} is committed to work under way. Raise it with `nanochat budget N`"
                    + (f", or give --max-dollars {fits:g}." if fits > own else ", or stop other work.")
                )
        return replace(others, holds=others.holds | {name: hold})


def require_prices(history: History) -> None:
    if any(each.cost_usd is None for each in ledger(history, still_running=False)):
        raise UserError(
            "--max-dollars needs the cost so far, and an earlier attempt has no price. "
            f"Give it one with `nanochat reprice {history.record['name']} --price-per-hour X`."
        )


def known_cost(runs: list[Summary]) -> float:
    return sum(attempt["cost_usd"] or 0 for run in runs for attempt in run["attempts"])


def read_book(store: Store) -> Book:
    return _latest(store)[1]


def change_book(store: Store, change: Callable[[Book], Book]) -> Book:
    """`change` is called again whenever another writer came first."""
    while True:
        number, book = _latest(store)
        if (changed := change(book)) == book:
            return book
        key, data = f"{BUDGET}/{number + 1:06d}.json", json_bytes(asdict(changed))
        if retry(lambda: store.create(key, data), PATIENCE_S):  # noqa: B023
            return changed


def reserve(store: Store, holds: dict[str, Hold], *, only_check: bool = False) -> Book:
    """All of them, or none."""

    def add(book: Book) -> Book:
        runs = all_summaries(store)  # after the book, so that what a hold gave back is seen as spent
        for name, hold in holds.items():
            book = book.with_hold(name, hold, runs)
        return book

    return add(read_book(store)) if only_check else change_book(store, add)


def release(store: Store, *names: str) -> None:
    change_book(store, lambda book: book.without(*names))


def charge(store: Store, usd: float) -> None:
    """For time that is in no run's bill."""
    change_book(store, lambda book: replace(book, removed_usd=book.removed_usd + usd))


def limit_of_attempt(run: Run, billing: Billing, max_dollars: float | None) -> float | None:
    """The run's limit in dollars, once the store's budget has set that much aside."""
    book = read_book(run.store)
    holds = {name: hold for name, hold in book.holds.items() if hold.covers(run.name) and clock.now() < hold.until}
    # By the sweep or the launch that this attempt belongs to.
    is_held = any(name != run.name or (hold.job and hold.job == this_job()) for name, hold in holds.items())
    if book.limit_usd is None or (is_held and max_dollars):
        return max_dollars
    if billing["price_per_hour"] is None:
        if billing["cloud"] in NOT_METERED:
            return max_dollars
        raise UserError("The store has a budget, and this machine's price is unknown. Give --price-per-hour.")
    hold = Hold([run.name], max_dollars or math.inf, clock.now() + CLAIM_S)
    return reserve(run.store, {run.name: hold}).holds[run.name].max_usd


def _latest(store: Store) -> tuple[int, Book]:
    names = retry(lambda: store.sizes(BUDGET), PATIENCE_S)
    if not (number := max((int(name[:6]) for name in names if name[:6].isdigit()), default=0)):
        return 0, Book()
    key = f"{BUDGET}/{number:06d}.json"
    try:
        values = json.loads(retry(lambda: store.read(key), PATIENCE_S))
        return number, Book(**values | {"holds": {name: Hold(**hold) for name, hold in values["holds"].items()}})
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{store.uri}/{key} is damaged. Delete it, and check `nanochat budget`.") from error
