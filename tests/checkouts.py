"""A copy of the code to edit."""

from pathlib import Path

from nanochat.store import provenance, source


def forget_the_source():
    for cached in (source.own_source, source._own_zip, provenance.own_commit, provenance.training_sha256):
        cached.cache_clear()


class Checkout(type(Path())):
    def edit(self, name, old, new):
        """As between two commands."""
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))
        forget_the_source()
