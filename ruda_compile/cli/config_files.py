"""Reads `--config`: a command's options as YAML, JSON or TOML."""

import argparse
import difflib
import json
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ruda_compile.cli.options import explained, flag_of
from ruda_compile.errors import UsageError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_YAML_NULL = "tag:yaml.org,2002:null"


def fill_from_config(
    options: argparse.Namespace, actions: Iterable[argparse.Action], rivals: Iterable[tuple[str, str]]
) -> None:
    """Sets what the command line has left out. Of two `rivals`, one on the command line overrides both."""
    path, known = options.config, {action.dest: action for action in actions}
    del known["config"]
    found: dict[str, Any] = {}
    for key, value in _entries(path).items():
        name = "_".join(key.lower().replace("-", " ").split())
        if name not in known:
            close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
            raise UsageError(f"{path}: there is no option {key!r:.60}.{close} The keys are those of --help.")
        if name in found:
            raise UsageError(f"{path}: {name} is given twice. Keep one.")
        try:
            found[name] = _parsed(value, known[name])
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{path}: {key} {error}.") from error
    # A switch that cannot be left out is False by default.
    typed = {name for name, action in known.items() if vars(options)[name] not in (None, action.default)}
    for pair in rivals:
        if typed & {*pair}:
            typed |= {*pair}
        elif all(found.get(name) for name in pair):
            raise UsageError(f"{path}: {' and '.join(map(flag_of, pair))} exclude each other. Keep one.")
    vars(options).update({name: own for name, own in found.items() if own is not None and name not in typed})


def _entries(path: Path) -> dict[str, Any]:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise UsageError(f"The name of {path} does not say its format. End it in .yaml, .json or .toml.")
    with explained(f"Cannot read {path}", "Give --config a file of `option: value` entries."):
        entries = read(path.read_bytes())
    if not isinstance(entries, dict) or not entries:
        raise UsageError(f"{path} holds no options. Give each a key and a value, as in `epochs: 2`.")
    return entries


def _parsed(value: Any, action: argparse.Action) -> Any:
    """As the parser would have stored it."""
    if value is None or value == []:
        return None
    if action.nargs == 0:
        if (truth := _TRUTH.get(str(value).strip().lower())) is None:
            raise argparse.ArgumentTypeError(f"needs true or false, not {value!r:.60}")
        return truth
    if action.dest == "field" and isinstance(value, dict):
        value = [f"{role}={_text(name)}" for role, names in value.items() for name in _listed(names)]
    if action.nargs == "+" or action.dest in ("field", "ignore_field"):
        return [_single(each, action) for each in _listed(value)]
    return _single(value, action)


def _single(value: Any, action: argparse.Action) -> Any:
    text = os.path.expanduser(_text(value))  # as a shell would
    parsed = action.type(text) if callable(action.type) else text
    if action.choices is not None and parsed not in action.choices:
        raise argparse.ArgumentTypeError(f"needs one of {', '.join(action.choices)}, not {text!r:.60}")
    return parsed


def _text(value: Any) -> str:
    if type(value) not in (str, int, float) or not str(value).strip():
        raise argparse.ArgumentTypeError(
            f"needs one word or number, not {json.dumps(value, default=str):.60}"
        )
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value).strip()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Both JSON's and YAML's readers would keep the last."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in entries:
            raise ValueError(f"{key} is given twice")
        entries[str(key)] = value
    return entries


def _read_yaml(content: bytes) -> Any:
    """Scalars stay as they were typed. YAML's own types would make 010 eight, and a folder `no` false."""
    import yaml  # type: ignore[import-untyped,unused-ignore]

    def plain(node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return _without_repeats([(plain(key), plain(value)) for key, value in node.value])
        if isinstance(node, yaml.SequenceNode):
            return list(map(plain, node.value))
        return None if node is None or node.tag == _YAML_NULL else node.value

    return plain(yaml.compose(content, yaml.SafeLoader))


_READERS: dict[str, Callable[[bytes], Any]] = {
    ".yaml": _read_yaml,
    ".yml": _read_yaml,
    ".json": lambda content: json.loads(content, object_pairs_hook=_without_repeats),
    ".toml": lambda content: tomllib.loads(content.decode("utf-8-sig")),
}
