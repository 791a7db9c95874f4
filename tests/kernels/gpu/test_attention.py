"""Attention against its reference. The vendors' kernels need a GPU; the generated ones do not."""

import pytest
import torch

from ruda_compile import ops
from ruda_compile.kernels.gpu import attention as gpu_attention
from ruda_compile.kernels.gpu.attention import GpuAttention, PlannedShapes
from ruda_compile.kernels.gpu.triton_attention import masked_attention, masked_attention_backward
from tests.kernels.cpu.reference import spans, wild_starts
from tests.kernels.gpu.checks import assert_matches, random

# Fused kernels round the probabilities to bfloat16 too, and not only the result.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6}


def without_bias(function, position):
    return lambda *args: function(*args[:position], *args[position + 1 :])


GENERATED = without_bias(masked_attention, 3), without_bias(masked_attention_backward, 6)


def inputs(device, dtype, queries, keys, width, value_width):
    query = random(2, 4, queries, width, dtype=dtype, device=device).transpose(1, 2)
    key, value = (random(2, keys, 2, size, dtype=dtype, device=device) for size in (width, value_width))
    key_mask = torch.ones(2, keys, dtype=torch.bool, device=device)
    key_mask[0, : keys // 2] = key_mask[1, -3:] = False  # under a causal mask, the first queries see nothing
    return query, key, value, key_mask


def check(forward, backward, *args):
    expected, _ = ops.attention(*args)
    gradient = torch.randn_like(expected)
    result, statistics = forward(*args)
    gradients = backward(gradient, result, statistics, *args)

    assert statistics.shape == result.transpose(1, 2).shape[:3] and statistics.is_contiguous()
    references = expected, *ops.attention_backward(gradient, result, statistics, *args)
    for actual, reference in zip((result, *gradients), references, strict=True):
        assert_matches(actual, reference, TOLERANCE[reference.dtype])


@pytest.mark.parametrize(("queries", "keys", "causal"), [(150, 150, True), (9, 70, False), (70, 9, True)])
def test_generated_attention(device, queries, keys, causal):
    query, key, value, key_mask = inputs(device, torch.bfloat16, queries, keys, 32, 32)
    check(*GENERATED, query, key, value, None, key_mask, causal, 0.2, None)


@pytest.mark.parametrize(
    ("precision", "length", "widths", "rows"),
    [
        (torch.bfloat16, 300, (32, 32), [3, 5]),
        (torch.bfloat16, 150, (192, 128), [3, 5]),
        (torch.float32, 70, (22, 12), [1, 6]),
    ],
    ids=["bf16", "wide", "fp32"],
)
def test_generated_attention_within_spans(device, precision, length, widths, rows):
    query, key, value, key_mask = inputs(device, precision, length, length, *widths)
    key_mask = key_mask if precision == torch.float32 else None
    check(*GENERATED, query, key, value, None, key_mask, True, 0.2, spans(length)[rows].to(device))


@pytest.mark.parametrize(("precision", "cap"), [(torch.bfloat16, None), (torch.float32, 2.0)])
def test_generated_attention_of_some_queries_with_their_own_last_keys(device, precision, cap):
    query, key, value, key_mask = inputs(device, precision, 70, 200, 32, 32)
    position = torch.cat([torch.arange(30), torch.arange(160, 200)]).int().to(device)
    starts, stops = torch.stack([position * 0, position - 70]), torch.stack([position + 1, position + 9])
    check(*GENERATED, query, key, value, None, key_mask, True, 0.2, starts, stops, cap)


def test_generated_attention_with_dropout(device, dtype):
    query, key, value, key_mask = inputs(device, dtype, 70, 70, 32, 32)
    seeds = torch.randint(2**62, (2, 70, 4), device=device).mT
    check(*GENERATED, query, key, value, None, key_mask, True, 0.2, None, None, None, 0.3, seeds)
    assert GpuAttention().kernel_for(query, key, value, None, None, True, None, None, 0.3) == "generated"


def test_wild_starts_keep_generated_attention_inside_its_tensors(device):
    query, key, value, _ = inputs(device, torch.bfloat16, 70, 70, 32, 32)
    args = query, key, value, None, True, 0.2, wild_starts(2, 70).to(device)
    result, statistics = masked_attention(*args)
    assert result.isfinite().all()
    assert masked_attention_backward(result, result, statistics, *args)[0].shape == query.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "masks",
    [
        "",
        "causal",
        "causal padding",
        "padding",
        "bias",
        "causal padding bias",
        "causal spans",
        "causal spans bias",
    ],
)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 70, 64, 64),
        (300, 300, 64, 64),
        (37, 37, 22, 22),
        (37, 50, 24, 16),
        (5, 9, 64, 64),
        (150, 150, 256, 256),
        (150, 150, 192, 128),
        (150, 150, 96, 96),
    ],
    ids=str,
)
def test_vendor_attention(device, dtype, masks, shape):
    query, key, value, key_mask = inputs(device, dtype, *shape)
    bias = random(1, 4, *shape[:2], dtype=dtype, device=device)
    bias[:, :, 2] = bias[:, :, :, 1] = -torch.inf
    chosen = bias if "bias" in masks else None, key_mask if "padding" in masks else None, "causal" in masks
    starts = spans(shape[0])[[1, 4]].to(device) if "spans" in masks else None
    attention = GpuAttention()

    check(attention.forward, attention.backward, query, key, value, *chosen, 0.2, starts)


