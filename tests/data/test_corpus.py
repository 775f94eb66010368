"""Training on the user's own files."""

import itertools
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chats import save
from corpora import COMPRESSIONS, FORMS, TABLES, TEXTS, saved, write
from helpers import documents, flip_a_byte, sigterm_after, write_corpus, write_shard
from nanochat.config import Experiment
from nanochat.data import packing, sources
from nanochat.data.cache import no_progress
from nanochat.data.documents import read_documents
from nanochat.data.files import list_files
from nanochat.data.packing import Document, pack_keep, shuffled
from nanochat.data.passages import passages
from nanochat.data.prepare import prepare
from nanochat.data.readers import Reading
from nanochat.data.readers.text_file import Notes
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.plan import make_plan


def splits(data, **settings):
    source = find_source(Experiment(data=str(data), **settings), 0)
    for split in (source.train, source.validation):
        split.fetch(no_progress)
        yield [text for group in split.groups() for text in group]


def passages_in(location, encoding=None):
    reading = Reading(encoding=encoding)
    files = list_files(str(location), "--data", reading, None).files
    found = (text for file in files for _, text in read_documents(file.path, file.name, reading, Notes()))
    return [passage for text in found for passage in passages(text)]


@pytest.fixture
def small_buffer(monkeypatch):
    """A single document is tokenized once for each place in the packer's buffer."""
    monkeypatch.setattr(packing, "BUFFER_DOCUMENTS", 10)


@pytest.fixture
def own(cli):
    """The commands' data is a JSONL file."""
    cli.settings["data"] = write(Path("own.jsonl").absolute(), saved("jsonl"))
    return cli.settings["data"]


@pytest.mark.parametrize("kind", TABLES)
def test_every_format_and_form_gives_the_same_documents(kind):
    cases = [(form, "") for form in FORMS] + [(form, end) for form in ("clean", "all at once") for end in COMPRESSIONS]
    for form, ending in dict.fromkeys(cases):
        path = write(Path(f"{form}.{kind}{ending}"), COMPRESSIONS[ending](saved(kind, **FORMS[form])))
        assert passages_in(path) == TEXTS, path


def test_an_untidy_file_gives_the_rows_of_a_clean_one(cli, own):
    cli.settings |= {"num_iterations": 80, "eval_tokens": 10**5}
    clean, untidy = cli.prepare(), cli.prepare(data=write(Path("a.csv"), saved("csv", **FORMS["all at once"])))
    assert clean.json["epochs"] > 1 and clean.err.count("\n") == 1 and clean.json["corpus_documents"] == len(TEXTS)
    assert untidy.json == clean.json | {"empty_documents": 4} and "Skipped as null or empty: 4 of" in untidy.err


def test_a_folder_or_glob_of_text_files_gives_the_same_documents():
    for number, text in enumerate(TEXTS):
        encoding, ending = [("utf-8", ".txt"), ("utf-16", ".md"), ("cp1252", ".TXT")][number % 3]
        data = f"{text}\n".replace("\n", "\r\n" if number % 2 else "\n").encode(encoding)
        write(Path(f"my [old] files/{number // 100}/{number:03d}{ending}"), data)
    write(Path("my [old] files/README.md"), "About these files.")
    assert passages_in("my [old] files", "cp1252") == TEXTS
    os.chdir("my [old] files")
    assert passages_in("*/*", "cp1252") == TEXTS


def test_every_file_of_a_known_format_counts_unless_it_is_hidden(caplog):
    for number, kind in enumerate(TABLES):
        write(Path(f"folder/part{number}.{kind}"), saved(kind, TEXTS[70 * number : 70 * (number + 1)]))
    for hidden in (".DS_Store", "._part0.jsonl", "~$part2.csv", ".git/a.txt", "__MACOSX/part1.json", "_SUCCESS"):
        write(Path("folder", hidden), b"\0\5\x16\7")
    write(Path("folder/README.md"), "About."), write(Path("folder/plot.png"), b"\0")
    Path("folder/loop").symlink_to(".")
    assert passages_in("folder") == TEXTS and "README.md, plot.png." in caplog.text and "DS_Store" not in caplog.text
    write(Path("folder/sizes.csv"), "a,b\n1,2")
    with pytest.raises(UserError, match=r"sizes\.csv, line 1: .*--text-column.*quoted glob"):
        passages_in("folder")


@pytest.mark.parametrize(
    ("data", "beside"), [("a.jsonl", "notes.txt"), ("shard_0.parquet", "notes.txt"), ("shard_0.parquet", "labels.json")]
)
def test_a_folder_of_different_kinds_is_refused_with_globs_that_work(data, beside):
    write(Path("my [old] set", data), saved(data.partition(".")[2])), write(Path("my [old] set", beside), '["good"]')
    with pytest.raises(UserError, match="different kinds") as refusal:
        passages_in("my [old] set")
    chosen, everything = re.findall("'(.*?)'", str(refusal.value))
    assert passages_in(chosen) == TEXTS and len(passages_in(everything)) == len(TEXTS) + 1


