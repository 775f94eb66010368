"""What is held out is never trained on."""

import os
import random
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from chats import exchange, save
from corpora import saved, write
from helpers import ROOT, documents, flags, write_shard
from nanochat.config import Experiment, Finetuning
from nanochat.data.cache import Cache, no_progress
from nanochat.data.chat.rows import prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.data.rows import NOT_A_TARGET
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.finetune import FinetuneJob
from nanochat.train.job import Job
from tasks import jsonl

BYTES = Tokenizer([bytes([byte]) for byte in range(256)])


def texts(name, count):
    """Each has a name of its own, which starts it."""
    return [f"<{name}{number}> {text}" for number, text in enumerate(documents(count, name))]


def names(text):
    return {part.partition(">")[0] for part in text.lower().split("<")[1:] if part[:1] != "|"}


def sides(data, **settings):
    source, found = find_source(Experiment(data=str(data), **settings), 0), []
    for split in (source.train, source.validation):
        split.fetch(no_progress)
        found.append(names("".join(text for group in split.groups() for text in group)))
    return found


def names_in(rows, tokenizer):
    return names(tokenizer.decode((rows.tokens.astype(int) % NOT_A_TARGET).ravel().tolist()))


def chat_sides(data):
    packed = prepare_chat(find_conversations(Finetuning("base", str(data))), BYTES, 256, Cache(), no_progress)
    return [names_in(rows, BYTES) for rows in (packed.train, packed.validation)]


def chats(prompts, reply="yes"):
    return [{"prompt": prompt, "completion": reply} for prompt in prompts]


@pytest.fixture
def seen(monkeypatch):
    """For each run, the names in its training rows and in its validation rows."""
    found = []

    def noting(load):
        def load_and_note(job, *rest):
            data = load(job, *rest)
            found.append([names_in(rows, data.tokenizer) for rows in (data.train, data.validation)])
            return data

        return load_and_note

    for kind in (Job, FinetuneJob):
        monkeypatch.setattr(kind, "load_data", noting(kind.load_data))
    return found


@pytest.mark.parametrize("replies", [["yes"] * 3, ["yes", "no", "perhaps"]])
def test_conversations_that_open_with_one_prompt_fall_on_one_side(replies):
    rows = [row for reply in replies for row in chats(texts("a", 400), reply)]
    train, validation = chat_sides(write(Path("a.jsonl"), jsonl(rows)))
    assert not train & validation and 10 < len(validation) < 40 and len(train | validation) == 400
    _, later = chat_sides(write(Path("b.jsonl"), jsonl(chats(texts("b", 99)) + rows[::-1])))
    assert later & (train | validation) == validation


def test_a_system_text_does_not_decide_a_conversations_side():
    rows = [row | {"system": "Be kind. " * times} for times in range(7) for row in chats(texts("a", 200))]
    train, validation = chat_sides(write(Path("a.jsonl"), jsonl(rows)))
    assert validation and not train & validation


@pytest.mark.parametrize("opening", [[], exchange("Hi", "Hello!")])
def test_a_chat_that_was_saved_after_each_turn_falls_on_one_side(opening):
    more = [turn for number in range(8) for turn in exchange(f"{number}?", "So.")]
    rows = [opening + exchange(f"<a{chat}>", "yes") + more[:end] for chat in range(60) for end in range(0, 18, 2)]
    train, validation = chat_sides(write(Path("a.jsonl"), jsonl(rows)))
    assert validation and len(train | validation) == 60 and not train & validation


@pytest.mark.parametrize("opening", [exchange("Hi", "Hello!"), exchange("Hello, I need help with my order.", "Yes?")])
def test_after_a_greeting_the_next_prompt_decides(opening):
    rows = [
        opening + exchange(text, "yes") + more for text in texts("a", 300) for more in ([], exchange("Why?", "So."))
    ]
    train, validation = chat_sides(write(Path("a.jsonl"), jsonl(rows)))
    assert 5 < len(validation) < 30 and len(train | validation) == 300 and not train & validation
    write(Path("set/train.jsonl"), jsonl(rows)), write(Path("set/val.jsonl"), jsonl(rows[:20]))
    assert [len(side) for side in chat_sides("set")] == [290, 10]


