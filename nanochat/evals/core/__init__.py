"""CORE: 22 in-context tasks, scored as upstream nanochat scores them."""
