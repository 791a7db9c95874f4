"""What the compilers make of every library kernel, at the sizes of real models. No GPU is needed."""

import pytest
import torch

from ruda_compile.kernels.gpu import grouped_matmul, triton_attention
from ruda_compile.kernels.gpu.cuda_library import CudaLibrary
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.ops.loss import LossRule
from tests.kernels.gpu.aot import compile_ahead, recorded_launches

ARCHITECTURES = [90, pytest.param(80, marks=pytest.mark.slow)]
SHARED_BYTES = {90: 228 << 10, 80: 164 << 10}  # of a multiprocessor
METHODS = [
    *(
        "adamw",
        "combine_rows",
        "embedding_gradient",
        "grouped_matmul",
        "grouped_outer",
        "linear_cross_entropy",
    ),
    *("permute_rows", "rescale", "sort_pairs", "sum_into", "sum_squares", "topk"),
]


def indices(*shape):
    return torch.empty(shape, dtype=torch.int64)


def run_streaming(library, dtype, tokens):
    hidden, shard, scalar = torch.empty(tokens, 2048, dtype=dtype), torch.empty(tokens, 2048), torch.empty(())
    library.adamw([[shard] * 4], AdamWStep(tokens, 1, 0.9, 0.99, 1e-8, 0))
    library.sum_into(hidden, [shard])
    library.sum_into(shard, [shard] * 8)
    library.sums_of_squares([shard]).sum()
    library.rescale(hidden, scalar)
    library.permute_rows(hidden, indices(tokens * 8), indices(tokens, 8))
    library.combine_rows(hidden, indices(tokens), indices(tokens, 8))
    library.embedding_gradient(hidden, indices(tokens), tokens, 1, None)
    logits = torch.empty(tokens, 128256, dtype=dtype)
    for weights, rule in (None, LossRule(-100)), (torch.empty(128256), LossRule(-100, 0.1, 2.0, 30.0)):
        library.cross_entropy_rows(
            logits, indices(tokens), weights, rule, *(torch.empty(tokens) for _ in "ab")
        )


def run_routing(library, dtype, tokens):
    library.topk(torch.empty(tokens, 128, dtype=dtype), 8)
    library.sort_pairs(indices(tokens, 8), 128, tokens * 8)


def run_grouped(library, dtype, tokens, depth=2048, width=1536):
    rows, gradient = torch.empty(tokens, depth, dtype=dtype), torch.empty(tokens, width, dtype=dtype)
    weights = torch.empty(2, depth, width, dtype=dtype)
    library.grouped_matmul(rows, weights, indices(3))
    library.grouped_matmul(gradient, weights.transpose(1, 2), indices(3))
    library.grouped_outer(rows, gradient, indices(3))


def run_attention(tokens, width, dtype=torch.bfloat16, packed=False, *more):
    query, key = (torch.empty(2, heads, tokens, width, dtype=dtype).transpose(1, 2) for heads in (32, 8))
    key_mask, starts = torch.ones(2, tokens, dtype=torch.bool), torch.zeros(2, tokens, dtype=torch.int32)
    args = query, key, key, None if packed else key_mask, True, 0.1, starts if packed else None, *more
    triton_attention.masked_attention_backward(query, *triton_attention.masked_attention(*args), *args)


def compiled(architecture, run, *args):
    with recorded_launches() as launches:
        run(*args)
    codes = [compile_ahead(launch, architecture) for launch in launches]
    assert [code.name for code in codes if code.spill_bytes] == []
    assert [code.name for code in codes if code.shared_bytes > SHARED_BYTES[architecture]] == []
    return codes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_streaming_kernels_move_128_bits_at_a_time(library, dtype, architecture):
    codes = compiled(architecture, run_streaming, library, dtype, 3)

    assert [code.name for code in codes if not code.has_vector_loads] == []
    assert {code.name for code in codes if not code.has_vector_stores} == {
        "sum_squares",
        "embedding_gradient",
    }