def test_one_prompt_about_many_system_texts_goes_by_those():
    rows = [{"system": text, "prompt": "Sum it up.", "completion": "yes"} for text in texts("a", 200)]
    train, validation = chat_sides(write(Path("a.jsonl"), jsonl(rows * 2)))
    assert validation and len(train | validation) == 200 and not train & validation


def test_conversations_that_all_open_alike_are_refused():
    with pytest.raises(UserError, match="different prompts"):
        chat_sides(write(Path("a.jsonl"), jsonl([exchange("Hello", reply) for reply in "abc"])))


def test_notes_and_their_backup_fall_on_one_side():
    for folder in "abcdefgh":
        for number, text in enumerate(texts(folder, 20)):
            write(Path(folder, f"{number}.md"), text), write(Path(folder, f"backup/{number}.md"), text)
        train, validation = sides(folder)
        assert validation and not train & validation and len(train | validation) == 20


def test_a_long_document_falls_on_one_side_and_a_single_one_gives_up_its_end(monkeypatch):
    monkeypatch.setattr("nanochat.data.passages.PASSAGE_CHARS", 200)
    books = [f" <{name}> ".join(documents(200, seed)) for seed, name in enumerate("abc")]
    train, validation = sides(write(Path("three.jsonl"), saved("jsonl", books)))
    assert (len(train), len(validation)) == (2, 1)
    for copy in ("book.txt", "book (copy).txt"):
        write(Path("one", copy), "\n".join(texts("a", 400)))
    train, validation = sides("one")
    assert validation == {f"a{number}" for number in range(len(train), 400)} and 10 < len(validation) < 30


def test_a_files_tail_as_val_data_is_cut_out_of_the_training_text():
    lines = texts("a", 400)
    tail = write(Path("tail.txt"), "\n".join(lines[-40:]))
    write(Path("book.txt"), "\n".join(lines)), write_shard(Path("shards/shard_00000.parquet"), [" ".join(lines)])
    for data in ("book.txt", "shards"):
        train, validation = sides(data, val_data=str(tail))
        assert len(validation) == 40 and len(train) > 350 and not train & validation


@pytest.mark.parametrize("lines", [1, 8, 100])
def test_a_file_that_joins_the_others_leaks_none_of_them(lines):
    every = [f"{text} And so it ends." for text in texts("a", 20 * lines)]
    parts = ["\n".join(every[start : start + lines]) for start in range(0, 20 * lines, lines)]
    for name, text in [*enumerate(parts), ("all", "\n".join(parts))]:
        write(Path(f"set/{name}.txt"), text)
    train, validation = sides("set")
    assert validation and not train & validation and len(train | validation) == 20 * lines


def test_a_book_that_was_wrapped_again_gives_up_its_end_in_both_copies(monkeypatch):
    monkeypatch.setattr("nanochat.data.passages.PASSAGE_CHARS", 3000)
    for width in (60, 72):
        write(Path(f"set/{width}.txt"), textwrap.fill(" ".join(texts("a", 400)), width))
    train, validation = sides("set")
    assert 10 < len(validation) < 30 and len(train) > 360 and not train & validation


def test_a_header_that_many_documents_share_is_no_copy():
    header = " ".join(documents(9, 9))
    train, validation = sides(write(Path("a.jsonl"), saved("jsonl", [f"{header} {text}" for text in texts("a", 300)])))
    assert len(train | validation) == 300 and not train & validation


def test_what_many_drafts_share_is_no_boilerplate():
    text = " ".join(texts("a", 90))
    drafts = [f"Draft {number}. {text}" for number in range(120)]
    train, validation = sides(write(Path("a.jsonl"), saved("jsonl", drafts + texts("b", 99))))
    assert "a45" in validation and len(train & validation) < 3  # the cut ends at a window


