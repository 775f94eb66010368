"""What runs cost. Imports neither torch nor nanochat."""
