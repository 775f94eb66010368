"""Train and compare nanochat models, cheaply and exactly, on GPUs that may vanish."""

__version__ = "0.1.0"