def test_shards_that_share_only_a_passage_with_the_last_are_read_as_upstream_reads_them():
    stock = " ".join(documents(20, 9))
    write_shard(Path("shards/shard_00000.parquet"), [f"One. {stock}", f"two.\n{stock}", "Three."])
    write_shard(Path("shards/shard_00001.parquet"), [f"Two. {stock}"])
    assert list(find_source(Experiment(data="shards"), 0).train.groups()) == [[f"One. {stock}", "Three."]]
    cut = find_source(Experiment(data="shards", val_data="shards/shard_00001.parquet"), 0).train.groups()
    assert not any(stock in text for group in cut for text in group)


def test_rows_of_val_data_are_not_trained_on_wherever_they_come_again():
    held, every = texts("a", 300)[:30], names("".join(texts("a", 300)))
    write(Path("held.csv"), saved("csv", [f"{text.upper()} " for text in held]))
    write(Path("all.jsonl"), saved("jsonl", texts("a", 300)))
    write_shard(Path("shards/shard_00000.parquet"), texts("a", 300))
    expected = [every - names("".join(held)), names("".join(held))]
    assert sides("all.jsonl", val_data="held.csv") == sides("shards", val_data="held.csv") == expected
    write_shard(Path("shards/shard_00001.parquet"), held)
    assert sides("shards") == expected
    with pytest.raises(UserError, match="nothing to train on"):
        sides("held.csv", val_data="all.jsonl")


@pytest.mark.parametrize(
    ("test", "dev"),
    [
        ("test.csv", "dev/a.jsonl"),
        ("test/a.csv", "valid-00000-of-00001-ab12.parquet"),
        ("chatsTest.csv", "Validation Set.csv"),
        ("my-test (1).json", "x_val2.csv"),
    ],
)
def test_test_files_are_left_out_and_validation_files_validate(test, dev):
    for path, name in (("latest.csv", "a"), ("contest/device.jsonl", "b"), (test, "t"), (dev, "v")):
        rows = [row | {"text": row["prompt"]} for row in chats(texts(name, 9))]
        save(rows, path.rpartition(".")[2], Path("set", path))
    a, b, t, v = (names("".join(texts(name, 9))) for name in "abtv")
    assert sides("set") == sides("set/**/*") == chat_sides("set") == [a | b, v]
    assert sides("set", val_data=f"set/{test}") == [a | b, t]
    assert set.union(*sides(f"set/{test}")) == set.union(*chat_sides(f"set/{test}")) == t


def test_a_note_that_speaks_of_a_test_is_no_test_data():
    for name, text in zip(["blood test.md", "my dev setup.md", "b.md", "test.md"], texts("a", 4), strict=True):
        write(Path("notes", name), text)
    assert set.union(*sides("notes")) == {"a0", "a1", "a2"}


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        (["Marathon training.md", "blood test.md", "dev setup.md", *(f"{name}.md" for name in "wxyz")], []),
        (["train/a.txt", "train/The blood test.txt", "test/The night train.txt"], [2]),
        (["wiki.train.txt", "news_train.txt", "other_test.txt"], [2]),
        (["train.txt", "my_test.txt", *(f"{name}.txt" for name in "wxyz")], [1]),
        (["books_train/a.txt", "books_train/b.txt", "books_test/a.txt"], [2]),
        (["corpus.txt", "corpus_val.txt", "corpus_test.txt"], [2]),
        (["wiki.txt", "wiki.test.txt"], [1]),
        (["books/a.txt", "books/b.txt", "booksTest/a.txt"], [2]),
        (["blood test.md", "dev setup.md", "x.md"], []),
        (["blood.md", "blood test.md", *(f"{name}.md" for name in "wxyz")], []),
    ],
)
def test_a_word_in_a_title_is_a_mark_only_where_the_files_beside_it_are_a_split(files, left_out):
    for name, text in zip(files, texts("a", len(files)), strict=True):
        write(Path("set", name), text)
    assert set.union(*sides("set")) == {f"a{number}" for number in range(len(files)) if number not in left_out}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_split_column_gives_each_row_its_side(kind):
    marks = {"a": "train", "t": "Test", "v": "dev"}
    rows = [row | {"text": row["prompt"], "split": marks[name]} for name in marks for row in chats(texts(name, 9))]
    a, t, v = (names("".join(texts(name, 9))) for name in marks)
    for found in (sides, chat_sides):
        assert found(save(rows, kind, Path("all"))) == [a, v]
        assert set.union(*found(save(rows[:18], kind, Path("two")))) == a
        assert set.union(*found(save(rows[9:18], kind, Path("only")))) == t
        with pytest.raises(UserError, match="nothing to train on"):
            found(save(rows[9:], kind, Path("none")))


