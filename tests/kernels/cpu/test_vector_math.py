"""The elementary functions and number formats of vector.h, as scalars and as vectors."""

import ctypes

import pytest
import torch

from ruda_compile.toolchain.cpp import load_libraries
from ruda_compile.toolchain.render import render

FUNCTIONS = ["exp", "log", "tanh", "erf", "sigmoid"]
FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16}
LOOPS = """
RUDA_EXPORT void scalar_{name}(const {source}* x, {target}* y, int64_t n) {{
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) y[i] = narrow<{target}>({function}(widen(x[i])));
}}
RUDA_EXPORT void vector_{name}(const {source}* x, {target}* y, int64_t n) {{
  for (int64_t i = 0; i < n; i += lanes<float>) {{
    int count = min<int64_t>(n - i, lanes<float>);
    store(y + i, {function}(load(x + i, count)), count);
  }}
}}
"""


@pytest.fixture(scope="module", params=["scalar", "vector"])
def apply(request):
    loops = [LOOPS.format(name=name, function=name, source="float", target="float") for name in FUNCTIONS]
    for name in FORMATS:
        loops.append(LOOPS.format(name=f"to_{name}", function="", source="float", target=name))
        loops.append(LOOPS.format(name=f"from_{name}", function="", source=name, target="float"))
    (library,) = load_libraries([render("cpu/vector.h") + "using namespace ruda;" + "".join(loops)])

    def run(name, values, dtype=torch.float32):
        result = torch.empty_like(values, dtype=dtype)
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (values, result))
        library[f"{request.param}_{name}"](*pointers, ctypes.c_int64(len(values)))
        return result

    return run


@pytest.fixture(scope="module")
def floats():
    every_exponent = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    ends = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0, 1e-45, 88.72, 88.73, -103.9])
    return torch.cat([every_exponent, torch.linspace(-5, 5, 200001), ends])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_over_all_floats(apply, floats, name):
    exact = getattr(torch, name)(floats.double())
    rounded, result = exact.float(), apply(name, floats)
    finite = rounded.isfinite()
    torch.testing.assert_close(result[~finite], rounded[~finite], equal_nan=True)
    ulp = torch.nextafter(rounded.abs(), torch.tensor(torch.inf)) - rounded.abs()
    assert ((result - exact).abs() / ulp)[finite].max() < 2.5


@pytest.mark.parametrize("name", FORMATS)
def test_conversions_match_torch(apply, floats, name):
    dtype = FORMATS[name]
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = (halves[1:].float() + halves[:-1].float()) / 2
    values = torch.cat([floats, ties])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(apply(f"from_{name}", halves), halves.float(), **exactly)
    torch.testing.assert_close(apply(f"to_{name}", values, dtype), values.to(dtype), **exactly)
