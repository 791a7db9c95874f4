"""A run's tokenized data, and how the ranks of a machine come to share one copy of it."""

import hashlib
import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.rows import Rows
from ruda_compile.cli.data.store import TokenStore
from ruda_compile.distributed.control import connect


@dataclass
class Corpus:
    """`stops` end the answers. `template` rendered the chats, unless the tokenizer's own did."""

    rows: Rows
    eval_rows: Rows | None
    classes: list[str]
    stops: set[int]
    template: str | None


def once_a_machine(make: Callable[[], Corpus], identity: str) -> Corpus:
    """Collective. Of a machine's ranks with one `identity`, the first makes it and the others open it."""
    control, key = connect(), hashlib.sha256(f"{socket.gethostname()} {identity}".encode()).hexdigest()
    keys = control.agree("reading the data", lambda: (None, key))[1]
    maker = keys.index(key)
    with ExitStack() as cleanup:

        def offer() -> tuple[Corpus | None, str | None]:
            corpus = make() if control.rank == maker else None
            if corpus is None or keys.count(key) == 1:
                return corpus, None
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ruda-compile-"))
            _write(corpus, Path(folder))
            return corpus, folder

        made, folders = control.agree("reading the data", offer)
        return control.agree(
            "reading the data", lambda: (made or _read(Path(folders[maker])) or make(), None)
        )[0]


def _write(corpus: Corpus, folder: Path) -> None:
    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return value.copy_to(folder / str(id(value))) if isinstance(value, TokenStore) else None

    with (folder / "corpus").open("wb") as file:
        Writer(file).dump(corpus)


def _read(folder: Path) -> Corpus | None:
    """None where containers share a name but not a disk. Only this user's private folder is trusted."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, copy: Any) -> TokenStore:
            return TokenStore.opened(copy)

    with suppress(FileNotFoundError):
        if (status := folder.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            with (folder / "corpus").open("rb") as file:
                corpus: Corpus = Reader(file).load()
            return corpus
    return None
