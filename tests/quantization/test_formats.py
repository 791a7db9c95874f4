"""Packing, and the generated kernels that unpack, bit for bit."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ruda_compile as rc
from ruda_compile.errors import UnsupportedError
from ruda_compile.ops.packed import NF4_CODEBOOK, dequantize_awq, dequantize_nf4
from ruda_compile.quantization.formats import NF4
from ruda_compile.storage.lazy import in_memory
from tests.fusion.conftest import device, runner
from tests.fusion.support import B, fused, left_to_torch, spec
from tests.hf.lora_models import adapted
from tests.models import causal_model, token_batch
from tests.nn.experts.models import SOFTMAX, Stack
from tests.quantization.reference import awq, dense_twin, nf4

__all__ = ["device", "runner"]


@pytest.mark.parametrize(("shape", "block_size"), [((8, 48), 64), ((7, 9), 6), ((3, 5), 64), ((5, 4), 2)])
def test_any_range_of_nf4_is_that_of_the_whole(shape, block_size):
    torch.manual_seed(0)
    matrix = torch.randn(shape)
    matrix[0] = 0
    parts, expected = NF4(block_size).encode(in_memory(matrix), "weight"), nf4(matrix, block_size)
    for part, whole in zip(parts.values(), expected, strict=False):
        assert torch.equal(part.full(), whole)
        for start, stop in torch.randint(len(whole) + 1, (20, 2)).sort().values.tolist():
            assert torch.equal(part.read(start, stop), whole[start:stop])


def test_nf4_takes_the_lower_code_on_a_tie_and_code_7_for_zeros_and_padding():
    matrix = torch.tensor([[1.0, NF4_CODEBOOK[8] / 2, 0, 0, -2]])
    parts = NF4(2).encode(in_memory(matrix), "weight")
    assert parts["codes"].full().tolist() == [0xF7, 0x77, 0x07]
    assert parts["scales"].full().tolist() == [1, 0, 2]


def test_awq_columns_are_interleaved_in_their_word():
    codes, zeros = torch.tensor([[0x75316420]]).int(), torch.zeros(1, 1).int()
    assert dequantize_awq(codes, zeros, torch.ones(1, 8), torch.float32).tolist() == [list(range(8))]


def run_fused(runner, code, stacks):
    function = fused(code, [spec(B, *stack.shape[1:], dtype=stack.dtype) for stack in stacks])
    assert not left_to_torch(function)
    return runner(function).results(function, stacks)[0]


@pytest.mark.parametrize(
    ("shape", "block_size", "dtype"), [((8, 48), 64, torch.bfloat16), ((7, 9), 6, torch.float32)]
)
def test_nf4_kernels_unpack_a_stack(runner, shape, block_size, dtype):
    *stacks, expected = map(
        torch.stack, zip(*(nf4(torch.randn(shape), block_size) for _ in range(3)), strict=True)
    )
    found = run_fused(
        runner,
        lambda codes, scales: dequantize_nf4.reference(codes, scales, shape, block_size, dtype),
        stacks,
    )
    assert torch.equal(found, expected.to(dtype))


@pytest.mark.parametrize("scale_dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_awq_kernels_unpack_a_stack_and_round_as_the_scales_do(runner, scale_dtype):
    parts, matrices = zip(*(awq(12, 24, 4, scale_dtype) for _ in range(3)), strict=True)
    stacks = [torch.stack([own[key] for own in parts]) for key in parts[0]]
    assert (stacks[0] < 0).any()
    found = run_fused(runner, lambda a, b, c: dequantize_awq.reference(a, b, c, torch.float32), stacks)
    assert torch.equal(found, torch.stack(matrices).mT)


def packed_layers(model):
    return {name.rpartition(".")[0] for name, _ in model.named_parameters() if name.endswith("_codes")}


def test_heads_routers_embeddings_and_adapters_stay_dense():
    assert packed_layers(rc.quantize(Stack(SOFTMAX))) == {"blocks.0.mlp.experts", "blocks.1.mlp.experts"}
    assert packed_layers(rc.quantize(Stack(SOFTMAX), layers=["0.mlp.router", "head"])) == {
        "blocks.0.mlp.router",
        "head",
    }
    model = adapted(causal_model("qwen2"), target_modules=["q_proj"], modules_to_save=["o_proj"])
    kinds = {name.rpartition(".")[2] for name in packed_layers(rc.quantize(model))}
    assert kinds == {"base_layer", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_a_packed_model_runs_in_eager_and_survives_copying(kind):
    dense, batch = (
        adapted(causal_model(kind), target_modules="all-linear", fan_in_fan_out=kind == "gpt2"),
        token_batch(2, 7),
    )
    packed = rc.quantize(copy.deepcopy(dense), block_size=16)
    expected = dense_twin(dense, packed, 16)(**batch).loss
    assert abs(expected - dense(**batch).loss) > 1e-3
    torch.testing.assert_close(pickle.loads(pickle.dumps(packed))(**batch).loss, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "awq"}, "an AWQ checkpoint loads by weights="),
        ({"block_size": 7}, "block_size is 7"),
        ({"layers": ["q_proj", "missing"]}, "layer is named missing"),
        ({"layers": ["lm_head"]}, "lm_head is tied"),
        ({}, "model.layers.1.mlp.up_proj.weight holds NaN or infinity"),
    ],
)
def test_a_refusal_leaves_the_model_dense(options, message):
    model = causal_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    with pytest.raises(rc.RudaError, match=message):
        rc.quantize(model, **options)
    assert not packed_layers(model)


def test_a_model_with_nothing_to_pack_is_refused():
    with pytest.raises(UnsupportedError, match="no dense linear or expert layer"):
        rc.quantize(rc.quantize(nn.Linear(4, 4)))