@pytest.mark.parametrize(
    ("saved_as", "named", "read"),
    [("cp1252", None, "café, s’il"), ("utf-8", None, "café, s’il"), ("utf-8", "latin-1", "cafÃ©")],
)
def test_a_stored_run_decodes_its_text_as_it_did_when_it_began(saved_as, named, read):
    path = write(Path("a.jsonl"), saved("jsonl", encoding=saved_as))
    train = find_source(Experiment(data=str(path), encoding=named), 0).by_position().train
    train.fetch(no_progress)
    assert any(read in text for group in train.groups() for text in group)


def test_a_folder_that_is_named_like_the_chat_mixture_is_no_published_set():
    write(Path("mixture/a.jsonl"), saved("jsonl"))
    assert find_source(Experiment(data="mixture"), 0).rule == "content"


@pytest.mark.parametrize(
    ("files", "settings", "words"),
    [
        ({}, {"data": "none/*.txt"}, "matches no file"),
        ({}, {"data": "https://example.com/a.txt"}, "Download it"),
        ({}, {"val_data": "none"}, "--val-data 'none' matches no file"),
        ({}, {"val_data": "own.jsonl"}, "takes all the files"),
        ({}, {"text_column": "body"}, "no column named 'body'"),
        ({"a/b.docx": "?"}, {"data": "a"}, "only b.docx. Use .txt"),
        ({"a.txt": "\n \n"}, {"data": "a.txt"}, "has no text"),
        ({"a.csv": ""}, {"val_data": "a.csv"}, "has no text"),
        ({"a.jsonl": saved("jsonl") + b"{oops"}, {"data": "a.jsonl"}, f"a.jsonl, line {len(TEXTS) + 1}"),
    ],
)
def test_mistakes_are_refused_and_leave_no_run(cli, own, files, settings, words):
    for name, data in files.items():
        write(Path(name), data)
    assert cli.train(**settings).refused(words)
    assert cli("runs", "--json").json["runs"] == []


def test_a_small_corpus_gets_advice_that_works(cli, own, small_buffer):
    refusal = cli.prepare(vocab_size=32768)
    assert refusal.refused("--vocab-size", "or less")
    cli.settings["vocab_size"] = refusal.err.split("use --vocab-size ")[1].split()[0]
    refusal = cli.prepare(total_batch_size=2**19)
    assert refusal.refused("less than one step of 524,288")
    _, batch, _, steps = refusal.err.split("or use ")[1].split(";")[0].split()
    advised = cli.prepare(total_batch_size=batch, num_iterations=steps)
    assert 3 < advised.json["epochs"] < 4.5 and "warning" not in advised.err
    assert (
        f"--num-iterations {steps} for 4 epochs"
        in cli.prepare(total_batch_size=batch, num_iterations=2 * int(steps)).err
    )


def test_a_column_of_labels_is_refused(cli, own):
    assert cli.prepare(text_column="source").refused("If the column is wrong", "--vocab-size")


def test_a_folder_that_datasets_saved_gives_its_documents(caplog):
    folder = save([{"id": number, "text": text} for number, text in enumerate(TEXTS)], "datasets", Path("saved"))
    shutil.copy(next(folder.glob("*.arrow")), folder / "cache-0a1b.arrow")  # as `map` leaves
    assert passages_in(folder) == passages_in(f"{folder}/*") == TEXTS and not caplog.text


def test_asking_for_more_shards_than_there_are_is_warned_of(corpus, caplog):
    find_source(Experiment(data=str(corpus), num_data_shards=1), 0)
    assert not caplog.text
    find_source(Experiment(data=str(corpus), num_data_shards=3), 0)
    assert "--num-data-shards is 3, but" in caplog.text
    write_shard(Path("one/shard_00000.parquet"), TEXTS)
    find_source(Experiment(data="one", num_data_shards=3), 0)
    assert "one has only 1 to train on" in caplog.text


def test_a_short_run_on_a_book_counts_it_and_cropping_it_is_warned_of(cli, small_buffer):
    cli.settings["data"] = write(Path("book.txt"), "\n".join(documents(1000, 0)))
    assert cli.prepare().json["documents"] == 1
    assert "repeats data" in cli.prepare(packing="crop").err


def test_a_store_inside_the_folder_is_not_part_of_the_text(cli):
    write(Path("notes/a.jsonl"), saved("jsonl"))
    cli.train(data="notes", store="notes/out", num_iterations=1)
    write(Path("notes/out/runs/tiny/report.md"), "The run's report.")
    for name in ("report.md", "curves.png", ".DS_Store"):
        write(Path("notes/reports/tiny", name), "What `nanochat report` wrote, once it has been looked at.")
    assert passages_in("notes") == TEXTS


