"""Checks each hand-written GPU kernel against its reference at the sizes of real models, and times it.

    python -m benchmarks.gpu.library_kernels

Streaming kernels are compared with a copy, counting each input read once and each output written once.
The others are compared with what torch offers for the same job.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.timing import copy_bandwidth, relative_error, seconds
from ruda_compile import ops
from ruda_compile.kernels.gpu.cuda_library import CudaLibrary
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from ruda_compile.kernels.library import AdamWStep, KernelLibrary
from ruda_compile.ops.loss import LossRule

EXACT, FLOAT32, BFLOAT16 = 0.0, 1e-4, 2**-7  # of the largest expected value


@dataclass(frozen=True)
class Sizes:
    """By default a Qwen3-30B-A3B expert layer, and the attention and vocabulary of Llama-3.2-1B."""

    device: torch.device
    tokens: int = 8192
    hidden: int = 2048
    expert_width: int = 768
    experts: int = 128
    choices: int = 8
    vocabulary: int = 128256
    shard: int = 1 << 26
    length: int = 2048
    heads: int = 32

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def routing(self) -> tuple[Tensor, Tensor]:
        """Scores that favour some experts, and each token's choices."""
        scores = self.random(self.tokens, self.experts, dtype=torch.float32)
        scores += self.random(self.experts, dtype=torch.float32) / 4
        return scores, scores.topk(self.choices).indices

    def sorted_pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        return ops.sort_pairs(self.routing()[1], self.experts, self.tokens * self.choices)


@dataclass(frozen=True)
class Case:
    """The first `call` gives `expected`; later ones are only timed."""

    name: str
    call: Callable[[], Any]
    expected: Sequence[Tensor]
    tolerance: float
    moved_bytes: int = 0
    peers: dict[str, Callable[[], Any]] = field(default_factory=dict)


