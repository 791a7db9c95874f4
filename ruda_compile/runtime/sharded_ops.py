"""Runs an ATen operator on sharded tensors, with the result that it has on unsharded ones.

| Operator | How it runs |
| --- | --- |
| A view | Only the shape changes |
| Elementwise, on tensors that are cut alike | On each rank's elements |
| A reduction to one number | On each rank's elements, then on the ranks' results |
| Any other | On gathered tensors; a rank keeps its part of what was written |

Before the last two the ranks agree on the operator, so a call on only some of them raises and does not hang.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ruda_compile.distributed.control import on_every_rank
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import RudaError
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.fingerprints import are_close, sample
from ruda_compile.support.torch_private import (
    NO_TORCH_FUNCTION,
    is_composite,
    pytree,
    schema_of,
    tensor_without_storage,
)

aten = torch.ops.aten

# Elementwise, though ATen does not tag them so.
_ELEMENTWISE = {"copy", "fill", "zero", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like"}
_ELEMENTWISE |= {f"_fused_{name}" for name in ("adam", "adamw", "adagrad", "sgd")}
_REDUCTIONS = {"linalg_vector_norm", "sum", "mean", "max", "min", "amax", "amin", "any", "all"}
# Ranks that compute the same update from gathered tensors may round differently.
_ROUNDING = 2e-2


class Sharded(Tensor):
    """What operators need of a `ShardedTensor`: this rank's elements, and how the tensor is cut."""

    local: Tensor
    cut: Cut

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, local: Tensor, cut: Cut, view: Tensor | None = None) -> Self:
        """`view` is a meta tensor whose shape, strides and offset pick from the whole."""
        if view is None:
            self = tensor_without_storage(cls, local, cut.shape)
        else:
            self = tensor_without_storage(cls, local, view.shape, view.stride(), view.storage_offset())
        self.local, self.cut = local, cut
        return self

    @classmethod
    def shaped(cls, local: Tensor, cut: Cut, shape: Sequence[int]) -> Self:
        return cls(local, cut, None if shape == cut.shape else torch.empty(shape, device="meta"))

    @property
    def is_full(self) -> bool:
        """Whether it has every element, in order, and so is no slice or transpose."""
        if self.shape == self.cut.shape:
            return self.is_contiguous()
        fits = self.numel() == self.cut.info.numel and not self.cut.info.experts_last
        return fits and self.is_contiguous()


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = _sharded((args, kwargs))[0]
    name = op.overloadpacket.__name__
    if "c10d" in op.namespace:
        raise RudaError(
            f"{first.cut.info.name} is sharded, so each rank holds other elements, and torch.distributed's "
            "collectives would mix them up. Its gradient is already that of all ranks; remove this call."
        )
    if is_composite(op):  # under inference_mode they arrive whole
        return op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags or op is aten.view.dtype:
        raise RudaError(f"{op} cannot change how {first.cut.info.name} is laid out, because it is sharded.")
    if op.is_view or op is aten._unsafe_view.default:
        return _view(op, first, args[1:], kwargs)
    if kwargs.get("device") == torch.device("meta") or name.startswith("new_"):
        return _from_metadata(op, first, args[1:], kwargs)
    if op is aten._foreach_norm.Scalar and all(_is_reducible(each) for each in args[0]):
        order, dtype = (*args[1:], 2)[0], (*args[2:], kwargs.get("dtype"))[0]
        return _reduce(aten.linalg_vector_norm.default, args[0], (order,), {"dtype": dtype})
    if name in _REDUCTIONS and _is_reducible(args[0]) and _to_one_number(op, args, kwargs):
        return _reduce(op, args[:1], args[1:], kwargs)[0]
    written = _written(op, args, kwargs)
    if _is_elementwise(op) and (leaders := _leaders(args, kwargs, written)) is not None:
        return _on_each_rank(op, args, kwargs, leaders, written)
    return _on_full_tensors(op, args, kwargs, written)


def gathered(tensor: Sharded) -> Tensor:
    ranks = _meet("full_tensor", [tensor])
    with ranks.control.guarding():
        return _viewed(tensor.cut.full(tensor.local), tensor).to(tensor.device, copy=True)


