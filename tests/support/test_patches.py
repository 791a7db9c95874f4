"""An upgrade of a library is checked against `patches.py` and `torch_private.py` alone."""

import ast
import math
import pkgutil
import re

import pytest
import torch

from ruda_compile.support.patches import PATCHED, patched, replaced
from tests import ROOT

SOURCES = [file for folder in ("ruda_compile", "passes") for file in (ROOT / folder).rglob("*.py")]


@pytest.mark.parametrize("owner", [owner for owner in PATCHED if "*" not in owner and owner != "math"])
def test_the_installed_libraries_have_every_name_that_is_patched(owner):
    names = [name for group in PATCHED[owner] for name in group.split()]
    assert [name for name in names if not hasattr(pkgutil.resolve_name(owner), name)] == []


def test_a_patch_is_undone_and_one_that_is_not_listed_is_refused():
    with patched("math", floor=abs):
        assert math.floor(-1.5) == 1.5
    assert math.floor(-1.5) == -2
    with pytest.raises(LookupError, match="does not list forward"):
        patched("torch.nn:Module", forward=None)
    with pytest.raises(LookupError, match="is a library's"):
        replaced(torch.nn.Module, "forward", None)


def code_without_strings(file):
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = ""
    return ast.unparse(tree)


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        (r"unittest", {"patches.py"}),
        # ATen's operators keep their names, with or without an underscore.
        (r"(from )?torch(?!\.ops)(\.\w+)*\._[a-zA-Z]|\.node\._?expr", {"torch_private.py"}),
    ],
)
def test_only_one_file_reaches_into_libraries(pattern, files):
    assert {file.name for file in SOURCES if re.search(pattern, code_without_strings(file))} == files
