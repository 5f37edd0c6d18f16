"""Files as people save them give the records of clean ones. A broken one is named with its line."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.data import json_records
from oslo.data.records import RecordReader

LINES = ["007", "NA", "2024-01-02", "1.10", 'She said, "Blåbær; 蓝莓\u2028🫐"', "=1+1", "a\tb|c"]
TEXTS = [*LINES, "two\nlines"]


def table(separator=",", header=("id", "text"), **options):
    writer = csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n", **options)
    writer.writerows([header, *([index, text][-len(header) :] for index, text in enumerate(TEXTS))])
    return out.getvalue()


def json_lines(key="text", **options):
    return "".join(json.dumps({"id": 1, key: text}, **options) + "\n" for text in TEXTS)


FILES = {
    "a.txt": "\n".join(LINES),
    "a.jsonl": json_lines(ensure_ascii=False),
    "escaped.jsonl": json_lines(),
    "case.JSONL": json_lines(" Text"),
    "blank lines.jsonl": "\n" + json_lines().replace("}\n", "}\n \n"),
    "lines.json": json_lines(indent=1),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"TEXT": text} for text in TEXTS]}),
    "a.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(";"),
    "bars.csv": table("|"),
    "title.csv": "My texts, exported today\n,\n\n" + table(header=("ID", " Text ")) + ",\n\n",
    "one column.csv": table(header=("text",)),
    "one column with semicolons.csv": table(";", header=("text",)),
    "a.tsv": table("\t"),
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE and CR": lambda text: ("\ufeff" + text.replace("\n", "\r")).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


def texts(*names, **options):
    return [record.fields.get("text") for record in RecordReader(**options).read(names)]


def texts_of(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return texts(folder / name, **options)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_texts(tmp_path, name, saved):
    suffix = {"gzip": ".gz", "zstd": ".zst"}.get(saved, "")
    assert texts_of(tmp_path, name + suffix, SAVED[saved](FILES[name])) == (LINES if name == "a.txt" else TEXTS)


@settings(derandomize=True, deadline=None, database=None)
@given(
    written=st.lists(
        st.text(st.characters(exclude_characters="\0\r\ufeff", codec="utf-8")).map("x{}".format), min_size=1
    ),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table_and_json_read_in_small_blocks(written, separator):
    csv.writer(out := io.StringIO(), delimiter=separator).writerows([("text", "n"), *((text, 1) for text in written)])
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(json_records, "_BLOCK", 3):
        assert texts_of(Path(folder), "a.csv", out.getvalue()) == written
        assert texts_of(Path(folder), "a.json", json.dumps([{"text": t, "n": -1.5e10} for t in written])) == written


def test_parquet_globs_and_folders(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": range(len(TEXTS)), "Text": TEXTS}), tmp_path / "2.parquet")
    (tmp_path / "1.txt").write_text("first")
    (tmp_path / "README.md").write_text("not data")
    assert texts(tmp_path) == texts(tmp_path / "[12].*") == ["first", *TEXTS]


def test_a_hub_dataset_is_streamed():
    with mock.patch("datasets.load_dataset", return_value=[{"TEXT": "a"}]) as load:
        assert texts("someone/corpus", subset="en", split="test") == ["a"]
    load.assert_called_once_with("someone/corpus", "en", split="test", streaming=True)


def test_loading_a_hub_dataset_is_reported_to_no_counter():
    def load(name, *arguments, **options):
        datasets.load.increase_load_count(name)
        return [{"text": "a"}]

    with mock.patch("datasets.load_dataset", load), mock.patch("datasets.load.get_session") as session:
        with mock.patch.object(datasets.config, "HF_HUB_OFFLINE", False):
            assert texts("someone/corpus") == ["a"] and not session.called
            load("someone/corpus")
        assert session.called


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    written = ['"Halt," he said.', '"and never closed', "plain", 'ends with "']
    assert texts_of(tmp_path, "a.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in written[:3])) == written[:3]


@pytest.mark.parametrize(("documents", "expected"), [("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\n\nc"])])
def test_documents_of_several_lines(tmp_path, documents, expected):
    assert texts_of(tmp_path, "a.txt", "a\r\nb\r\n\r\n\r\nc\r\n", documents=documents) == expected


def test_a_given_encoding_is_used(tmp_path):
    assert texts_of(tmp_path, "a.txt", "Blåbær".encode("cp1252"), encoding="cp1252") == ["Blåbær"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nBlåbær".encode("cp1252"), "line 2: it is not utf-8.*give its encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: it has a NUL character.*utf-16-le"),
        ("a.txt", "fine\n" + "x" * 101, "line 2: this record is over the limit of 100"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}', "line 3: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "cut', "line 3: it is not valid JSON: Unterminated string"),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "x" * 200 + '"}', "line 2: this record is over the limit"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1: it has 'text' 2 times"),
        ("a.jsonl", '{"body": "a"}\n{"body": "b"}', "line 1: no record has 'text'. This one has 'body'"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .*ends inside its array"),
        ("a.json", "[1]", "line 1: a record must have text, but is a int"),
        ("a.csv", "id,body\n1,a", "line 1: no header has the wanted columns.*id,body"),
        ("a.csv", "id,text\n1,a\n2,b, and more", "line 3: it has 3 cells, and the header has 2"),
        ("a.csv", "id,text\n1,a\nand more", "line 3: it has 1 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b', "line 2: its quotes do not pair up"),
        ("a.csv", 'id,text\n1,"open\n' + "2,b\n" * 99, "line 2: this record is over the limit"),
        ("a.csv", "text,text\na,b", "line 2: it has 'text' 2 times"),
        ("a.txt.gz", gzip.compress(b"abc\n" * 99)[:-9], "damaged or incomplete"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "", "its suffix names no format"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith(("a.", "line")) else "",
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        texts_of(tmp_path, name, content, limit=100)


def test_a_missing_file_is_named_before_any_is_read(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(FileNotFoundError, match=r"no data file at .*b\.txt"):
        RecordReader().read([tmp_path / "a.txt", tmp_path / "b.txt"])
