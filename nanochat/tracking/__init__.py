"""Views of the journal. Nothing here can affect training."""
