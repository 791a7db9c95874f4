"""Shows what a run is about to learn."""

import re
from itertools import groupby
from typing import Any

from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.rows import Rows
from ruda_compile.cli.tasks import CLASSIFICATION, DPO

_MOST_FILES = 3
_MOST_PARTS = 8
_CHARACTERS_AT_EACH_END = 160
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def preview(loader: Loader, rows: Rows) -> list[str]:
    """The fields that were chosen, and the first sequence with its learned tokens marked."""
    files = {str(use): name for name, use in reversed(loader.uses.items())}
    lines = [f"{name}: {use}" for use, name in reversed(files.items())][:_MOST_FILES]
    if keys := loader.findings.unused_keys:
        lines.append(f"The chat template does not show these keys of messages: {', '.join(keys):.300}.")
    lines.append(f"The first example; «marked» tokens are learned: {_example(loader, rows, 0)}")
    if loader.task == DPO:
        lines.append(f"It is preferred to: {_example(loader, rows, 1)}")
    # Data must not steer the terminal.
    return [_UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], line) for line in lines]


def _example(loader: Loader, rows: Rows, index: int) -> str:
    tokens, marks = rows.store.read(*rows.spans[index].tolist())
    if loader.task == CLASSIFICATION:
        return f"{_decoded(loader.tokenizer, tokens.tolist())} «{loader.classes[rows.classes[index]]}»"
    parts = [
        ("«{}»" if learned else "{}").format(_decoded(loader.tokenizer, [token for token, _ in run]))
        for learned, run in groupby(zip(tokens.tolist(), marks.tolist(), strict=True), lambda pair: pair[1])
    ]
    return "".join(
        parts if len(parts) <= _MOST_PARTS else [*parts[: _MOST_PARTS - 2], " [...] ", *parts[-2:]]
    )


def _decoded(tokenizer: Any, tokens: list[int]) -> str:
    text: str = tokenizer.decode(tokens)
    end = _CHARACTERS_AT_EACH_END
    return text if len(text) < 3 * end else f"{text[:end]} [...] {text[-end:]}"
