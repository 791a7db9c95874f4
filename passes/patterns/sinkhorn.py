"""Finds unrolled Sinkhorn iterations, and makes each run of them one operator."""

from typing import NamedTuple

import torch
from torch import fx

from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.sinkhorn import LARGEST_SIDE, sinkhorn

aten = torch.ops.aten


class _Normalisation(NamedTuple):
    """`source` over its sum along `dim` plus `eps`, or the same in logarithms. `inner` make the sum."""

    source: fx.Node
    dim: int
    eps: float
    in_logs: bool
    inner: tuple[fx.Node, ...]


def fold_sinkhorn(step: Step) -> None:
    """Afterwards small matrices whose rows and columns are normalised in turn go through `sinkhorn`.

    A step is `x / (x.sum(dim, keepdim=True) + eps)`, with or without `eps`. In logarithms it is
    `x.log_softmax(dim)` or `x - x.logsumexp(dim, keepdim=True)`, and `exp` must follow the last.
    """
    for function in step.functions():
        folded: set[fx.Node] = set()
        for node in reversed(list(function.graph.nodes)):
            if node not in folded:
                folded |= _fold_run(node)
        remove_dead_nodes(function.graph)


def _fold_run(last: fx.Node) -> set[fx.Node]:
    """Replace the longest run that ends in `last`, and return its steps."""
    in_logs = last.target is aten.exp.default
    node, readers = (arguments(last)[0], {last}) if in_logs else (last, set(last.users))
    run: dict[fx.Node, _Normalisation] = {}
    later = None
    while (found := _normalisation(node)) and found.in_logs == in_logs and set(node.users) <= readers:
        if later and (found.dim == later.dim or found.eps != later.eps):
            break
        run[node] = later = found
        node, readers = found.source, {node, *found.inner}
    if later is None or len(run) < 2:
        return set()
    with last.graph.inserting_before(last):
        args = later.source, len(run), later.dim, later.eps, in_logs
        last.replace_all_uses_with(add_node(last.graph, sinkhorn, args, spec_of(last), last))
    return set(run)


def _normalisation(node: fx.Node) -> _Normalisation | None:
    args = arguments(node)
    if node.target not in (aten._log_softmax.default, aten.sub.Tensor, aten.div.Tensor) or node.kwargs:
        return None
    if not is_tensor(args[0]) or spec_of(args[0]) != spec_of(node) or not _holds_small_matrices(node):
        return None
    source, total, eps = args[0], args[1], 0.0
    if node.target is aten._log_softmax.default:
        return _along(source, [args[1]], eps, True, ())
    in_logs, inner = node.target is aten.sub.Tensor, [total]
    if not in_logs and _is_call(total, aten.add.Tensor) and isinstance(total.args[1], int | float):
        total, eps = total.args[0], float(total.args[1])
        inner.append(total)
    if not _is_call(total, aten.logsumexp.default if in_logs else aten.sum.dim_IntList):
        return None
    if total.args[0] is not source or total.args[2:] != (True,) or any(len(part.users) > 1 for part in inner):
        return None
    return _along(source, total.args[1] or [], eps, in_logs, tuple(inner))


def _is_call(value: object, target: object) -> bool:
    return isinstance(value, fx.Node) and value.target is target and not value.kwargs


def _along(
    source: fx.Node, dims: list[int], eps: float, in_logs: bool, inner: tuple[fx.Node, ...]
) -> _Normalisation | None:
    rank = len(spec_of(source).shape)
    from_end = [dim % rank - rank for dim in dims]
    return _Normalisation(source, from_end[0], eps, in_logs, inner) if from_end in ([-1], [-2]) else None


def _holds_small_matrices(node: fx.Node) -> bool:
    spec = spec_of(node)
    sides = [side for side in spec.shape[-2:] if isinstance(side, int) and 0 < side <= LARGEST_SIDE]
    return len(sides) == 2 and spec.dtype in (torch.float32, torch.float64)
