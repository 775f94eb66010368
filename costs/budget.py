"""Limits on what a run may use, over all of its attempts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    max_dollars: float | None = None
    max_hours: float | None = None

    def passed(self, cost_usd: float | None, wall_s: float) -> str | None:
        """Which limit this much reaches, in words; None if neither."""
        if self.max_dollars is not None and cost_usd is not None and cost_usd >= self.max_dollars:
            return f"${cost_usd:.4g} against --max-dollars {self.max_dollars:g}"
        if self.max_hours is not None and wall_s >= 3600 * self.max_hours:
            return f"{wall_s / 3600:.4g} hours against --max-hours {self.max_hours:g}"
        return None