def run_split_loss(library, dtype):
    logits, statistics = torch.empty(3, 16032, dtype=dtype), torch.empty(3, 2)
    for weights, cap, seeds in ((None, 0.0, None), (torch.empty(16032), 30.0, torch.empty(3))):
        library.split_cross_entropy_rows(
            logits, indices(3), weights, (0.9, 1e-6, 1.0, cap), seeds, statistics
        )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_of_a_split_head_compiles_with_no_spills(library, architecture):
    codes = compiled(architecture, run_split_loss, library, torch.bfloat16)
    assert {(code.name, code.spill_bytes) for code in codes} == {("split_cross_entropy_rows", 0)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_routing_kernels_use_warp_shuffles(library, architecture):
    codes = {code.name: code for code in compiled(architecture, run_routing, library, torch.float32, 3)}
    assert "SHFL" in codes["scan_counts"].sass
    # Triton 3.9 has one instruction reduce the whole warp.
    assert "SHFL" in codes["topk"].sass or "REDUX" in codes["topk"].sass


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_only_bfloat16_matmuls_use_tensor_cores(dtype, architecture, monkeypatch):
    monkeypatch.setattr(
        grouped_matmul, "hardware", lambda _: grouped_matmul.Hardware(132, has_descriptors=architecture >= 90)
    )
    _, *products = compiled(architecture, run_grouped, TritonLibrary(), dtype, 3)

    assert len(products) == 3
    for code in products:
        assert code.has_vector_loads and code.uses_tensor_cores == (dtype == torch.bfloat16)
        assert ("HGMMA" in code.sass) == (dtype == torch.bfloat16 and architecture == 90)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matmuls_of_odd_widths_compile(dtype, architecture):
    assert compiled(architecture, run_grouped, TritonLibrary(), dtype, 3, 22, 67)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_generated_attention_uses_tensor_cores(architecture, width):
    _, *codes = compiled(architecture, run_attention, 3, width)
    assert len(codes) == 3 and all(code.uses_tensor_cores and code.has_vector_loads for code in codes)


@pytest.mark.parametrize(
    "width", [64, *(pytest.param(width, marks=pytest.mark.slow) for width in (128, 256))]
)
def test_attention_within_spans_fits_hopper(dtype, width):
    _, *codes = compiled(90, run_attention, 3, width, dtype, True)
    assert len(codes) >= 3 and {"HGMMA" in code.sass for code in codes} == {dtype == torch.bfloat16}


@pytest.mark.slow
def test_attention_with_last_keys_and_a_soft_cap_fits_hopper():
    _, *codes = compiled(90, run_attention, 3, 128, torch.bfloat16, True, torch.zeros(2, 3).int(), 50.0)
    assert [code.uses_tensor_cores for code in codes] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 128])
def test_attention_with_dropout_fits_hopper(width):
    _, *codes = compiled(
        90, run_attention, 3, width, torch.bfloat16, False, None, None, 0.1, indices(2, 32, 3)
    )
    assert {"HGMMA" in code.sass for code in codes} == {True}


@pytest.mark.slow
def test_every_tuning_candidate_suits_hopper(library, monkeypatch):
    def launch_all(tuner, device, launch, overwritten=()):
        for candidate in tuner.candidates:
            launch(candidate)
        return tuner.candidates[0]

    monkeypatch.setattr("ruda_compile.toolchain.tuning.Tuner.choose", launch_all)
    compiled(90, run_streaming, library, torch.bfloat16, 3)
    compiled(90, run_grouped, library, torch.bfloat16, 3)
    compiled(90, run_attention, 3, 64)
    compiled(90, run_attention, 3, 256, torch.bfloat16, True)


def test_a_new_length_builds_and_tunes_nothing(library, dtype, monkeypatch):
    def run(tokens):
        for part in (run_streaming, run_routing, run_grouped):
            part(library, dtype, tokens)
        run_attention(tokens, 64)

    with recorded_launches() as launches:
        run(7)
        first = list(launches)
        monkeypatch.setattr("ruda_compile.toolchain.tuning.Tuner.__init__", None)
        for tokens in (1, 16, 129):
            run(tokens)

    assert launches == first


def test_sources_stand_alone(library, dtype):
    texts = library.sources([*METHODS, "attention"], dtype)

    assert any(name.startswith("cross_entropy_rows") for name in texts)
    for name, text in texts.items():
        assert "ruda_compile" not in text and "#include" not in text
        if name.endswith(".py"):
            compile(text, name, "exec")


@pytest.mark.parametrize("kind", [TritonLibrary, CudaLibrary])
def test_prepare_builds_kernels_without_launching_any(device, kind, monkeypatch):
    built, library = [], kind()
    build = library._build
    monkeypatch.setattr(library, "_build", lambda name, *more: (built.append(name), build(name, *more))[1])

    with recorded_launches() as launches:
        library.prepare(["adamw", "linear_cross_entropy"], torch.bfloat16)

    assert {"adamw", "cross_entropy_rows"} <= set(built) and "topk" not in built
    assert launches == []
