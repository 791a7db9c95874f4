"""A checkpoint's `extra`, with the types that JSON alone would lose: tuples, and keys that are no strings."""

import json
from collections import Counter, OrderedDict
from typing import Any

from ruda_compile.errors import CheckpointError

_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def encoded(extra: Any) -> dict[str, Any]:
    """The fields for a shard's metadata."""
    try:
        plain = json.loads(json.dumps(extra))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"extra cannot be written as JSON: {error}.") from error
    typed = _typed(extra)
    return {"extra": extra} | ({} if typed == _typed(plain) else {"typed_extra": typed})


def decoded(fields: dict[str, Any]) -> Any:
    return _untyped(fields["typed_extra"]) if "typed_extra" in fields else fields["extra"]


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        kind = next(name for name, each in _MAPPINGS.items() if isinstance(value, each))
        return {kind: [[key, _typed(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(_typed, value))}
    return list(map(_typed, value)) if isinstance(value, list) else value


def _untyped(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_untyped, value)) if isinstance(value, list) else value
    ((kind, items),) = value.items()
    if kind == "tuple":
        return tuple(map(_untyped, items))
    return _MAPPINGS[kind]({key: _untyped(item) for key, item in items})