@pytest.mark.parametrize("seed", range(30))
def test_no_held_out_item_is_among_the_training_ones(seed, monkeypatch):
    monkeypatch.setattr("nanochat.data.passages.PASSAGE_CHARS", 300)
    rng = random.Random(seed)
    prompts = texts(f"s{seed}x", rng.choice([4, 9, 30, 200]))
    items = [each + f" {each}" * rng.choice([0, 0, 0, 9]) for each in prompts]
    given, forms = rng.random() < 0.5, [str, str, str.upper, "{} \n".format]
    for part in range(rng.randint(1, 3)):  # with copies, some of them retyped
        chosen = [*range(len(items)), *rng.choices(range(len(items)), k=len(items))][part :: part + 1]
        rng.shuffle(chosen)
        write(Path(f"text/{part}.jsonl"), saved("jsonl", [rng.choice(forms)(items[at]) for at in chosen]))
        rows = [exchange(rng.choice(forms)(prompts[at]), "so " * rng.randint(1, 99)) for at in chosen]
        write(Path(f"chats/{part}.jsonl"), jsonl(rows))
    if given:
        write(Path("other.csv"), saved("csv", rng.sample(items, 2)))
        write(Path("chats/val.jsonl"), jsonl(chats(rng.sample(prompts, 2))))
    for train, validation in (sides("text", val_data="other.csv" if given else None), chat_sides("chats")):
        assert train and validation and not train & validation
        assert train | validation == names("".join(prompts))


def test_no_ancestor_has_trained_on_a_runs_validation_text(cli, seen, home):
    write(Path("set/a.jsonl"), saved("jsonl", texts("a", 300))), write(Path("held.csv"), saved("csv", texts("v", 20)))
    cli.settings |= {"data": "set", "store": "store", "eval_tokens": 10**5, "num_iterations": 1, "max_seq_len": 128}
    parent = cli.train(val_data="held.csv").json
    shutil.copytree("set", "more"), write(Path("more/b.jsonl"), saved("jsonl", texts("b", 200)))
    shutil.rmtree("set"), shutil.rmtree(home)

    child = cli.train(run_name="child", data="more", **{"from": "tiny"}).json
    assert child["data"]["val_rows_sha256"] == parent["data"]["val_rows_sha256"]
    write(Path("more/c.jsonl"), saved("jsonl", texts("c", 200)))
    last = cli.train(run_name="last", data="more", val_data="", **{"from": "child"}).json
    assert {name[0] for name in seen[-1][1] if name[1:].isdigit()} == {"c"}
    score = cli("eval", "--json", "--model", "last", "--store", "store", "--what", "bpb", "--tracking", 0).json
    assert score["val_rows_sha256"] == last["data"]["val_rows_sha256"]
    refusal = cli.train(run_name="none", data="more/c.jsonl", val_data="more/a.jsonl", **{"from": "child"})
    assert refusal.refused("ancestor", "--val-data")


