"""Pieces of models, forward and backward, with the most kernels that each may take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from ruda_compile import ops
from tests.fusion.support import B, T, spec

BF16, I64 = torch.bfloat16, torch.int64


class Case(NamedTuple):
    code: Callable
    specs: list
    kernels: int


CASES: dict[str, Case] = {}


def case(*specs, kernels=1):
    def register(code):
        CASES[code.__name__] = Case(code, list(specs), kernels)
        return code

    return register


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def norm_gradients(gradient, x, scale, weight):
    inner, normal = gradient.float() * weight, x * scale
    result = scale * (inner - normal * (inner * normal).mean(-1, keepdim=True))
    return result.to(x.dtype), (gradient * normal).flatten(0, -2).sum(0)


@case(spec(B, T, 72), spec(B, T, 72), spec(72))
def residual_and_norm(x, update, weight):
    total = x + update
    return total, rms_norm(total, weight), total.pow(2).mean(-1)


@case(spec(B, T, 256, dtype=BF16), spec(256, dtype=BF16))
def norm_in_bf16(x, weight):
    return rms_norm(x, weight)


@case(spec(B, T, 200), spec(B, T, 200), spec(B, T, 1), spec(200), spec(B, T, 200))
def norm_backward(gradient, x, scale, weight, residual):
    d_x, d_weight = norm_gradients(gradient, x, scale, weight)
    return d_x + residual, d_weight, gradient.sum((0, 1))


@case(spec(B, T, 37), spec(37), spec(37))
def layer_norm(x, weight, bias):
    return functional.layer_norm(x, (37,), weight, bias)


@case(spec(B, T, 96), spec(32), spec(1, T, 32), spec(1, T, 32))
def head_norm_and_rotary(q, weight, cos, sin):
    q = rms_norm(q.unflatten(-1, (3, 32)), weight).transpose(1, 2)
    return (q * cos[:, None] + rotate(q) * sin[:, None]).transpose(1, 2)


@case(spec(B, T, 3, 32), spec(B, T, 3, 32), spec(B, T, 3, 1), spec(32), spec(1, T, 32), spec(1, T, 32))
def head_norm_and_rotary_backward(gradient, x, scale, weight, cos, sin):
    gradient = gradient.transpose(1, 2)
    gradient = gradient * cos[:, None] - rotate(gradient * sin[:, None])
    return norm_gradients(gradient.transpose(1, 2), x, scale, weight)


@case(spec(B, T, 2, 48), spec(T, 32), spec(T, 32))
def partial_interleaved_rotary(q, cos, sin):
    kept, turned = q.transpose(1, 2).split([16, 32], -1)
    turned = turned.unflatten(-1, (16, 2)).transpose(3, 4).flatten(-2)
    return torch.cat([kept, turned * cos + rotate(turned) * sin], -1).transpose(1, 2)


@case(spec(B, T, 40, dtype=BF16), spec(B, T, 40, dtype=BF16))
def swiglu(gate, up):
    return functional.silu(gate) * up


@case(spec(T, 24), spec(T, 48))
def merged_swiglu_backward(gradient, both):
    gate, up = both.chunk(2, -1)
    sigmoid = gate.sigmoid()
    d_gate = gradient * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([d_gate, gradient * gate * sigmoid], -1), gate * sigmoid * up


@case(spec(B, T, 20), spec(dtype=I64))
def gelu_and_dropout(x, seed):
    kept = ops.uniform(seed, x.shape) >= 0.25
    return functional.gelu(x, approximate="tanh") * kept * (4 / 3), functional.gelu(x)


@case(spec(B, 2, T, T), spec(B, T, dtype=torch.bool), spec(dtype=I64))
def masked_softmax_with_dropout(scores, visible, seed):
    position = torch.arange(scores.shape[-1], device=scores.device)
    seen = (position[:, None] >= position) & visible[:, None, None, :]
    weights = torch.where(seen, scores * 0.5, torch.finfo(scores.dtype).min).softmax(-1)
    return weights, weights * (ops.uniform(seed, weights.shape) >= 0.1)


@case(spec(B, 9001), spec(B, dtype=I64), kernels=2)
def loss_of_long_rows(logits, labels):
    chosen = logits.log_softmax(-1).gather(1, labels[:, None]).squeeze(1)
    return torch.where(labels != 3, -chosen, 0).sum(), (labels != 3).sum()


@case(spec(B, 9001))
def softmax_of_long_rows(logits):
    return logits.softmax(-1)


@case(spec(B, T, dtype=I64), spec(5, 24), spec(64, 24), spec(24))
def embeddings_and_norm(ids, table, positions, weight):
    steps = torch.arange(ids.shape[1], device=ids.device)
    total = functional.embedding(ids, table) + functional.embedding(steps, positions)
    return total, rms_norm(total, weight)


@case(spec(B, T, dtype=I64))
def shifted_labels(labels):
    return torch.cat([labels, labels.new_full((labels.shape[0], 1), -100)], 1)[:, 1:].flatten()


@case(spec(B, 6, T, 16))
def grouped_heads_gradient(gradient):
    return gradient.unflatten(1, (2, 3)).sum(2).transpose(1, 2)


@case(spec(B, T, 24))
def position_embedding_gradient(gradient):
    return gradient.sum(0) * 2


@case(spec(T, 2), spec(T, 2, dtype=I64), spec(T, 12))
def router_backward(gradient, chosen, weights):
    spread = torch.zeros_like(weights).scatter_add(1, chosen, gradient)
    return weights * (spread - (spread * weights).sum(-1, keepdim=True))


@case(spec(T, 40), spec(T, 2, dtype=I64))
def group_mask(scores, groups):
    mask = scores.new_zeros(scores.shape[0], 5).scatter(1, groups, 1)
    mask = mask[:, :, None].expand(-1, 5, 8).reshape(-1, 40)
    return scores.masked_fill(~mask.bool(), -torch.inf)


@case(spec(T, 2, 24), spec(T, 2), spec(T, 24), kernels=2)
def weighted_experts(rows, weights, gradient):
    spread = gradient[:, None]
    return (rows * weights[..., None]).sum(1), spread * weights[..., None], (spread * rows).sum(-1)


@case(spec(1, T, dtype=I64), spec(8))
def rotary_table(positions, frequencies):
    angles = positions[..., None].float() * frequencies
    angles = torch.cat([angles, angles], -1)
    return angles.cos(), angles.sin()


@case(spec(B, T, 5000))
def bias_gradient(gradient):
    return gradient.sum((0, 1)), gradient * 2


@case(spec(B, 12), spec(T, 12))
def join_of_symbolic_rows(first, second):
    return torch.cat([first, second * 2, first]).flip(0)


@case(spec(B, 4, 4), kernels=3)
def sinkhorn(matrix):
    matrix = matrix.exp()
    for _ in range(2):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + 1e-6)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + 1e-6)
    return matrix


@case(spec(B, T, 4, 32), spec(B, T, 2, 32), spec(B, T, 2, 32), spec(T, 1, 32))
def merged_projection_gradient(query, key, value, sin):
    return torch.cat([part.flatten(2) for part in (rotate(query * sin), rotate(key * sin), value)], -1)


@case(spec(B, T, 3, 32), spec(T, 1, 16))
def interleaved_rotary_backward(gradient, cos):
    first, second = gradient.chunk(2, -1)
    empty = torch.zeros_like(gradient)
    return empty.slice_scatter(first * cos, 3, 0, None, 2) + empty.slice_scatter(second * cos, 3, 1, None, 2)
