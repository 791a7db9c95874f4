"""What only the CPU target has: threads, and vectors of several widths."""

import platform

import pytest
import torch

from ruda_compile import ops
from tests.fusion.cases import CASES
from tests.fusion.support import T, TargetInterpreter, assert_matches, example, fused, spec

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["norm_backward", "masked_softmax_with_dropout", "swiglu"])
def test_threads_give_the_same_result_every_time(name, three_threads):
    code, specs, _ = CASES[name]
    function = fused(code, specs)
    interpreter = TargetInterpreter("cpu", CPU, function)
    torch.manual_seed(0)
    inputs = [example(part, {"batch": 7, "length": 301}) for part in specs]
    first, second = (interpreter.results(function, inputs) for _ in range(2))
    assert_matches(first, code(*inputs))
    assert all(map(torch.equal, first, second))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-march=x86-64"])
def test_narrower_vectors_hold_every_type(flags, monkeypatch):
    def mixed(x, small, ids, seed):
        chosen = torch.where(ids > 2, x.double().exp(), small * small * 9)
        kept = ops.uniform(seed, x.shape) < 0.5
        return chosen.sum(-1), (x.softmax(-1) * kept).bfloat16(), kept, small * 100, ids.amax(-1)

    monkeypatch.setenv("RUDA_CXXFLAGS", flags)
    specs = [spec(T, 21, dtype=dtype) for dtype in (torch.float32, torch.int8, torch.int64)]
    specs.append(spec(dtype=torch.int64))
    function = fused(mixed, specs)
    torch.manual_seed(0)
    inputs = [example(part, {"length": 5}) for part in specs]
    assert_matches(TargetInterpreter("cpu", CPU, function).results(function, inputs), mixed(*inputs))