@pytest.mark.parametrize(
    ("kernel", "widths"),
    [("flash", (64, 64)), ("flash", (192, 128)), ("cudnn", (64, 64)), ("efficient", (22, 12))],
)
def test_vendor_calls_fit_torchs_shape_rules(monkeypatch, kernel, widths):
    query, key, value, key_mask = inputs(torch.device("meta"), torch.bfloat16, 37, 37, *widths)
    args = query, key, value, None, key_mask if kernel == "efficient" else None, True, 0.2
    args += (spans(37)[:2].to("meta") if kernel == "efficient" else None,)
    attention = GpuAttention()
    monkeypatch.setattr(attention, "kernel_for", lambda *_: kernel)

    results = attention.forward(*args)
    results += attention.backward(results[0], *results, *args)

    expected = *ops.attention.shape_rule(*args), query, key, value
    assert [(part.shape, part.dtype) for part in results] == [(part.shape, part.dtype) for part in expected]
    assert all(part.is_contiguous() for part in results)


@pytest.mark.parametrize(("batch", "length"), [(0, 4), (2, 0)])
def test_empty_attention(library, device, batch, length):
    query = torch.zeros(batch, length, 2, 8, device=device)
    check(library.attention, library.attention_backward, query, query, query, None, None, True, 1.0)


def test_only_the_first_shape_and_recurring_ones_get_a_cudnn_graph():
    shapes = PlannedShapes()

    assert shapes.admits("first")
    assert not any(shapes.admits(call // 64 % 1000) for call in range(640_000))
    admitted = [shapes.admits(("padded", call // 64 % 8)) for call in range(8192)]
    assert not any(admitted[:512]) and all(admitted[-512:])
    assert shapes.admits("first")


@pytest.mark.parametrize("widths", [(96, 96), (192, 128), (256, 256)])
def test_real_models_heads_stay_on_the_tiled_kernels(widths):
    query, key, value, key_mask = inputs(torch.device("meta"), torch.bfloat16, 99, 99, *widths)
    assert GpuAttention().kernel_for(query, key, value, None, None, True) == "flash"
    assert GpuAttention().kernel_for(query, key, value, None, key_mask, True) == "generated"


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "kernel"),
    [
        (704, 704, False, "flash"),
        (512, 320, False, "flash"),
        (320, 512, False, "cudnn"),
        (704, 704, True, "cudnn"),
        (700, 700, False, "cudnn"),
    ],
)
def test_cudnn_gets_no_unmasked_half_tile_of_keys(monkeypatch, queries, keys, causal, kernel):
    monkeypatch.setattr(gpu_attention, "_suits_cudnn", lambda *_: True)
    query, key, value, _ = inputs(torch.device("meta"), torch.bfloat16, queries, keys, 64, 64)

    assert GpuAttention().kernel_for(query, key, value, None, None, causal) == kernel


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_very_negative_scores_leave_the_gradients_finite(device):
    query, key, value, _ = inputs(device, torch.bfloat16, 320, 320, 64, 64)
    query[..., 0], key[..., 0] = 30, -30
    attention, args = GpuAttention(), (query, key, value, None, None, False, 0.2)

    gradients = attention.backward(value.repeat(1, 1, 2, 1), *attention.forward(*args), *args)

    assert all(gradient.isfinite().all() for gradient in gradients)
