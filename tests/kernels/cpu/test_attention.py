"""Attention and its gradients."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ruda_compile import ops
from tests.kernels.cpu.reference import assert_matches, exact, matrix, spans, wild_starts

pytestmark = pytest.mark.usefixtures("threads")
# The backward reads the rounded result, so in bfloat16 it has two roundings behind it.
GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 2**-7}


def heads(batches, positions, count, channels, dtype, layout="rows"):
    return matrix(batches * positions, count * channels, dtype, layout).view(
        batches, positions, count, channels
    )


def inputs(shape, dtype, layout="rows"):
    batches, queries, keys, query_heads, key_heads, channels, value_channels = shape
    return (
        heads(batches, queries, query_heads, channels, dtype, layout),
        heads(batches, keys, key_heads, channels, dtype, layout),
        heads(batches, keys, key_heads, value_channels, dtype, layout),
    )


def check(library, *args):
    dtype = args[0].dtype
    result, statistics = library.attention(*args)
    assert_matches(result, exact(ops.attention, *args)[0], dtype)
    gradient = torch.randn_like(result).transpose(1, 2).contiguous().transpose(1, 2)
    backward = gradient, result, statistics, *args
    expected = exact(ops.attention_backward, *backward)
    for found, wanted in zip(library.attention_backward(*backward), expected, strict=True):
        assert_matches(found, wanted, dtype, GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 7, 7, 2, 2, 22, 22),
        (1, 200, 200, 6, 2, 64, 64),
        (2, 70, 131, 2, 1, 24, 80),
        (1, 131, 33, 1, 1, 128, 5),
        (3, 1, 9, 4, 4, 32, 32),
        (0, 5, 5, 2, 1, 8, 8),
        (2, 0, 5, 2, 1, 8, 8),
        (2, 5, 0, 2, 1, 8, 8),
    ],
    ids=str,
)
def test_shapes(library, dtype, shape, causal):
    check(library, *inputs(shape, dtype), None, None, causal, 0.2)


@pytest.mark.parametrize("causal", [True, False])
def test_dropout(library, dtype, causal):
    parts, seeds = inputs((2, 70, 131, 4, 2, 24, 16), dtype), torch.randint(2**62, (2, 70, 4)).mT
    check(library, *parts, None, torch.rand(2, 131) > 0.2, causal, 0.2, None, None, None, 0.3, seeds)


@pytest.mark.parametrize("layout", ["columns", "scattered"])
def test_strided_inputs(library, layout):
    check(library, *inputs((2, 37, 37, 4, 2, 22, 18), torch.float32, layout), None, None, True, 0.2)


@pytest.mark.parametrize("causal", [True, False])
def test_padding_and_queries_that_see_nothing(library, dtype, causal):
    position = torch.arange(150)
    key_mask = torch.stack([position >= 110, position < 40, position < 0, position % 3 > 0], 1).T
    check(library, *inputs((4, 150, 150, 2, 1, 22, 22), dtype), None, key_mask, causal, 0.2)


@pytest.mark.parametrize("causal", [True, False])
def test_keys_that_the_bias_hides_from_a_whole_block(library, causal):
    """A band, a few far keys, and queries that see nothing."""
    query, key = torch.arange(200)[:, None], torch.arange(301)
    seen = (((query - key).abs() < 20) | (key == query // 4 + 251)) & (query // 64 != 1)
    bias = torch.randn(2, 1, 200, 301).masked_fill(~seen, -torch.inf)
    check(library, *inputs((2, 200, 301, 2, 1, 22, 22), torch.float32), bias, None, causal, 0.2)


@pytest.mark.parametrize("shape", [(2, 4, 70, 110), (1, 4, 70, 110), (2, 1, 1, 110), (1, 1, 70, 1)], ids=str)
def test_bias_broadcasts_and_may_hide_keys(library, dtype, shape):
    bias = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -torch.inf).to(dtype)
    check(library, *inputs((2, 70, 110, 4, 2, 22, 22), dtype), bias, None, False, 0.2)


@pytest.mark.parametrize("masks", ["", "padding", "bias"])
def test_packed_documents_and_sliding_windows(library, dtype, masks):
    starts = spans(300)
    key_mask = torch.rand(len(starts), 300) < 0.7 if masks == "padding" else None
    bias = torch.randn(1, 2, 300, 300).to(dtype) if masks == "bias" else None
    check(library, *inputs((len(starts), 300, 300, 2, 1, 22, 22), dtype), bias, key_mask, True, 0.2, starts)


@pytest.mark.parametrize("causal", [True, False])
def test_some_queries_with_their_own_first_and_last_keys(library, dtype, causal):
    position = torch.cat([torch.arange(40), torch.arange(150, 300)]).int()
    starts = torch.stack([position * 0, position - 50, position * 0 + 300])
    stops = torch.stack([position + 1, position + 120, position * 0])
    parts = inputs((3, 190, 300, 2, 1, 22, 22), dtype)
    check(library, *parts, None, torch.rand(3, 300) < 0.9, causal, 0.2, starts, stops)


@pytest.mark.parametrize("biased", [False, True])
def test_soft_cap(library, dtype, biased):
    bias = torch.randn(1, 2, 130, 130).to(dtype) if biased else None
    check(library, *inputs((2, 130, 130, 2, 1, 22, 22), dtype), bias, None, True, 0.7, None, None, 2.0)


def test_each_packed_document_is_attended_as_if_alone_and_reads_no_other(library):
    query, key, value = inputs((1, 170, 170, 2, 1, 22, 22), torch.float32)
    key[:, :70] = value[:, :70] = torch.nan
    starts = torch.tensor([[0] * 70 + [70] * 100], dtype=torch.int32)
    result, _ = library.attention(query, key, value, None, None, True, 0.2, starts)
    alone = (part[:, 70:].double().transpose(1, 2) for part in (query, key, value))
    expected = scaled_dot_product_attention(*alone, is_causal=True, scale=0.2, enable_gqa=True)
    assert_matches(result[:, 70:], expected.transpose(1, 2), torch.float32)


def test_wild_starts_read_nothing_outside_the_tensors(library):
    args = *inputs((3, 150, 150, 2, 1, 22, 22), torch.float32), None, None, True, 0.2, wild_starts(3, 150)
    result, statistics = library.attention(*args)
    assert result.isfinite().all()
    assert not library.attention_backward(result, result, statistics, *args)[0].isnan().all()


@pytest.mark.parametrize("bias_heads", [1, 6])
def test_one_query_of_grouped_heads(library, bias_heads):
    bias, key_mask = torch.randn(2, bias_heads, 1, 250), torch.rand(2, 250) < 0.8
    check(library, *inputs((2, 1, 250, 6, 2, 22, 18), torch.float32), bias, key_mask, False, 0.2)


def test_a_row_masked_by_the_lowest_finite_bias_is_uniform_in_both_directions(library):
    bias = torch.zeros(1, 1, 9, 9)
    bias[..., :3] = bias[..., :2, :] = torch.finfo(torch.float32).min
    check(library, *inputs((1, 9, 9, 2, 1, 22, 22), torch.float32), bias, None, False, 0.2)


def test_a_nan_query_spoils_its_own_row_only(library):
    query, key, value = inputs((1, 9, 9, 1, 1, 22, 22), torch.float32)
    query[0, 4, 0, 0] = torch.nan
    result, _ = library.attention(query, key, value, None, None, True, 0.2)
    assert result.isnan().any(3).flatten().tolist() == [row == 4 for row in range(9)]


def test_agrees_with_scaled_dot_product_attention(library):
    parts = inputs((2, 130, 130, 6, 2, 32, 32), torch.float32)
    expected = scaled_dot_product_attention(
        *(part.double().transpose(1, 2) for part in parts), is_causal=True, enable_gqa=True
    )
    result, _ = library.attention(*parts, None, None, True, 32**-0.5)
    assert_matches(result, expected.transpose(1, 2), torch.float32)
