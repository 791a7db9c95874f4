"""The arithmetic and the bytes of a node or a bucket, as functions of its sizes."""

from functools import lru_cache

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.layout import Bucket, Layout
from ruda_compile.ir.sharding import RANK_ON
from ruda_compile.ir.sizes import Size, evaluate, symbol
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of, tensor_specs
from ruda_compile.mesh import Mesh
from ruda_compile.ops.finite_masks import VANISHING

aten = torch.ops.aten

# A memory budget allows for one expert rank receiving this many times its even share of the pairs.
ROUTING_IMBALANCE = 1.5
_NOMINAL_SIZES = {"batch": 4, "tokens": 4096, "sent": 4096, "received": 4096, "pairs": 16384}
_NOMINAL_SIZE = 1024
_RANKS = set(map(str, RANK_ON.values()))
TOKENS = symbol("tokens")
# These make the logits of a head, a chunk at a time.
HEADS = (
    ops.linear_cross_entropy,
    ops.linear_row_losses,
    ops.linear_logit_statistics,
    ops.loss_with_statistics,
)


def nominal(amount: Size) -> int:
    """At fixed sizes, so that a choice made by it is the same on every rank, whatever its own batch."""
    return max(
        int(evaluate(amount, lambda name: 0 if name in _RANKS else _NOMINAL_SIZES.get(name, _NOMINAL_SIZE))),
        1,
    )


def flops(node: fx.Node) -> Size:
    """Those of matmuls and attention. The backward of attention counts as twice its forward."""
    return _flops_of_one_run(node) * runs(node)


def runs(node: fx.Node) -> Size:
    """How often a node of a flat graph runs."""
    count: Size = node.meta.get("chunks", 1)
    return count


def _flops_of_one_run(node: fx.Node) -> Size:
    args = arguments(node)
    if node.target in (ops.matmul, ops.grouped_matmul, aten.bmm.default):
        return 2 * spec_of(node).numel * spec_of(args[0]).shape[-1]
    if node.target is ops.grouped_outer:
        return 2 * spec_of(args[0]).numel * spec_of(args[1]).shape[1]
    if node.target in HEADS:
        gradients = sum(args[8][:2]) if len(args) > 8 else 0
        return 2 * spec_of(args[0]).shape[0] * spec_of(args[1]).numel * (1 + gradients)
    if node.target in (ops.attention, ops.attention_backward):
        inputs = ops.AttentionArguments.of(node)
        if abs(inputs.scale) < VANISHING**0.5:  # only a few padded queries get any keys
            return 0
        query, key, values = (spec_of(part).shape for part in inputs[:3])
        products = 2 * query[0] * query[1] * query[2] * key[1] * (query[3] + values[3])
        return products * (1 if node.target is ops.attention else 2) // (2 if inputs.causal else 1)
    return 0


def heads_suffice(heads: int, mesh: Mesh) -> bool:
    """Whether each context rank gets some of a tensor rank's heads, and none a quarter too many."""
    most = -(-heads // mesh.tensor)
    return heads // mesh.tensor >= mesh.context and -(-most // mesh.context) * mesh.context <= 1.25 * most


def is_expert_layer(function: Function) -> bool:
    """Or the backward of one. It has sizes of its own, and takes any number of tokens."""
    return TOKENS in (
        size for own in function.inputs for spec in tensor_specs(own.meta["spec"]) for size in spec.shape
    )


def result_bytes(node: fx.Node) -> Size:
    return sum(map(_bytes, tensor_specs(node.meta.get("spec"))))


@lru_cache(maxsize=4096)
def _bytes(spec: TensorSpec) -> Size:
    return spec.nbytes


def shard_bytes(layout: Layout, stage: int) -> dict[str, int]:
    """The largest shard of each of that stage's parameters."""
    return {
        info.name: info.largest_shard(layout.group_size(bucket.group)) * info.stored_dtype.itemsize
        for bucket in layout.buckets_on(stage)
        for info in bucket.parameters
    }


def gathered_bytes(layout: Layout, bucket: Bucket) -> int:
    """What holding a bucket whole adds to its shards. Nothing, where the shards can be used as they are."""
    shards = layout.group_size(bucket.group)
    if shards == 1 and all(info.stored_dtype == info.compute_dtype for info in bucket.parameters):
        return 0
    return sum(
        info.largest_shard(shards) * shards * info.compute_dtype.itemsize for info in bucket.parameters
    )


def rows_move_less(height: int, lookups: int, ranks: int) -> bool:
    """Whether an embedding's gradient should travel as rows. Each rank's shard must be whole rows."""
    return height % ranks == 0 and (ranks == 1 or lookups * ranks < height)
