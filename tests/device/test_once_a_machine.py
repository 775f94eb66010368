"""Work on whole files is done by one of a machine's processes, and still finds damage."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from chats import conversations
from corpora import saved, write
from helpers import ROOT, flags, flip_a_byte
from tasks import jsonl

# Each process notes what it hashes: files by the way they are opened, and the rows of a branch, which are mapped.
NOTE_READS = """
import pathlib, time
from nanochat.data import files
from nanochat.train.origin import Origin
def note(what):
    with open("reads", "a") as reads:
        print(what, file=reads)
def noting_open(path, mode="r", *rest, real=pathlib.Path.open, **options):
    if mode == "rb":
        note(path)
    return real(path, mode, *rest, **options)
def slow_hash(path, real=files.file_sha256):
    note("text")
    time.sleep(0.3)  # as a large file would
    return real(path)
def noting_comparison(*arguments, real=Origin._has_the_parents_rows):
    note("parent's rows")
    return real(*arguments)
pathlib.Path.open, Origin._has_the_parents_rows = noting_open, noting_comparison
files.file_sha256, files.REMEMBER_HASH_FROM_BYTES = slow_hash, 0
"""


def reads_of(cli, command, settings):
    write(Path("reads"), b"")
    words = [command, *flags(settings | {"nproc": 2})]
    process = cli.spawn(sys.executable, ROOT / "entrypoints/run.py", *words, prelude=NOTE_READS)
    assert process.exits_with(0)
    return Counter(Path("reads").read_text().splitlines())


def times(reads, ending):
    return [count for name, count in reads.items() if name.endswith(ending)]


@pytest.mark.slow
def test_text_and_rows_are_hashed_once_and_later_damage_is_found(cli, home):
    cli.settings["data"] = write(Path("own.jsonl"), saved("jsonl"))
    reads = reads_of(cli, "train", cli.settings)
    assert (times(reads, "tokens.bin"), reads["text"]) == ([1, 1], 1)
    whole = {path: path.read_bytes() for path in home.rglob("tokens.bin")}
    for path in whole:
        flip_a_byte(path)
    reads_of(cli, "train", cli.settings | {"run_name": "second"})
    assert {path: path.read_bytes() for path in whole} == whole
    assert cli.show("second")["weights_sha256"] == cli.show()["weights_sha256"]


@pytest.mark.slow
def test_a_branch_and_a_fine_tuning_read_their_rows_and_their_base_no_more_for_a_second_process(cli):
    cli.train(keep_every=3)
    quiet = {"tracking": 0, "report": 0, "device": "cpu"}
    branch = reads_of(cli, "train", quiet | {"from": "tiny@3", "run_name": "branch"})
    assert (times(branch, "tokens.bin"), branch["parent's rows"]) == ([1, 1], 1)
    chats = write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    tuning = reads_of(cli, "sft", quiet | {"model": "tiny", "data": chats, "num_iterations": 1})
    assert times(tuning, "tokens.bin") == [1, 1]
    for reads in (branch, tuning):  # the leader checks the base's weights, and later loads them
        assert [count for name, count in reads.items() if "/tiny/" in name and "model.safe" in name] == [2]