def optimizer_cases(library: KernelLibrary, sizes: Sizes) -> Iterator[Case]:
    first, second = (sizes.random(sizes.shard, dtype=torch.float32) for _ in range(2))
    size, half = first.nbytes, torch.empty_like(first, dtype=torch.bfloat16)

    def sum_into(out: Tensor, *parts: Tensor) -> Tensor:
        library.sum_into(out, parts)
        return out

    yield Case("sum_into, cast", partial(sum_into, half, first), [first.bfloat16()], EXACT, size * 3 // 2)
    yield Case("sum_into, add", partial(sum_into, first, first, second), [first + second], EXACT, size * 3)
    squares = first.double().square().sum()
    yield Case("sum_squares", lambda: library.sums_of_squares([first]).sum(), [squares], FLOAT32, size)
    ratio = torch.tensor(0.9, device=sizes.device)
    yield Case("rescale", partial(library.rescale, first, ratio), [first * ratio], EXACT, size * 2)

    reference, mean, square_mean = first.clone(), torch.zeros_like(first), torch.zeros_like(first)
    reference.grad = second
    torch.optim.AdamW([reference], lr=0.1, weight_decay=0.1).step()

    def adamw() -> Tensor:
        library.adamw([(first, second, mean, square_mean)], AdamWStep(1, 0.1, 0.9, 0.999, 1e-8, 0.1))
        return first

    yield Case("adamw", adamw, [reference], FLOAT32, size * 7)


def loss_cases(library: KernelLibrary, sizes: Sizes) -> Iterator[Case]:
    rows, scale = sizes.tokens // 4, torch.tensor(0.5, device=sizes.device)
    logits, losses = sizes.random(rows, sizes.vocabulary), torch.empty(rows, device=sizes.device)
    labels = torch.randint(sizes.vocabulary, (rows,), device=sizes.device)
    reference = logits.float().requires_grad_()
    expected = ops.cross_entropy(reference, labels, -100, 0.0)
    (gradient,) = torch.autograd.grad(expected.sum() * scale, reference)
    seeds = scale.repeat(rows)

    def cross_entropy() -> tuple[Tensor, Tensor]:
        library.cross_entropy_rows(logits, labels, None, LossRule(-100), seeds, losses)
        return losses, logits

    yield Case(
        "cross_entropy_rows", cross_entropy, [expected.detach(), gradient], BFLOAT16, logits.nbytes * 2
    )

    rows_in, ids = (
        sizes.random(sizes.tokens, sizes.hidden),
        torch.randint_like(labels, sizes.vocabulary).repeat(4),
    )
    table = torch.zeros(sizes.vocabulary, sizes.hidden, device=sizes.device)
    args = rows_in, ids, sizes.vocabulary, -1, table
    call, peers = (
        partial(library.embedding_gradient, *args, table),
        {"torch": lambda: table.index_add_(0, ids, rows_in.float())},
    )
    yield Case("embedding_gradient", call, [ops.embedding_gradient(*args)], FLOAT32, peers=peers)


def routing_cases(library: KernelLibrary, sizes: Sizes) -> Iterator[Case]:
    scores, keys = sizes.routing()
    best = [part[:, : sizes.choices] for part in scores.sort(descending=True, stable=True)]
    peers = {"torch": partial(scores.topk, sizes.choices)}
    yield Case("topk", partial(library.topk, scores, sizes.choices), best, EXACT, peers=peers)

    args = keys, sizes.experts, keys.numel()
    source, place, offsets = ops.sort_pairs(*args)
    peers = {"torch": partial(keys.view(-1).sort, stable=True)}
    yield Case("sort_pairs", partial(library.sort_pairs, *args), [source, place, offsets], EXACT, peers=peers)

    tokens, rows = sizes.random(sizes.tokens, sizes.hidden), sizes.random(len(source), sizes.hidden)
    for op, values, tolerance in [(ops.permute_rows, tokens, EXACT), (ops.combine_rows, rows, BFLOAT16)]:
        call = partial(getattr(library, op.__name__), values, source, place)
        yield Case(op.__name__, call, [op(values, source, place)], tolerance, tokens.nbytes + rows.nbytes)


def grouped_cases(library: KernelLibrary, sizes: Sizes) -> Iterator[Case]:
    """torch's weight gradient is bfloat16 and ours float32, so it is timed both as it is and widened."""
    source, _, offsets = sizes.sorted_pairs()
    theirs = partial(F.grouped_mm, offs=offsets[1:].int())
    for depth, width in [(sizes.hidden, 2 * sizes.expert_width), (sizes.expert_width, sizes.hidden)]:
        rows, gradient = sizes.random(len(source), depth), sizes.random(len(source), width)
        weights, shape = sizes.random(sizes.experts, width, depth), f"{depth} -> {width}"
        for role, left, right in [
            ("forward", rows, weights.transpose(1, 2)),
            ("input gradient", gradient, weights),
        ]:
            call, expected = (
                partial(library.grouped_matmul, left, right, offsets),
                ops.grouped_matmul(left, right, offsets),
            )
            peers = {"torch": partial(theirs, left, right)}
            yield Case(f"grouped_matmul, {shape}, {role}", call, [expected], BFLOAT16, peers=peers)
        narrow = partial(theirs, gradient.T, rows)
        peers = {"torch": narrow, "torch_widened": lambda narrow=narrow: narrow().float()}
        call, expected = (
            partial(library.grouped_outer, gradient, rows, offsets),
            ops.grouped_outer(gradient, rows, offsets),
        )
        yield Case(f"grouped_outer, {shape}", call, [expected], FLOAT32, peers=peers)


def attention_cases(library: KernelLibrary, sizes: Sizes) -> Iterator[Case]:
    """Forward and backward. torch gets a padded batch as transformers gives it: with a dense mask."""
    batch, length = sizes.tokens // sizes.length, sizes.length
    query, gradient = (sizes.random(batch, length, sizes.heads, 64) for _ in range(2))
    key, value = (sizes.random(batch, length, sizes.heads // 4, 64) for _ in range(2))
    position = torch.arange(length, device=sizes.device)
    padded = position < length - torch.arange(batch, device=sizes.device)[:, None] * (length // 16)
    dense = (position[:, None] >= position) & padded[:, None, None, :]

    def both_ways(forward: Callable[..., Any], backward: Callable[..., Any], key_mask: Tensor | None) -> Any:
        args = query, key, value, None, key_mask, True, 0.125
        result, statistics = forward(*args)
        return result, *backward(gradient, result, statistics, *args)

    def theirs(mask: Tensor | None) -> Any:
        leaves = [part.transpose(1, 2).requires_grad_() for part in (query, key, value)]
        result = F.scaled_dot_product_attention(*leaves, mask, is_causal=mask is None, enable_gqa=True)
        return torch.autograd.grad(result, leaves, gradient.transpose(1, 2))

    for name, key_mask, mask in [("attention, causal", None, None), ("attention, padded", padded, dense)]:
        call = partial(both_ways, library.attention, library.attention_backward, key_mask)
        expected = both_ways(ops.attention, ops.attention_backward, key_mask)
        yield Case(name, call, expected, 2 * BFLOAT16, peers={"torch": partial(theirs, mask)})


def measure(case: Case, device: torch.device, bandwidth: float) -> dict[str, Any]:
    results = case.call()
    pairs = zip([results] if isinstance(results, Tensor) else results, case.expected, strict=True)
    error = torch.tensor([relative_error(*pair) for pair in pairs]).max().item()
    taken = seconds(case.call, device)
    row = {"name": case.name, "error": error, "correct": error <= case.tolerance, "seconds": taken}
    if case.moved_bytes:
        rate = case.moved_bytes / taken
        row |= {"gigabytes_per_second": rate / 1e9, "share_of_copy": rate / bandwidth}
    return row | {f"speedup_over_{name}": seconds(peer, device) / taken for name, peer in case.peers.items()}


def run(device: torch.device, toy: bool) -> list[dict[str, Any]]:
    """One row for each kernel and target. On the CPU, call it inside `emulated_cuda()`."""
    torch.manual_seed(0)
    sizes = Sizes(device, 16, 32, 16, 4, 2, 100, 3000, 16, 4) if toy else Sizes(device)
    bandwidth = copy_bandwidth(device, toy)
    streaming = [optimizer_cases, loss_cases, routing_cases]
    # The CUDA target's grouped products and attention are the Triton target's.
    targets = [
        ("triton", TritonLibrary(), [*streaming, grouped_cases, attention_cases]),
        ("cuda", CudaLibrary(), streaming),
    ]
    return [
        {"target": target, **measure(case, device, bandwidth), "copy_gigabytes_per_second": bandwidth / 1e9}
        for target, library, families in targets
        for family in families
        for case in family(library, sizes)
    ]


if __name__ == "__main__":
    for measured in run(torch.device("cuda", 0), toy=False):
        print(json.dumps(measured))
