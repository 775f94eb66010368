import contextlib
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from chats import CASES
from corpora import AWKWARD, COMPRESSIONS, TABLES, saved, write, zstd
from nanochat.data.documents import read_documents
from nanochat.data.readers import Reading, text_file
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError


def read(name, data, column=None, notes=None, encoding=None):
    found = read_documents(write(Path(name), data), name, Reading(TextColumn(column), encoding), notes or Notes())
    return ["".join(document) for _, document in found]


@contextlib.contextmanager
def chunks_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "CHUNK_CHARS", size)
        yield


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", '{"text": "one"}\n{"text": "two"}'),
        ("a.jsonl", '[{"text": "one"},\n {"text": "two"}]'),
        ("a.json", '["one", "two"]'),
        ("a.jsonl", '"one"\n"two"\n'),
        ("a.ndjson", '{\n "text": "one"\n}{"Text": "two"}'),
        ("a.jsonl", '\ufeff{"text": "one"}\n\ufeff{"text": "two"}'),
        ("a.jsonl", '{"id": 1}\n{"text": "one"}\n{}\nnull\n{"text": NaN}\n{"text": "two"}'),
        ("a.json", '{"version": 2, "data": [{"text": "one"}, {"text": "two"}]}'),
        ("a.json", '{"id": {"0": 5, "1": 6}, "text": {"0": "one", "1": "two"}}'),
        ("a.json", '{"id": [5, 6], "text": ["one", "two"]}'),
        ("a.json", '{"5": {"text": "one"}, "6": {"text": "two"}}'),
        ("A.CSV", "text\none\n\ntwo"),
        ("a.csv", "sep=|\nid|text\n1|one\n2|two\n"),
        ("a.csv", ",text,,\n0,one,,\n1,two\n"),
        ("a.csv", 'id, text\n1, "one"\n2, two\n'),
        ("a.csv", "Text\nid,text\n1,one\n2,two\n"),
        ("a.csv", "Text, exported 2024-03-01\nid,text\n1,one\n2,two\n"),
        ("a.csv", "id,text\r1,one\r\ufeffid,text\r2,two\r"),
        ("a.csv", "id\ttext\n1\tone\n2\ttwo\n"),
        ("a.csv", "type,text\ntext,one\ntext,two\n"),
        ("a.csv", "Text\n\nid,text,price ($)\n1,one,3000\n2,two,4000\n"),
        ("a.csv", "Customer reviews,March export\nid,text\n1,one\n2,two\n"),
        ("a.csv", "Reviews, March\ntext\none\ntwo\n"),
        ("a.csv", 'id,text,"Rating\n(1-5)"\n1,one,3\n2,two,4\n'),
        ("a.csv", '"id","text"\n1,one\n\ufeff"id","text"\n2,two\n'),
        ("a.jsonl.gz", '{"text": "one"}\n{"text": "two"}'),
        ("a.jsonl", gzip.compress(b'{"text": "one"}\n{"text": "two"}', mtime=0)),
    ],
)
def test_layouts(name, data):
    assert [text for text in read(name, data) if text] == ["one", "two"]


def test_a_single_column_keeps_its_commas():
    assert read("a.csv", 'text\none, two\n"three; four"\n') == ["one, two", "three; four"]


@pytest.mark.parametrize("kind", TABLES)
def test_another_column_is_asked_for_by_name(kind):
    data = saved(kind, AWKWARD, "Review Body")
    with pytest.raises(UserError, match=r"--text-column.*'Review Body', 'source'"):
        read(f"a.{kind}", data)
    assert read(f"a.{kind}", data, "review_body") == AWKWARD


