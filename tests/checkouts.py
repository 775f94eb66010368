"""A copy of the code to edit."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT
from nanochat.store import provenance, source


def forget_the_source():
    for cached in (source._survey, provenance.own_commit, provenance.training_sha256, provenance.model_code_sha256):
        cached.cache_clear()


class Checkout(type(Path())):
    def edit(self, name, old, new):
        """As between two commands."""
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))
        forget_the_source()


def in_checkout(checkout, *words):
    shutil.copytree(ROOT / "entrypoints", checkout / "entrypoints", dirs_exist_ok=True)
    done = subprocess.run([sys.executable, checkout / "entrypoints/run.py", *map(str, words)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout), done.stderr.decode()
