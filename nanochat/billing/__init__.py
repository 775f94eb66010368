"""Prices, quotes and the budget of a store. `costs/` has the arithmetic."""