def _sharded(values: Any) -> list[Sharded]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Sharded)]


def _written(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    given = [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(schema_of(op).arguments)
        if formal.alias_info and formal.alias_info.is_write
    ]
    return [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]


def _viewed(full: Tensor, like: Tensor) -> Tensor:
    return full.as_strided(like.shape, like.stride(), full.storage_offset() + like.storage_offset())


def _view(op: Any, tensor: Sharded, args: Any, kwargs: Any) -> Any:
    view = _viewed(torch.empty(tensor.cut.shape, dtype=tensor.dtype, device="meta"), tensor)
    made = op(view, *args, **kwargs)
    if any(part.dtype != tensor.dtype or part.is_conj() for part in pytree.tree_leaves(made)):
        raise RudaError(f"{op} cannot view {tensor.cut.info.name}, because it is sharded. Use full_tensor().")
    # A view of a normal tensor is a normal tensor, even under inference_mode.
    with torch.inference_mode(tensor.is_inference()):
        return pytree.tree_map(lambda part: type(tensor)(tensor.local, tensor.cut, part), made)


def _from_metadata(op: Any, tensor: Sharded, args: Any, kwargs: Any) -> Tensor:
    """For operators that read no values. Autograd makes a gradient's buffer by `new_empty_strided`."""
    strided = op is aten.new_empty_strided.default and tensor.is_full
    if strided and (tuple(args[0]), tuple(args[1])) == (tensor.shape, tensor.stride()):
        return tensor.shaped(op(tensor.local, tensor.local.shape, (1,), **kwargs), tensor.cut, tensor.shape)
    made: Tensor = op(tensor.local.new_empty(()).expand(tensor.shape), *args, **kwargs)
    return made


@cache
def _is_elementwise(op: Any) -> bool:
    name = op.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(aten, name, None)
    if name in _ELEMENTWISE or packet is None:
        return name in _ELEMENTWISE
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    # max and min are elementwise only on two tensors. Draws must not repeat from shard to shard.
    unfit = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    return torch.Tag.pointwise in tags and name not in _REDUCTIONS and not unfit


def _leaders(args: Any, kwargs: Any, written: Sequence[Tensor]) -> list[Sharded | None] | None:
    """A sharded operand for each position of a foreach call, if no rank needs another's elements."""
    operands = [*args, *kwargs.values()]
    lists = [each for each in operands if isinstance(each, list) and each and isinstance(each[0], Tensor)]
    single = [each for each in operands if isinstance(each, Tensor)]
    if lists and _sharded(single):
        return None
    targets, leaders = set(map(id, written)), []
    for tensors in zip(*lists, strict=True) if lists else [single]:
        sharded = [each for each in tensors if isinstance(each, Sharded)]
        leaders.append(leader := max(sharded, key=lambda each: each.cut.ranks is not None, default=None))
        if leader is None:
            continue
        for tensor in tensors:
            if not isinstance(tensor, Sharded):
                # A scalar parameter times a rank's own loss is that rank's own.
                if tensor.dim() or id(tensor) in targets or not (leader.dim() or written):
                    return None
            elif (tensor.cut.world, tensor.cut.rank) != (leader.cut.world, leader.cut.rank):
                raise tensor.cut.foreign()
            elif not tensor.is_full or (tensor.shape, tensor.cut.pattern) != (
                leader.shape,
                leader.cut.pattern,
            ):
                return None
    return leaders


def _on_each_rank(
    op: Any, args: Any, kwargs: Any, leaders: Sequence[Sharded | None], written: Sequence[Tensor]
) -> Any:
    args, kwargs = pytree.tree_map_only(Sharded, lambda tensor: tensor.local, (args, kwargs))
    kwargs.pop("memory_format", None)
    result = op(*args, **kwargs)
    if written:
        increment_version([tensor.local for tensor in _sharded(written)])
        return written[0] if isinstance(result, Tensor) else None
    parts = [result] if isinstance(result, Tensor) else result
    made = [
        part if leader is None else leader.shaped(part, leader.cut, leader.shape)
        for part, leader in zip(parts, cycle(leaders))
    ]
    return made[0] if isinstance(result, Tensor) else made


def _is_reducible(tensor: Any) -> bool:
    return isinstance(tensor, Sharded) and tensor.is_full and tensor.numel() > 0


def _to_one_number(op: Any, args: Any, kwargs: Any) -> bool:
    formals = [formal.name for formal in schema_of(op).arguments]
    given = dict(zip(formals, args, strict=False)) | kwargs
    plain = not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values()))
    return plain and given.get("dim") in (None, []) and not given.get("keepdim")


