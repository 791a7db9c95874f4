"""Data files, read as the command reads them."""

import json
from contextlib import ExitStack
from dataclasses import astuple
from itertools import groupby

import numpy as np

from ruda_compile.cli.data.examples import Text, form_of, read_examples
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.sources import open_data


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def data_file(path, encoding=None, **fields):
    (file,) = open_data(path, encoding, Fields(list(fields.items())), ExitStack())
    return file


def contents(file):
    """Each example without its place; a text as a string."""
    return [
        "".join(example.pieces) if isinstance(example, Text) else astuple(example)[1:]
        for example in read_examples(file, form_of(file))
    ]


def read(path, encoding=None, **fields):
    return contents(data_file(path, encoding, **fields))


def marked(rows, tokenizer):
    """Each row as text, with «» around the tokens that are learned."""
    batches = (rows.batch(np.array([row])) for row in range(len(rows)))
    pairs = (
        zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True) for batch in batches
    )
    return [
        "".join(
            ("«{}»" if learned else "{}").format(tokenizer.decode([token for token, _ in run]))
            for learned, run in groupby(row, lambda pair: pair[1] != -100)
        )
        for row in pairs
    ]
