"""A sample of transformers' architectures; `python -m benchmarks.zoo` checks them all."""

import re

import pytest

from benchmarks.zoo.check import AXES, check, check_in_process
from benchmarks.zoo.table import page
from benchmarks.zoo.tiny import architectures
from tests import ROOT

SLOW = (
    "causal/deepseek_v32",
    "causal/falcon",
    "causal/granitemoe",
    "causal/opt",
    "causal/qwen3_5_text",
    "seq2seq/marian",
    "seq2seq/pegasus_x",
    "seq2seq/t5gemma2",
)


@pytest.mark.parametrize(
    "name", ["causal/olmoe", "causal/biogpt", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_an_architecture_matches_eager(ranks, name):
    result = ranks.run(2, check, name)[0]
    experts = "parallel" if "moe" in name or "deepseek" in name else ""
    assert (result["outcome"], result["experts"]) == ("matches", experts)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in SLOW])
def test_an_architecture_is_split_over_an_axis(name, axis):
    result = check_in_process(name, axis)
    assert result["outcome"] == "matches" and result["split"] >= (0.3 if axis == "pipeline" else 0.9)


def test_a_refusal_is_listed_with_its_cause():
    listed = page({"causal/blt": check_in_process("causal/blt", "data")})
    assert re.search(r"causal/blt \| refused .* at modeling\\_blt.py:\d+: its control", listed)
    assert "| causal | 0 of 1 | 0 |" in listed


def test_the_manual_lists_every_architecture():
    text = (ROOT / "docs" / "reference" / "models.md").read_text()
    assert re.findall(r"^\| (\w+/\S+) \|", text, re.MULTILINE) == architectures()
