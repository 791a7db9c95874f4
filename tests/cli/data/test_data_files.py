"""However a file is saved, it gives the clean file's records, or its name, the line and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
import tracemalloc
import zipfile
from contextlib import ExitStack
from functools import partial

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from ruda_compile.cli.data import examples, json_files, tables, text
from ruda_compile.cli.data.fields import TEXT, Fields
from ruda_compile.cli.data.sources import open_data
from ruda_compile.errors import UsageError
from tests.cli.reading import contents, data_file, read, write_records

RECORDS = [
    {"id": 1, "prompt": "Café\u2028au lait?", "completion": " Yes; or, no"},
    {"id": 2, "prompt": '"Two"\n\nlines\t', "completion": "a|b"},
]
PAIRS = [(record["prompt"], record["completion"], "") for record in RECORDS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def delimited(separator, header=("id", "prompt", "completion")):
    table = io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows(
        [header, *map(dict.values, RECORDS)]
    )
    return table.getvalue()


LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n\n  \n" for record in RECORDS)
SAVED = {
    "lines.jsonl": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "commas.csv": delimited(","),
    "semicolons.CSV": "sep=;\n" + delimited(";") + ";;\n\n",
    "bars.csv": "\nMy data\n\n" + delimited("|", ("ID", " Prompt ", "RESPONSE")),
    "tabs.tsv": delimited("\t"),
    "tabs.txt": delimited("\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_saved_form_gives_the_same_records(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(SAVED[name], encoding=encoding, newline=line_end)
            assert read(tmp_path / name) == PAIRS, (encoding, line_end)
    zstd = partial(pyarrow.compress, codec="zstd", asbytes=True)
    for suffix, compress in {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": zstd,
    }.items():
        (tmp_path / f"{name}.{suffix}").write_bytes(compress(SAVED[name].encode()))
        assert read(tmp_path / f"{name}.{suffix}") == PAIRS, suffix


def read_all(name, training=True):
    with ExitStack() as cleanup:
        return [
            each for source in open_data(name, None, Fields(), cleanup, training) for each in contents(source)
        ]


@pytest.mark.parametrize(
    ("records", "expected"), [(RECORDS, PAIRS), ([{"messages": CHAT}] * 2, [(CHAT, None, {}, ())] * 2)]
)
def test_what_pandas_and_datasets_write_reads_the_same(tmp_path, records, expected):
    frame, rows = pandas.DataFrame(records), datasets.Dataset.from_list(records)
    writers = {
        "default.json": frame.to_json,
        **{
            f"{form}.json": partial(frame.to_json, orient=form)
            for form in ("records", "split", "index", "table")
        },
        "lines.json": partial(frame.to_json, orient="records", lines=True),
        "frame.csv": frame.to_csv,
        "frame.tsv": partial(frame.to_csv, sep="\t"),
        "frame.csv.zip": frame.to_csv,
        "frame.parquet": frame.to_parquet,
        "frame.feather": frame.to_feather,
        "rows.jsonl": rows.to_json,
        "rows.csv": rows.to_csv,
        "rows.parquet": rows.to_parquet,
        "saved": partial(rows.save_to_disk, num_shards=2),
    }
    for name, write in writers.items():
        write(str(tmp_path / name))
        assert read_all(tmp_path / name) == expected, name
    assert read_all(tmp_path / "saved" / "*.arrow") == expected


def test_each_option_reads_its_own_split(tmp_path):
    splits = {"train": ["a", "b"], "test": ["c"]}
    saved = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "saved")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "README.md").write_text("Not data.")
    with zipfile.ZipFile(tmp_path / "shards.zip", "w") as archive:
        for split, texts in splits.items():
            for number, each in enumerate(texts):
                shard = write_records(tmp_path / "shards" / f"{split}-{number}.jsonl", [{"text": each}])
                archive.write(shard, shard.name)

    for name in ("saved", "shards", "shards.zip"):
        assert (read_all(tmp_path / name), read_all(tmp_path / name, False)) == (["a", "b"], ["c"])
        assert read_all(f"{tmp_path / name}:test") == ["c"]
        with pytest.raises(UsageError, match="has no split 'dev', but train, test"):
            read_all(f"{tmp_path / name}:dev")


def test_a_hub_name_goes_to_datasets_and_a_mistyped_file_does_not(tmp_path, monkeypatch):
    asked = []

    def load_dataset(*arguments):
        asked.append(arguments)
        return {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "extra")}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert (read_all("owner/name"), read_all("owner/name:small:extra")) == (["train"], ["extra"])
    with pytest.raises(UsageError, match="No such file"):
        read_all("private/notes.jsonl")
    assert asked == [("owner/name", None), ("owner/name", "small")]


def test_an_encoding_leaves_a_unicode_file_alone(tmp_path):
    for encoding in ("cp1252", "utf-8", "utf-16"):
        (tmp_path / "a.txt").write_text("Café", encoding=encoding)
        assert read(tmp_path / "a.txt", "cp1252") == ["Café"]


def test_a_field_that_would_be_lost_is_refused_until_it_is_named(tmp_path):
    record = {"id": "a-1", "prompt": "Sum up.", "context": "It rained.", "completion": "Wet."}
    path = write_records(tmp_path / "a.jsonl", [record])
    with pytest.raises(UsageError, match=r"line 1: the field 'context' .* would not be learned"):
        read(path)
    (file,) = open_data(path, None, Fields(ignored=["Context"]), ExitStack())
    assert contents(file) == [("Sum up.", "Wet.", "")]


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "commas.csv"])
def test_joined_files_are_read_as_one(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode("utf-8-sig") * 2)
    assert read(tmp_path / name) == PAIRS * 2


def test_plain_text_is_one_document(tmp_path):
    story = "First, text, and then more.\n\nCafé\n"
    for encoding, named in (("utf-16", None), ("cp1252", "cp1252")):
        (tmp_path / "a.txt").write_text(story, encoding=encoding, newline="\r\n")
        assert read(tmp_path / "a.txt", named) == [story]
    with pytest.raises(UsageError, match="no text encoding"):
        read(tmp_path / "a.txt", "klingon")


def test_parquet_with_blank_rows_and_nested_columns(tmp_path):
    rows = [RECORDS[0], dict.fromkeys(RECORDS[0]), RECORDS[1]]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "pairs", row_group_size=2)
    parquet.write_table(pyarrow.table({"Messages": [CHAT]}), tmp_path / "chats.parquet")
    parquet.write_table(pyarrow.table({"text": ["a", "b"], "label": [1, None]}), tmp_path / "gap.parquet")

    assert read(tmp_path / "pairs") == PAIRS
    assert read(tmp_path / "chats.parquet") == [(CHAT, None, {}, ())]
    with pytest.raises(UsageError, match=r"gap\.parquet, row 2: the label is null"):
        read(tmp_path / "gap.parquet")


def test_a_pipe_is_read_whole(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[LINES.encode()], daemon=True).start()
    with ExitStack() as cleanup:
        assert contents(*open_data(tmp_path / "pipe", None, Fields(), cleanup)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\none, two; three\n"four, five"\n', ["one, two; three", "four, five"]),
        ("a.csv", 'text, label\n"a, b", 1.0\nc, TRUE\n', [("a, b", None, "1"), ("c", None, "true")]),
        ("a.csv", "text,label\ne\u0301,e\u0301", [("e\u0301", None, "\xe9")]),
        ("a.tsv", 'source\ttarget\n"Go," he\tsaid"\n', [('"Go," he', 'said"', "\n")]),
        ("a.tsv", 'text\tlabel\n"a\t0\nb"\t1\n', [('"a', None, "0"), ('b"', None, "1")]),
        ("a.json", '["a", null, "b"]', ["a", "b"]),
        ("a.jsonl", '{"text": "a"}\nnull\n{"text": null}\n"b"', ["a", "b"]),
        ("a.jsonl", '{"text": "a", "label": true, "text_pair": "b"}', [("a", "b", "true")]),
        ("a.jsonl", '{"text": "a", "source": "web"}\n{}\n{"Text": " "}\n{"TEXT": "b"}', ["a", "b"]),
        ("a.jsonl", '{"prompt": "6 x 7", "completion": 42, "text": "both"}', [("6 x 7", "42", "")]),
        ("a.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"', [(CHAT, None, {}, ())]),
        ("a.jsonl", json.dumps({"prompt": CHAT[:1], "completion": CHAT[1:]}), [(CHAT, None, {}, ())]),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "Hi"}, '
            '{"role": "Assistant", "content": [{"type": "text", "text": "Hello"}]}]}',
            [(CHAT, None, {}, ())],
        ),
    ],
)
def test_kinds_of_records(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert read(tmp_path / name) == expected


def test_fields_can_be_named_and_joined(tmp_path):
    records = [{"Task": "Add", "input": each, "output": "3", "text": "x"} for each in ("1, 2", "", None)]
    path = write_records(tmp_path / "a.jsonl", records)
    fields = Fields([("prompt", "task"), ("prompt", "input"), ("completion", "output")])

    pairs = contents(*open_data(path, None, fields, ExitStack()))

    assert pairs == [("Add\n\n1, 2", "3", ""), ("Add", "3", ""), ("Add", "3", "")]
    with pytest.raises(UsageError, match="line 1: no field 'body'"):
        read(path, text="body")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt holds no text"),
        ("a.csv", b"text\n\n", "a.csv holds no text"),
        ("a.jsonl", b'\n{"text": ""}\n', "a.jsonl holds no text"),
        ("a.txt", b"one\r\n" * 50_000 + b"caf\xe9 two", "a.txt, line 50001: not valid utf-8.*--encoding"),
        ("a.txt", b"one line\ntwo\0", "a.txt, line 2: a NUL byte"),
        ("a.txt.gz", gzip.compress(b"text")[:-9], "damaged compressed file"),
        ("a.xlsx", b"PK", "xlsx files are not read"),
        ("a.parquet", b"PAR1 and no more", "a.parquet: cannot be read as Parquet"),
        ("a.json", b'[\n{"text": "a"},\n', "line 3, column 1: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",}', "a.jsonl, line 3, column 1[34]: not JSON"),
        ("a.jsonl", b'{"text": "a\n{"text": "b"}', "line 2, column 3: not JSON .* begins on line 1"),
        ("a.jsonl", b'{"text": "a"}\n7', "line 2: not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field 'text' .its fields: 'body'.*--field"),
        ("a.jsonl", b'{"source": "a", "target": "b"}\n{"source": "c"}', "line 2: no field 'target'"),
        ("a.jsonl", b'{"text": ["a", 1]}\n{}', "line 1: 'text' is .*, not a string"),
        ("a.csv", b"text,source,target\na,b,c", "line 2: both `text`, and `source` with `target`"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", b'{"messages": "Hi"}', "line 1: 'messages' is \"Hi\", not a list"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1, message 1: .* lacks a role or a content"),
        ("a.jsonl", b'{"text": ' + b"[" * 200_000, "line 1: nested more than 100"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 100 + b"]" * 100 + b"}", "line 1: nested more than 100"),
        ("a.csv", b"a,b\n1,2", "line 2: no field 'text' .its fields: 'a', 'b'"),
        ("a.csv", b"text,Text\n1,2", "line 2: two fields are called 'text'"),
        ("a.csv", b'text,label\n"a\nb",1\nc, d,0', "line 4: 3 cells, but the header has 2"),
        ("a.csv", b'text,label\na,1\n"b,0\nc,1', "line 3: a cell opens with a quote"),
        ("a.csv", b"text,label\na,1\nb,", 'line 3: the label is ""'),
        ("a.csv", b"text;label\na;0,75", 'line 2: the label is "0,75"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [("a.jsonl", '\n{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a\n")],
)
def test_an_endless_record_is_refused_at_the_limit(tmp_path, monkeypatch, name, start, filling):
    monkeypatch.setattr(json_files, "MOST_HELD_CHARACTERS", 100_000)
    for module in (tables, text):
        monkeypatch.setattr(module, "MOST_CHARACTERS", 100_000)
    # Reading on to the end would give another error.
    (tmp_path / name).write_text(start + filling * 1_000_000 + "\0")
    with pytest.raises(UsageError, match=r"line 2: (a record of more than|JSON that does not end)"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.jsonl", "", '{"text": "%s"}\n', ""), ("a.csv", "id,text\n", "1,%s\n", ""), ("a.txt", "", "%s", "")],
)
def test_a_large_file_is_never_held_whole(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("a" * 10_000) * 2_000 + end)

    tracemalloc.start()
    read_back = examples.read_examples(data_file(tmp_path / name), TEXT)
    characters = sum(len(piece) for example in read_back for piece in example.pieces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert characters == 20_000_000
    assert peak < 2_000_000