def _reduce(op: Any, tensors: Sequence[Sharded], args: Any, kwargs: Any) -> list[Tensor]:
    ranks, kind = _meet(op, tensors), op.overloadpacket
    first = aten.sum.default if kind is aten.mean else op
    args = () if kind is aten.mean else args
    # A rank with no elements still has to send a number of the right type, which is left out below.
    own = [
        first(each.local if len(each.local) else each.local.new_ones(1), *args, **kwargs) for each in tensors
    ]
    group, wide = ranks.groups["all"], torch.stack(own)
    parts = wide.to(ranks.device).expand(group.size, -1).contiguous()
    with ranks.control.guarding():
        group.all_gather([parts.view(-1)])()
    results = []
    for tensor, like, column in zip(tensors, own, parts.to(wide.device).unbind(1), strict=True):
        holders = tensor.cut.holders
        column = column if len(holders) == group.size else torch.stack([column[rank] for rank in holders])
        column, counts = column.to(like.dtype), kind is aten.linalg_vector_norm and args[:1] == (0,)
        total = column.sum() if counts else first(column, *args, **kwargs)
        results.append(total / tensor.numel() if kind is aten.mean else total)
    return results


def _on_full_tensors(op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
    tensors, targets = _sharded((args, kwargs)), _sharded(written)
    plain = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if not isinstance(leaf, Sharded)]
    ranks = _meet(op, tensors, [leaf for leaf in plain if isinstance(leaf, Tensor)] if targets else ())
    only = tensors[0] if op is aten.copy_.default and len(tensors) == len(targets) == 1 else None
    if only is not None and only.shape == only.cut.shape and only.is_full:
        _keep_own_part(only, args[1].expand(only.shape))
        return only
    unsharded: dict[int, Tensor] = {}
    with ranks.control.guarding():
        for tensor in tensors:
            if id(tensor.local) not in unsharded:
                unsharded[id(tensor.local)] = tensor.cut.full(tensor.local).to(tensor.device)
    views = {id(tensor): _viewed(unsharded[id(tensor.local)], tensor) for tensor in tensors}
    full_args, full_kwargs = pytree.tree_map_only(Sharded, lambda each: views[id(each)], (args, kwargs))
    result = op(*full_args, **full_kwargs)
    for target in targets:
        _keep_own_part(target, unsharded[id(target.local)])
    originals = {id(views[id(target)]): target for target in targets}
    return pytree.tree_map_only(Tensor, lambda part: originals.get(id(part), part), result)


def _keep_own_part(target: Sharded, full: Tensor) -> None:
    target.local.copy_(target.cut.own_part(full))
    # The ranks may have drawn other random numbers, or rounded otherwise.
    with target.cut.joined().control.guarding():
        target.cut.follow_original(target.local)
    increment_version(target.local)


def _meet(action: object, tensors: Sequence[Sharded], sources: Sequence[Tensor] = ()) -> Ranks:
    """`sources` are plain tensors on their way into shards, where each rank keeps only a part of its own."""
    ranks, name = tensors[0].cut.joined(), tensors[0].cut.info.name
    if ranks.control.world == 1:
        return ranks
    _, samples = ranks.control.agree(f"{action} on {name}", lambda: (None, list(map(sample, sources))))
    for rank, theirs in enumerate(samples):
        if len(theirs) != len(samples[0]) or not all(
            map(partial(are_close, rounding=_ROUNDING), theirs, samples[0])
        ):
            raise on_every_rank(
                RudaError(
                    f"{action} writes a plain tensor into {name}, which is sharded, but rank 0 and rank "
                    f"{rank} have different values in it. Give every rank the same. A loss that reads both "
                    "a rank's rows and a parameter belongs in the model or the objective."
                )
            )
    return ranks
