"""From text to packed rows to batches."""
