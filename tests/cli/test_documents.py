import pytest

from ruda_compile.cli.documents import read_documents
from ruda_compile.cli.options import UsageError

RECORDS = '{"text": "Café\u2028au lait", "id": 1}\n\n  \n{"text": " "}\n{"text": "two\\nlines"}\n'
DOCUMENTS = ["Café\u2028au lait", "two\nlines"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_saved_form_gives_the_same_documents(tmp_path, encoding, line_end):
    records, text = tmp_path / "data.jsonl", tmp_path / "data.txt"
    records.write_text(RECORDS, encoding=encoding, newline=line_end)
    text.write_text("Café\n\nau lait\n", encoding=encoding, newline=line_end)

    assert read_documents(records) == DOCUMENTS
    assert read_documents(text) == ["Café\n\nau lait\n"]


def test_records_are_recognised_under_any_name(tmp_path):
    (tmp_path / "data.txt").write_text(RECORDS, encoding="utf-8")
    assert read_documents(tmp_path / "data.txt") == DOCUMENTS


def test_joined_files_keep_no_byte_order_mark(tmp_path):
    (tmp_path / "data.jsonl").write_bytes(RECORDS.encode("utf-8-sig") * 2)
    assert read_documents(tmp_path / "data.jsonl") == DOCUMENTS * 2


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "data.txt").write_text("Café", encoding="cp1252")
    assert read_documents(tmp_path / "data.txt", "cp1252") == ["Café"]
    with pytest.raises(UsageError, match="no text encoding"):
        read_documents(tmp_path / "data.txt", "klingon")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.jsonl", b'\n{"text": ""}\n', "a.jsonl holds no text"),
        ("a.txt", b"one\ncaf\xe9 two", "a.txt, line 2: not valid utf-8.*--encoding"),
        ("a.txt", b"one line\ntwo\0", "a.txt, line 2: a NUL byte"),
        ("a.csv", b"text\nhello", "a.csv: tables are not read"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: a JSON array"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",}', "a.jsonl, line 3, column 1[34]: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n"b"', "line 2: not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field 'text' .its fields: 'body'"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
        pytest.param("a.jsonl", b'{"text": ' + b"[" * 200_000, "line 1", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_documents(tmp_path / name)