def test_neither_a_branch_nor_eval_scores_a_part_of_what_was_trained_on(cli):
    for name in "abc":
        write(Path(f"set/{name}.txt"), "\n".join(texts(name, 20 if name == "c" else 200)))
    write(Path("set/val.txt"), "\n".join(texts("v", 20)))
    trained = cli.train(data="set", num_iterations=1).json
    score = ("eval", "--json", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--dtype", "float32")
    for name in ("set/a.txt", "set/c.txt"):
        assert cli.train(run_name="child", data=name, **{"from": "tiny"}).refused("trained on all")
        assert cli(*score, "--data", name).refused("trained on all")
    assert cli(*score, "--val-data", "set/b.txt").refused("trained on all")
    assert cli(*score, "--data", "set").json["val_rows_sha256"] == trained["data"]["val_rows_sha256"]


def test_eval_knows_the_shards_that_a_run_trained_on(cli):
    cli.train(num_iterations=1)
    part = write(Path("part.jsonl"), saved("jsonl", documents(200, 0)))
    assert cli("eval", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--data", part).refused("trained on all")


def test_a_second_fine_tuning_validates_on_no_prompt_that_the_first_trained_on(cli, seen):
    cli.train(max_seq_len=128, num_iterations=1)
    write(Path("first/train.jsonl"), jsonl(chats(texts("a", 200)))), write(Path("first/dev.jsonl"), jsonl(chats("v")))
    write(Path("second.jsonl"), jsonl(chats(texts("a", 200) + texts("b", 99))))
    for base, name, data in (("tiny", "one", "first"), ("one", "two", "second.jsonl")):
        usual = {"model": base, "run_name": name, "data": data, "num_iterations": 1, "tracking": 0, "report": 0}
        assert cli("sft", *flags(usual)).code == 0
    assert seen[2][1] and not seen[2][1] & seen[1][0]


def test_pretraining_and_fine_tuning_do_not_validate_on_each_others_training_text(cli, seen):
    old, new, more = ([f"<{name}{number}> is what was asked for." for number in range(200)] for name in "abc")
    held = write(Path("held.jsonl"), saved("jsonl", texts("v", 9)))
    cli.train(data=write(Path("old.jsonl"), saved("jsonl", old * 2)), val_data=held, max_seq_len=128, num_iterations=1)
    write(Path("set/train.jsonl"), jsonl([exchange(f"{number}?", text) for number, text in enumerate(new)]))
    write(Path("set/val.jsonl"), jsonl([exchange(f"{number}!", text) for number, text in enumerate(old + more)]))
    usual = {"model": "tiny", "run_name": "tuned", "data": "set", "num_iterations": 1, "tracking": 0, "report": 0}
    assert cli("sft", *flags(usual)).code == 0
    assert {name[0] for name in seen[1][1]} == {"c"}
    replies = write(Path("new.jsonl"), saved("jsonl", new))
    score = cli("eval", "--model", "tuned", "--what", "bpb", "--tracking", 0, "--val-data", replies)
    assert score.refused("trained on all")


def test_only_a_named_sets_last_shard_gives_its_validation(cli, home):
    for number in (0, 1, 6542):
        write_shard(home / f"downloads/climbmix/shard_{number:05d}.parquet", documents(300, number))
    cli.settings |= {"num_data_shards": 1, "num_iterations": 1}
    shutil.copytree(home / "downloads/climbmix", "climbmix-copy")
    cli.train(data="climbmix", run_name="named"), cli.train(data="climbmix-copy", run_name="whole")
    Path("climbmix-copy/shard_06542.parquet").unlink()
    assert "compares only with runs on that shard" in cli.train(data="climbmix-copy", run_name="part", seed=1).err
    assert cli.train(data="climbmix", run_name="two", num_data_shards=2, seed=2).code == 0
    assert cli.train(data="climbmix-copy", run_name="child", **{"from": "two"}).refused("ancestor")
    verdicts = {run: each["comparable"] for each in cli("compare", "--json").json["groups"] for run in each["runs"]}
    assert [verdicts[name] for name in ("named", "whole", "part")] == [True, True, False]


LAST_RELEASE = "eef3ee6"
STOPS = """
import signal, sys
from nanochat.cli.main import main
from nanochat.train import loop
def train_step(state, *rest, real=loop.train_step):
    loss = real(state, *rest)
    return (state.step == 2 and "cut" in sys.argv[-1] and signal.raise_signal(signal.SIGTERM), loss)[1]
loop.train_step = train_step
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def release():
    """Its code, in the folder `old`."""
    names = ["nanochat", "costs", "pyproject.toml"]
    archive = subprocess.run(["git", "archive", LAST_RELEASE, *names], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    Path("old").mkdir(), subprocess.run(["tar", "x"], cwd="old", input=archive.stdout, check=True)


def test_what_stored_code_needs_is_still_installed_with_the_project(release):
    def needs(folder):
        listed = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]
        return {each.partition("==")[0] for each in listed}

    assert needs(Path("old")) <= needs(ROOT)


@pytest.mark.slow
def test_what_older_runs_trained_on_is_left_out_for_their_descendants_whatever_lies_beside_it(cli, release):
    folder = write(Path("set/a.jsonl").absolute(), saved("jsonl", texts("a", 300))).parent
    write(folder / "notes.txt", "From the archive."), write(folder / "labels.csv", "id,label\n1,good\n")
    other = write(Path("b.jsonl").absolute(), saved("jsonl", texts("b", 300)))
    write(Path("mixed.jsonl"), saved("jsonl", texts("a", 300) + texts("v", 9)))
    cli.settings |= {"eval_tokens": 10**5, "num_iterations": 2}
    for given in ({"data": folder, "run_name": "base"}, {"data": other, "run_name": "branch", "from": "base"}):
        subprocess.run(
            [sys.executable, "-m", "nanochat", "train", *flags(cli.settings | given)],
            cwd="old",
            check=True,
            env=os.environ | {"PYTHONPATH": "."},
        )

    def score(model, *more):
        return cli("eval", "--json", "--model", model, "--what", "bpb", "--tracking", 0, "--dtype", "float32", *more)

    everything = len("".join(texts("a", 300))) // 8  # fewer tokens than it has
    assert score("branch", "--val-data", "mixed.jsonl").json["tokens"] < everything / 2
    for name in ("base", "branch"):
        assert score(name).json["val_bpb"] == pytest.approx(cli.show(name)["val_bpb"])
    shutil.rmtree(Path(os.environ["NANOCHAT_HOME"]) / "trained")
    child = cli.train(run_name="child", data=other, val_data="mixed.jsonl", num_iterations=4, **{"from": "branch"}).json
    assert child["data"]["val_rows"] * cli.settings["max_seq_len"] < everything / 2


@pytest.mark.slow
def test_runs_that_were_split_by_position_resume_on_their_rows_and_are_not_compared_with_new_ones(cli, home, release):
    books = ["\n".join(texts(name, 99)) + "<|endoftext|>The end." for name in "abc"]
    text = write(Path("set/books.jsonl").absolute(), saved("jsonl", books * 2)).parent
    write(text / "dev.jsonl", saved("jsonl", texts("v", 9)))
    talk = write(Path("chats.jsonl").absolute(), jsonl(chats(f"{t[:9]}</s>" for t in texts("a", 40)) * 3))
    train = ["train", *flags(cli.settings | {"data": text, "run_name": None}), "--run-name"]
    tune = {"model": "whole", "data": talk, "num_iterations": 4, "dtype": "float32", "tracking": 0, "report": 0}
    runs = {"whole": train, "cut": train} | dict.fromkeys(["whole-sft", "cut-sft"], ("sft", *flags(tune), "--run-name"))
    for name, words in runs.items():
        done = subprocess.run([sys.executable, "-c", STOPS, *words, name], cwd="old", capture_output=True, text=True)
        assert done.returncode == 75 * ("cut" in name), done.stderr
    for name in ("corpora", "rows", "chat-rows", "tokenizers", "surveys"):
        shutil.rmtree(home / name)

    for name in ("cut", "cut-sft"):
        assert cli.spawn(sys.executable, "-m", "nanochat", *runs[name], name).exits_with(0)
        resumed, whole = cli.show(name), cli.show(name.replace("cut", "whole"))
        assert resumed["attempts"][-1]["from_step"] == 2 and resumed["val_bpb"] == pytest.approx(whole["val_bpb"])
        assert resumed["data"]["rows_sha256"] == whole["data"]["rows_sha256"]
    score = cli("eval", "--json", "--model", "whole", "--what", "bpb", "--tracking", 0, "--dtype", "float32").json
    assert score["val_bpb"] == pytest.approx(cli.show("whole")["val_bpb"])
    assert cli(*train, "new").code == 0
    assert cli("compare", "whole", "new", "--json").json["groups"][1]["verdict"] == "not comparable"
