import pytest

from tests.fusion.cases import CASES
from tests.fusion.support import assert_matches, example, fused, kernels, left_to_torch

SIZES = [(2, 19), (3, 16), (1, 1), (0, 3), (2, 0)]


@pytest.mark.parametrize("name", CASES)
def test_everything_is_fused_into_few_kernels(name):
    code, specs, most = CASES[name]
    function = fused(code, specs)
    assert left_to_torch(function) == []
    assert len(kernels(function)) <= most


@pytest.mark.parametrize("name", CASES)
def test_values_match_eager_at_every_size(name, runner):
    code, specs, _ = CASES[name]
    function = fused(code, specs)
    interpreter = runner(function)
    for batch, length in SIZES:
        inputs = [example(spec, {"batch": batch, "length": length}) for spec in specs]
        assert_matches(interpreter.results(function, inputs), code(*inputs))
