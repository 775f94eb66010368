"""The train state, one step, and the loop."""
