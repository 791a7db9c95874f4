"""Building and launching kernels of both kinds, and the tools that prove them without a GPU."""

import sys

import pytest
import torch

from ruda_compile.errors import BuildError
from ruda_compile.toolchain import cuda_compiler
from ruda_compile.toolchain.cuda_kernel import CudaKernel
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TritonKernel, require_triton
from tests.kernels.gpu.aot import CudaLaunch, compile_ahead, recorded_launches
from tests.kernels.gpu.cuda_emulator import EmulationError, emulated_cuda

TRITON = """
import triton
import triton.language as tl


@triton.jit
def normalize(out, values, unused, rows, factor, WIDTH: tl.constexpr):
    at = tl.program_id(0) % rows * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(values + at).to(tl.float32)
    tl.store(out + at, row * factor / tl.sum(row))
"""

CUDA = """
extern "C" __global__ void __launch_bounds__(128)
normalize(bf16* out, const bf16* values, int rows, float factor) {
    const i64 at = (i64)(blockIdx.x % rows) * 1024 + threadIdx.x * 8;
    float row[8], sum = 0;
    load_vector(values + at, row);
    for (float value : row) sum += value;
    sum = block_reduce<128>(sum, Sum());
    for (float& value : row) value = value * factor / sum;
    store_vector(out + at, row);
}
"""


def cuda_kernel(text, name):
    return CudaKernel(render("cuda/common.cuh") + text, name)


def normalize(target, values):
    out, rows = torch.empty_like(values), len(values)
    if target == "triton":
        TritonKernel(TRITON, "normalize").launch(
            (rows,), out, values, None, rows, 3.0, WIDTH=1024, num_warps=4
        )
    else:
        cuda_kernel(CUDA, "normalize").launch((rows,), 128, out, values, rows, 3.0)
    return out


@pytest.mark.parametrize("target", ["triton", "cuda"])
def test_bfloat16_results_are_rounded_to_nearest(device, target):
    values = torch.randint(1, 100, (3, 1024), device=device).bfloat16()
    expected = (values.float() * 3 / values.float().sum(1, keepdim=True)).bfloat16()

    assert (normalize(target, values) != expected).float().mean() < 1e-3


@pytest.mark.parametrize("target", ["triton", "cuda"])
def test_one_build_serves_every_length_with_vector_accesses(target):
    with recorded_launches() as launches:
        for rows in (1, 7, 16):
            normalize(target, torch.empty(rows, 1024, dtype=torch.bfloat16))

    (launch,) = launches
    code = compile_ahead(launch, 90)
    assert code.has_vector_loads and code.has_vector_stores and not code.uses_tensor_cores
    assert code.spill_bytes == 0 and code.registers > 0


def test_local_memory_is_seen():
    text = """extern "C" __global__ void shuffle(int* at) {
        int table[64];
        for (int i = 0; i < 64; ++i) table[at[i]] = i;
        at[0] = table[at[1]];
    }"""
    code = compile_ahead(CudaLaunch(text, "shuffle"), 90)
    assert code.spill_bytes > 0 and not code.has_vector_loads


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("float row[4]; load_vector(values + 1, row); store_vector(values, row);", "misaligned"),
        ("if (threadIdx.x < 32) __syncthreads();", "only some threads"),
        ("if (threadIdx.x % 2) *values = warp_reduce(1.0f, Sum());", "shuffle"),
    ],
)
def test_the_emulator_refuses_what_a_gpu_would(body, fault):
    kernel = cuda_kernel(f'extern "C" __global__ void faulty(float* values) {{ {body} }}', "faulty")
    with emulated_cuda(), pytest.raises(EmulationError, match=fault):
        kernel.launch((1,), 64, torch.zeros(8))


def test_a_compile_error_shows_the_compilers_log():
    with pytest.raises(BuildError, match="undeclared_name"):
        cuda_compiler.cubin('extern "C" __global__ void broken(float* out) { *out = undeclared_name; }', 90)


def test_missing_tools_name_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(BuildError, match="pip install nvidia-cuda-nvrtc"):
        cuda_compiler.find_compiler.__wrapped__()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BuildError, match="pip install triton"):
        require_triton()


@pytest.mark.parametrize(("target", "way_out"), [("triton", "TRITON_INTERPRET=1"), ("cuda", 'target="cpu"')])
def test_cpu_tensors_are_refused(monkeypatch, target, way_out):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BuildError, match=way_out):
        normalize(target, torch.ones(1, 1024, dtype=torch.bfloat16))
