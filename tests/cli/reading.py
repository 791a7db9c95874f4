"""Data files, read as the command reads them."""

import json
from contextlib import ExitStack
from dataclasses import astuple

from ruda_compile.cli.data.examples import Text, form_of, read_examples
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.files import open_data


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def data_file(path, encoding=None, **fields):
    return open_data(path, encoding, Fields(list(fields.items())), ExitStack())


def contents(file):
    """Each example without its place; a text as a string."""
    return [
        "".join(example.pieces) if isinstance(example, Text) else astuple(example)[1:]
        for example in read_examples(file, form_of(file))
    ]


def read(path, encoding=None, **fields):
    return contents(data_file(path, encoding, **fields))
