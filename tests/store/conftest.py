import shutil
import subprocess

import pytest

from checkouts import Checkout, forget_the_source
from helpers import ROOT
from nanochat.store import source


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A committed copy of the code, which commands in this process take for their own."""
    for name in source.PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "checkout/.gitignore").write_text("my_keys.py\n")
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-ma"]):
        subprocess.run(["git", *words], cwd=tmp_path / "checkout", check=True, capture_output=True)
    monkeypatch.setattr(source, "ROOT", tmp_path / "checkout")
    forget_the_source()
    yield Checkout(tmp_path / "checkout")
    forget_the_source()
