"""Dollars from time and price."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """Time on one machine. A price of None is unknown, which is not the same as free."""

    seconds: float
    price_per_hour: float | None


def total_cost(usages: Iterable[Usage]) -> float | None:
    """The sum in dollars, or None if any price is unknown."""
    total = 0.0
    for usage in usages:
        if usage.price_per_hour is None:
            return None
        total += usage.seconds / 3600 * usage.price_per_hour
    return total
