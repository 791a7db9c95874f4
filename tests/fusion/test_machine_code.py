"""The GPU targets' kernels as a GPU would get them: compiled ahead of time, and timed at toy sizes."""

import pytest
import torch

from benchmarks.gpu import fused_kernels
from ruda_compile.codegen.fused_tiling import GpuPlan
from tests.fusion.cases import CASES
from tests.fusion.support import B, T, TargetInterpreter, assert_matches, example, fused, spec
from tests.fusion.test_operators import float_functions, integer_functions, movement, reductions
from tests.kernels.gpu.aot import compile_ahead, recorded_launches

STREAMING = {case.name: case for case in fused_kernels.cases(toy=False)}
QUICK = ("rms_norm_backward", "head_norm_and_rotary", "swiglu_backward", "softmax")
ARCHITECTURES = [90, pytest.param(80, marks=pytest.mark.slow)]


def machine_code(function, specs, target, device, architecture):
    inputs = [example(part, {"batch": 1, "length": 8}) for part in specs]
    with recorded_launches() as launches:
        TargetInterpreter(target, device, function).results(function, inputs)
    return [compile_ahead(launch, architecture) for launch in launches]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("target", fused_kernels.TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in STREAMING]
)
def test_streaming_kernels_use_vectors_and_do_not_spill(name, target, architecture, device):
    case = STREAMING[name]
    main, *finish = machine_code(case.fused(), case.specs, target, device, architecture)
    assert main.has_vector_loads and (main.has_vector_stores or name == "bias_gradient")
    assert [code.spill_bytes for code in (main, *finish) if code.spill_bytes] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", fused_kernels.TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_model_pieces_compile(name, target, device):
    code, specs, _ = CASES[name]
    built = machine_code(fused(code, specs), specs, target, device, 90)
    # The sine of a huge angle uses a small table on the stack.
    assert built and all(code.spill_bytes == 0 or name == "rotary_table" for code in built)


@pytest.mark.slow
@pytest.mark.parametrize("target", fused_kernels.TARGETS)
@pytest.mark.parametrize(
    ("code", "specs"),
    [
        (float_functions, [spec(T)] * 2),
        (float_functions, [spec(T, dtype=torch.float64)] * 2),
        (integer_functions, [spec(T, dtype=torch.int8)] * 2),
        (reductions, [spec(B, T, 20)]),
        (movement, [spec(T, 10), spec(T, 3, dtype=torch.int64)]),
    ],
)
def test_every_operator_compiles(code, specs, target, device):
    assert machine_code(fused(code, specs), specs, target, device, 90)


@pytest.mark.parametrize("target", fused_kernels.TARGETS)
@pytest.mark.parametrize("position", [1, 2])
def test_the_tilings_that_tuning_may_pick_are_right(position, target, device, monkeypatch):
    tilings = GpuPlan.tilings
    monkeypatch.setattr(GpuPlan, "tilings", lambda plan: [tilings(plan)[position]])
    code, specs, _ = CASES["norm_backward"]
    function = fused(code, specs)
    inputs = [example(part, {"batch": 3, "length": 41}) for part in specs]
    with recorded_launches(run=True) as launches:
        assert_matches(TargetInterpreter(target, device, function).results(function, inputs), code(*inputs))
    assert compile_ahead(launches[0], 90).spill_bytes == 0


@pytest.mark.slow
def test_the_benchmark_runs_at_toy_sizes(device):
    rows = fused_kernels.run(device, toy=True)
    assert all(row["kernels"] == 1 and row["error"] < torch.finfo(torch.bfloat16).eps for row in rows)
