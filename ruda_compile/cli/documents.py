"""Reads a data file into documents: a plain text is one, and so is each JSON Lines record."""

import json
from collections.abc import Iterator
from pathlib import Path

from ruda_compile.cli.options import UsageError

_TEXT_FIELD = "text"
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# Read as plain text, these would train the model on their markup.
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_RECORD_FORM = f'Write one object a line, such as {{"{_TEXT_FIELD}": "..."}}.'


def read_documents(path: Path, encoding: str | None = None) -> list[str]:
    """The file's documents, with no blank one among them."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise UsageError(f"{path}: tables are not read. Convert it to JSON Lines. {_RECORD_FORM}")
    text = _read_text(path, encoding)
    holds_records = path.suffix.lower() in _JSON_LINES_SUFFIXES or _starts_with_record(text)
    documents = [text for text in (_record_texts(path, text) if holds_records else [text]) if text.strip()]
    if not documents:
        raise UsageError(f"{path} holds no text. Give --data a text or JSON Lines file with some in it.")
    return documents


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Give --data a text or JSON Lines file."
        ) from error
    encoding = encoding or json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise UsageError(f"{encoding!r} is no text encoding. Try --encoding utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: not valid {error.encoding}. Save the file as UTF-8 text, "
            "or name its encoding, as in --encoding cp1252."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: a NUL byte, so this is not text. Save it as UTF-8 text.")
    # Joining files leaves byte-order marks in the middle.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _starts_with_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _record_texts(path: Path, text: str) -> Iterator[str]:
    # Not splitlines(): that also splits at characters which JSON strings may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield _record_text(line, f"{path}, line {number}")


def _record_text(line: str, place: str) -> str:
    if line.lstrip().startswith("["):
        raise UsageError(f"{place}: a JSON array, not JSON Lines. {_RECORD_FORM}")
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise UsageError(f"{place}, column {error.colno}: not JSON ({error.msg}). {_RECORD_FORM}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place}: cannot be read as JSON ({error}). {_RECORD_FORM}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{place}: not a JSON object. {_RECORD_FORM}")
    if _TEXT_FIELD not in record:
        fields = ", ".join(map(repr, record)) or "none"
        raise UsageError(f"{place}: no field {_TEXT_FIELD!r} (its fields: {fields}). {_RECORD_FORM}")
    value = record[_TEXT_FIELD]
    if not isinstance(value, str):
        raise UsageError(f"{place}: {_TEXT_FIELD!r} is {json.dumps(value):.40}, not a string. {_RECORD_FORM}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place}: {value[error.start]!a} is half of a character. Remove it, or restore its other half."
        ) from error
    return value