def test_of_two_columns_that_fit_the_exact_name_picks_one():
    with pytest.raises(UserError, match="'Text', 'text' could each be"):
        read("a.csv", "Text,text\na,b\n")
    assert read("a.csv", "Text,text\na,b\n", "text") == ["b"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": "c"}', "line 3: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b c"}', "line 2: there is no column named 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: the text is a list"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', "line 2: the text is a number"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n{}', "line 1: 'text', 'text' could each be"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2: the text holds half a character"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}\n' * 2, "nanochat sft"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "line 1: this is not JSON (more follows"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 3: this is not JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: there are 3 fields, and the header has 2"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c\nd\n', "line 5: there are 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', 'line 3: a field starts with "'),
        ("a.csv", "id,text\n1,a\ntext,id\nb,2\n", "line 3: the header comes again"),
        ("a.csv", "Unnamed: 0,type,body\n0,text,Hello there\n1,image,A cat on a mat\n", "line 1: there is no column"),
        ("a.csv", 'id,body\n1,"Some\ntext\nhere"\n', "line 1: there is no column"),
        ("a.jsonl", '{"text": "a"}\n{"doc": {"text": "b c"}}', "line 2: there is no column"),
        ("a.csv", "kind,body\ntext,Hello\ntext,There\n", "line 1: there is no column named 'text'"),
        ("a.txt", ("naïve\n" * 3000).encode() + "café".encode("cp1252") + b"!", "line 3001: it is not valid utf-8"),
        ("a.txt", ("いろはにほへと、ちりぬるを。" * 3).encode("shift_jis"), "give --encoding"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.txt", b"a picture:\nPNG\0\0", "line 2: there is a NUL byte"),
        ("a.jsonl.gz", gzip.compress(saved("jsonl"))[:-40], "cannot be read"),
        ("a.jsonl.zst", zstd(saved("jsonl"))[:-40], "cannot be read"),
        ("a.parquet", saved("parquet")[:-40], "cannot be read as parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_broken_or_ambiguous_is_named(name, data, message):
    with pytest.raises(UserError) as refusal:
        read(name, data)
    assert str(refusal.value).startswith(name) and message in str(refusal.value)


@pytest.mark.parametrize("header", ["id\ttext", "text"])
def test_a_tsv_is_quoted_as_a_whole_or_not_at_all(header):
    def tsv(*cells):
        return read("a.tsv", "\n".join([header, *(header.replace("text", cell) for cell in cells)]))

    unquoted = ['"Yes"', '"Hi', 'It is 5"', '"Hi," she said', '"Bye']
    assert tsv(*unquoted) == unquoted
    assert tsv('"Yes"', '"It is 5"""') == ["Yes", 'It is 5"']
    with pytest.raises(UserError, match=r"a\.tsv, line 2: .* joins lines 2 to 3.* CSV or JSONL"):
        tsv('"Hi', 'It is 5"')


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Schloß: „groß“, äöüÄÖÜß"),
        ("cp1250", "Dobrý večer"),
        ("mac_roman", "un café"),
        ("cp1251", "Съешь же ещё булок."),
        ("shift_jis", "いろはにほへと"),
    ],
)
def test_text_that_is_not_unicode_is_refused_until_its_encoding_is_named(encoding, text):
    with pytest.raises(UserError, match=r"a\.csv, line 2: it is not valid utf-8.*--encoding"):
        read("a.csv", saved("csv", [text], encoding=encoding))
    for saved_as in (encoding, "utf-8", "utf-8-sig", "utf-16"):  # a folder may hold them all
        assert read("a.csv", saved("csv", [text], encoding=saved_as), encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
def test_unicode_needs_no_flag(encoding):
    assert read("a.txt", "Ærø på IBM’s".encode(encoding)) == ["Ærø på IBM’s"]


def test_naming_utf8_does_not_make_its_byte_order_mark_text():
    assert read("a.txt", "Ærø".encode("utf-8-sig"), encoding="UTF8") == ["Ærø"]


@pytest.mark.parametrize("text", ["BMW é", "%PDF-1.4 é", "\x1b[0m\x01\x02é", '<meta charset="cp1252">é', "+AGE-", "😀"])
def test_utf8_that_looks_like_something_else_is_still_utf8(text):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string()), pa.binary(), pa.large_binary()]
)
def test_a_tables_kinds_of_string(kind):
    table = pa.table({"id": [1, 2], "text": pa.array(["é", None], kind)})
    pq.write_table(table, "made")
    assert read("a.parquet", Path("made").read_bytes()) == ["é", ""]
    for writer in (pa.ipc.new_stream, pa.ipc.new_file):
        with writer("made", table.schema) as file:
            file.write(table)
        assert read("a.arrow", Path("made").read_bytes()) == ["é", ""]
    with pytest.raises(UserError, match="cannot be read as Arrow"):
        read("a.arrow", Path("made").read_bytes()[:-40])


def test_bytes_that_are_not_utf8_are_refused_by_row():
    pq.write_table(pa.table({"text": [b"a", b"\xff"]}), "made")
    with pytest.raises(UserError, match="row 2: the text is bytes that are not UTF-8"):
        read("a.parquet", Path("made").read_bytes())


def test_a_long_zstd_window_is_answered_with_the_command_that_unpacks_it():
    with pytest.raises(UserError, match=r"zstd -d --long=31 'my notes\.jsonl\.zst'"):
        read("my notes.jsonl.zst", (CASES / "long_window.jsonl.zst").read_bytes())


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("piece", ["word ", "line\n"])
def test_a_record_past_the_limit_is_refused(kind, piece, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_RECORD_CHARS", 2000)
    with chunks_of(100):
        assert read(f"a.{kind}", saved(kind, [piece * 300] * 3)) == [piece * 300] * 3
        with pytest.raises(UserError, match=r"(line|row) \d+: .* over the limit of 2,000 characters"):
            read(f"a.{kind}", saved(kind, ["short", piece * 500]))


def test_an_endless_line_is_refused_at_the_real_limit():
    endless = gzip.compress(b'{"text": "') + gzip.compress(b"a" * 2**24) * 4096  # 64 GB
    with pytest.raises(UserError, match="line 1: a line or record is over the limit of 134,217,728"):
        read("a.jsonl.gz", endless)


WRITABLE = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(str.strip)


@given(st.lists(WRITABLE | st.sampled_from(AWKWARD), min_size=1), st.sampled_from(TABLES), st.integers(1, 40))
@settings(max_examples=80)
def test_any_text_comes_back_as_it_was_saved(texts, kind, chunk):
    assume(kind != "tsv" or not any(text.count("\t") > 1 and "\n" in text for text in texts))  # they look like rows
    with chunks_of(chunk):
        assert read(f"a.{kind}", saved(kind, texts)) == texts


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["text", "Text", "data", ""]), inner),
    max_leaves=8,
)
PIECES = [b"text", b"Text", *(bytes([byte]) for byte in b'\n\r\t ,;"{}[]:\\a1\xe9\xc3\xa9\0'), b"\xff\xfe", b"\x1f\x8b"]


@st.composite
def damaged(draw, kind):
    data = bytearray(draw(st.sampled_from([*COMPRESSIONS.values()]))(saved(kind, AWKWARD)))
    for _ in range(draw(st.integers(1, 4))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@pytest.mark.parametrize("kind", [*TABLES, "txt"])
@given(st.data())
def test_arbitrary_bytes_give_text_or_our_own_error(kind, data):
    content = data.draw(
        st.binary()
        | st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join)
        | JSON.map(json.dumps)
        | damaged("csv" if kind == "txt" else kind)
    )
    try:
        texts = read(f"a.{kind}", content)
    except UserError as error:
        assert str(error).startswith(f"a.{kind}")
    else:
        assert all(text.encode().decode() == text for text in texts)
