import pytest

from helpers import write_corpus
from nanochat.data import piles


@pytest.fixture(autouse=True)
def few_piles(request, monkeypatch):
    """Opening 256 files takes longer than reading a test's text. Slow tests compare with other processes' rows."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(piles, "PILES", 8)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Smaller than usual, since most tests here prepare them several times."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), 1500)
