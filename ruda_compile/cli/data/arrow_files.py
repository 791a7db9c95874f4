"""Reads Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.records import Record, records_of
from ruda_compile.cli.data.text import open_bytes
from ruda_compile.errors import UsageError

_PARQUET, _ARROW_FILE, _ARROW_STREAM = ARROW_MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_ROWS_AT_ONCE = 128


def read_arrow(path: Path, name: str) -> Iterator[Record]:
    import pyarrow

    row = 0
    try:
        with open_bytes(path, name) as content:
            for batch in _batches(content):
                for first in range(0, len(batch), _ROWS_AT_ONCE):
                    for fields in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                        row += 1
                        yield from records_of(f"{name}, row {row}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        place = f"{name}, after row {row}" if row else name
        cause = " ".join(str(error).split()).rstrip(".")
        raise UsageError(
            f"{place}: cannot be read as Parquet or Arrow ({cause}). Copy or write it again."
        ) from error


def _batches(content: Any) -> Iterator[Any]:
    """With no threads, since the ranks are forked from this process."""
    import pyarrow
    from pyarrow import ipc, parquet

    start, alone = content.peek(8), ipc.IpcReadOptions(use_threads=False)
    if start.startswith(_ARROW_STREAM):
        yield from ipc.open_stream(content, options=alone)
        return
    source = content if content.seekable() else pyarrow.BufferReader(content.read())
    if start.startswith(_ARROW_FILE):
        reader = ipc.open_file(source, options=alone)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
