"""Tells the user's code from that of libraries, and finds the names that it mentions."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from ruda_compile.tracing.source import is_library

_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})


class Mentions(NamedTuple):
    """`names` may be attributes. `called` are the globals that are used for nothing but a call."""

    names: frozenset[str]
    globals: frozenset[str]
    called: frozenset[str]
    imports: frozenset[str]


class OwnCode:
    """An installed package counts as the user's if it defines one of `parts`, unless it is torch's kind."""

    def __init__(self, parts: Iterable[Any]) -> None:
        modules = {str(getattr(part, "__module__", None)) for part in parts}
        self._packages = {name.partition(".")[0] for name in modules if not is_library(name)}
        self._packages -= sys.stdlib_module_names

    def __bool__(self) -> bool:
        return bool(self._packages)

    def has(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        if package in self._packages:
            return True
        file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
        installed = file.startswith(_INSTALLED) or "site-packages" in file
        return not (installed or is_library(package) or package in sys.stdlib_module_names)


@cache
def mentions(code: CodeType) -> Mentions:
    codes = list(_nested(code))
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    strings = {constant for each in codes for constant in each.co_consts if isinstance(constant, str)}
    loads = [each for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    # The lowest bit of LOAD_GLOBAL's argument prepares a call.
    values = {each.argval for each in loads if each.opname == "STORE_GLOBAL" or not (each.arg or 0) & 1}
    used = frozenset(each.argval for each in loads)
    return Mentions(
        frozenset(
            {name for each in codes for name in each.co_names} | set(filter(str.isidentifier, strings))
        ),
        used,
        used - values,
        frozenset(each.argval for each in instructions if each.opname == "IMPORT_NAME"),
    )


@cache
def digest(code: CodeType) -> str:
    """The same for the same source, wherever its file lies."""
    plain = (bool, int, float, str, tuple)
    parts = [
        (each.co_code, each.co_names, [value for value in each.co_consts if isinstance(value, plain)])
        for each in _nested(code)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