def test_more_documents_move_none_across_the_split():
    texts = documents(3000, 0) + documents(1000, 0)  # some twice
    train, validation = splits(write(Path("a.jsonl"), saved("jsonl", texts)))
    assert Counter(train + validation) == Counter(texts) and not set(train) & set(validation)
    assert 0.03 < len(validation) / len(texts) < 0.07
    _, later = splits(write(Path("b.jsonl"), saved("jsonl", documents(500, 1) + texts)))
    assert set(later) & set(texts) == set(validation)


def test_one_short_file_holds_out_its_end():
    text = "\n".join(documents(200, 0))
    (train,), (validation,) = splits(write(Path("a.txt"), text))
    assert train + validation == text and train.endswith("\n") and 0.05 <= len(validation) / len(text) < 0.06


def test_val_data_is_all_of_the_validation_and_none_of_the_training(cli):
    held = write(Path("set/held.csv"), saved("csv", documents(30, 7)))
    write(Path("set/rest.jsonl"), saved("jsonl"))
    train, validation = splits("set", val_data=str(held))
    assert (sorted(train), sorted(validation)) == (sorted(TEXTS), sorted(documents(30, 7)))
    train, _ = splits(write_corpus(Path("shards"), 100), val_data=str(held))
    assert train == documents(100, 0) + documents(200, 1)

    trained = cli.train(data="set", val_data=held).json
    score = ("eval", "--json", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--dtype", "float32")
    assert cli(*score).json["val_bpb"] == pytest.approx(trained["val_bpb"])
    moved = held.rename("moved.csv")
    assert cli(*score, "--val-data", moved).json["val_bpb"] == pytest.approx(trained["val_bpb"])
    assert cli.train(data="set", val_data=moved).json["status"] == "finished"


def test_num_data_shards_counts_characters_not_files(cli, monkeypatch):
    for number, text in enumerate(TEXTS):
        write(Path(f"many/{number}.txt"), text)
    assert cli.prepare(data="many", num_data_shards=2).json["corpus_documents"] == len(TEXTS)
    monkeypatch.setattr(sources, "SHARD_CHARS", 3000)
    result = cli.prepare(data="many", num_data_shards=2)
    assert 6000 <= result.json["train_bytes"] + result.json["held_out_bytes"] < 6200
    assert "Reading stopped at --num-data-shards" in result.err


@given(st.text("ab \n", max_size=300), st.integers(1, 50))
@settings(max_examples=80)
def test_passages_hold_the_whole_document_however_it_arrives(text, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanochat.data.passages.PASSAGE_CHARS", 16)
        whole = list(passages(text))
        assert whole == list(passages(text[start : start + chunk] for start in range(0, len(text), chunk)))
    assert "".join(whole).rstrip() == text.lstrip("\n").rstrip()
    assert all(0 < len(passage) <= 16 for passage in whole)


@given(st.lists(st.integers(0, 90), min_size=1, max_size=40), st.integers(3, 30), st.integers(1, 12), st.integers(1, 3))
@settings(max_examples=80)
def test_keep_loses_no_token(lengths, row_length, buffer, epochs):
    """Each token is a number of its own, and BOS is 0."""
    serial = itertools.count(1)
    groups = [
        [Document(np.array([0, *itertools.islice(serial, length)]), length + 1, epoch) for length in lengths]
        for epoch in range(epochs)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "BUFFER_DOCUMENTS", buffer)
        patch.setattr(packing, "SHUFFLE_TOKENS", 5 * row_length)
        rows = list(shuffled(pack_keep(iter(groups), row_length), row_length))

    tokens = np.stack([row.tokens for row in rows])
    assert tokens.shape[1] == row_length and not tokens[:, 0].any()
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    assert sorted(targets[targets > 0]) == list(range(1, epochs * sum(lengths) + 1))
    assert ((inputs == 0) | (targets == 0) | (targets == inputs + 1)).all()
    seen = packing.Seen()
    assert sum(seen.is_new(part) for row in rows for part in row.documents) == epochs * len(lengths)
    epoch_of_rows = [row.documents[0].epoch for row in rows]
    assert epoch_of_rows == sorted(epoch_of_rows)


def test_one_epoch_of_a_long_document_trains_on_all_of_it(monkeypatch):
    monkeypatch.setattr("nanochat.data.passages.PASSAGE_CHARS", 1000)
    book = "\n".join(documents(1500, 0))
    shape = {"depth": 2, "vocab_size": 320, "max_seq_len": 32, "total_batch_size": 32, "num_iterations": 1500}
    experiment = Experiment(data=str(write(Path("book.txt"), book)), **shape)
    data = prepare(find_source(experiment, 0), experiment, make_plan(experiment))
    described = data.describe()
    monkeypatch.setattr("nanochat.data.prepare.SAMPLE_TOKENS", 10_000)
    assert data.describe()["epochs"] == pytest.approx(described["epochs"], rel=0.03)
    assert 1 < described["epochs"] < 2 and described["corpus_documents"] == 1

    first_epoch = data.train.tokens[: int(1500 / described["epochs"]) + 5]
    targets = np.concatenate([first_epoch[:, 1:], data.validation.tokens[:, 1:]]).ravel()
    seen = Counter(data.tokenizer.decode(targets[targets != data.tokenizer.bos].tolist()))
    assert not Counter(book) - seen and seen.total() < 1.02 * len(book)
    assert described["bytes_per_token"] == pytest.approx(len(book) / len(data.tokenizer.encode(book)), rel=0.01)


def test_tokens_read_are_trained_on_or_reported_as_dropped(cli, home):
    long = [" ".join(documents(12, seed)) for seed in range(60)]
    write(Path("long.csv"), saved("csv", long))
    write_shard(Path("shards/shard_00000.parquet"), long), write_shard(Path("shards/shard_00001.parquet"), long[:3])
    for data, usual, other in (("long.csv", "keep", "crop"), ("shards", "crop", "keep")):
        results = {usual: cli.prepare(data=data).json, other: cli.prepare(data=data, packing=other).json}
        assert results[usual] == cli.prepare(data=data, packing=usual).json
        for name, result in results.items():
            assert result["packing"] == name and result["packed_tokens"] == 24 * 33
            assert result["tokens"] == result["packed_tokens"] + result["dropped_tokens"]
        assert (
            results["keep"]["dropped_tokens"] == 0 < 0.7 * results["crop"]["tokens"] < results["crop"]["dropped_tokens"]
        )
        assert results["keep"]["val_rows_sha256"] == results["crop"]["val_rows_sha256"]


def test_a_run_resumes_on_the_same_text_anywhere_and_not_on_changed_text(cli, own, home, monkeypatch):
    monkeypatch.setattr("nanochat.data.files.REMEMBER_HASH_FROM_BYTES", 0)
    unbroken = cli.train(run_name="unbroken").json
    with sigterm_after(3):
        assert cli.train().code == 75
    original, status = own.read_bytes(), own.stat()
    own.write_bytes(original.replace(b"She said", b"She sang"))
    os.utime(own, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cli.train().refused("its files have changed")

    for cache in ("corpora", "rows", "tokenizers", "surveys"):
        (home / cache).rename(home / f"old-{cache}")
    resumed = cli.train(data=write(Path("elsewhere/a.jsonl"), original), packing="keep")
    assert resumed.json["weights_sha256"] == unbroken["weights_sha256"] and "none dropped" in resumed.err


@pytest.mark.parametrize("pattern", ["corpora/*/train-000", "surveys/*/manifest.json"])
def test_a_damaged_working_copy_is_made_again(cli, own, home, pattern):
    expected = cli.prepare().json
    flip_a_byte(next(home.glob(pattern)))
    (home / "rows").rename(home / "old-rows")
    again = cli.prepare()
    assert again.json == expected and "damaged" in again.err


def test_a_sweep_reads_the_text_before_anything_is_spent(cli, own):
    own.write_bytes(own.read_bytes() + b"{oops")
    assert cli("sweep", "--preset", "main", "--data", own, "--yes").refused(f"line {len(TEXTS) + 1}")
    assert cli("runs", "--json").json["runs"] == []


@pytest.mark.slow
def test_a_single_text_file_of_100_mb_trains(cli):
    with Path("large.txt").open("w") as file:
        for seed in itertools.takewhile(lambda _: file.tell() < 10**8, itertools.count()):
            file.write(" ".join(documents(1000, seed)) + "\n")
    data = cli.train(data="large.txt").json["data"]
    assert (data["corpus_documents"], data["dropped_tokens"]) == (1, 0)
    assert data["train_bytes"] + data["held_out_bytes"] == Path("large.txt").stat().st_size - 1


def test_an_encoding_that_is_named_gives_the_text_of_the_utf8_file(cli):
    texts = [f"{text} Съешь ещё." for text in TEXTS[:150]]
    windows = write(Path("windows.jsonl"), saved("jsonl", texts, encoding="cp1251"))
    assert [*splits(windows, encoding="cp1251")] == [*splits(write(Path("clean.jsonl"), saved("jsonl", texts)))]
    assert cli.prepare(data=windows).refused("--encoding")
    assert cli.prepare(encoding="russian").refused("--encoding", "such as")
    assert cli.prepare(encoding="base64").refused("--encoding", "such as")
