"""Tells which values belong to single rows of the batch, and refuses operators that mix rows."""

import operator
from enum import Enum
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.axes import named_arguments, worked_dims
from ruda_compile.ir.graph import (
    Function,
    ancestors,
    arguments,
    in_order,
    is_tensor,
    spec_of,
    symbols_of,
    tensor_specs,
    where,
)
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.lookups import WRITES
from ruda_compile.ir.sizes import Size, symbols_in, terms_of
from ruda_compile.torch_private import OpOverload

aten = torch.ops.aten

LINEAR = {
    aten.view,
    aten.permute,
    aten.expand,
    aten.slice,
    aten.clone,
    aten.detach,
    aten.neg,
    aten.sum,
    aten.mean,
}
# These name a dimension without making its entries depend on each other. `row_order` looks at the indices.
_ROW_MOVES = {
    aten.permute,
    aten.cat,
    aten.stack,
    aten.slice,
    aten.slice_scatter,
    aten.gather,
    aten.index_select,
    *WRITES,
}


class Scope(Enum):
    SHARED = "the same on every rank"
    ROW = "one part for each row"
    REDUCED = "made from several rows"


def refusal(node: fx.Node, fault: str) -> UnsupportedError:
    return UnsupportedError(
        f"{target_name(node.target)} {where(node)} {fault}, so the loss would depend on how the batch is "
        "split over ranks. Make the loss from sums or means over rows, each row computed alone."
    )


def counts_rows(size: Size, rows: frozenset[str]) -> bool:
    """Whether `size` is a fixed amount for each row, so that its values on the ranks add up."""
    return bool(terms_of(size)) and all(
        sum(atom in rows for atom in factors) == 1
        and not any(
            rows & (symbols_in(atom.left) | symbols_in(atom.right))
            for atom in factors
            if not isinstance(atom, str)
        )
        for factors, _ in terms_of(size)
    )


def row_scopes(graph: fx.Graph, results: Any, rows: frozenset[str]) -> dict[fx.Node, Scope]:
    """The scope of each node that `results` depend on. Only reduced values may be made from several rows."""
    scopes: dict[fx.Node, Scope] = {}
    checked: set[tuple[Function, int]] = set()
    influential = influences(results, {})
    for node in in_order(graph, ancestors(results)):
        if node not in influential:
            scopes[node] = Scope.SHARED
            continue
        sources = {scopes[source] for source in node.all_input_nodes}
        if node.target is operator.getitem and isinstance(arguments(node)[0].target, Function):
            result = (arguments(node)[0].target, arguments(node)[1])
            if result not in checked:
                checked.add(result)
                _check_result(*result, rows)
        if rows & symbols_of(node.meta["spec"]):
            if Scope.REDUCED in sources:
                raise refusal(node, "feeds a statistic of the whole batch back into its rows")
            _check_row_by_row(node, rows)
            scopes[node] = Scope.ROW
        elif Scope.ROW in sources and is_tensor(node) and spec_of(node).numel == 0:
            scopes[node] = Scope.ROW  # rows of no entries, whose number a reshape has lost
        elif node.target is operator.getitem and isinstance(arguments(node)[0].target, Function):
            scopes[node] = Scope.SHARED
        else:
            reduced = sources - {Scope.SHARED} or rows & symbols_of(node.args)
            scopes[node] = Scope.REDUCED if reduced else Scope.SHARED
    return scopes


def influences(results: Any, known: dict[fx.Node, set[fx.Node]]) -> set[fx.Node]:
    """The ancestors, less what only a call's other results read, such as the buffer that it counts in."""
    pending, found = list(ancestors(results, stop=lambda _: True)), set()
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        call = arguments(node)[0] if node.target is operator.getitem else None
        if call is None or not isinstance(call.target, Function):
            pending += node.all_input_nodes
            continue
        found.add(call)
        if (result := call.target.outputs[arguments(node)[1]]) not in known:
            known[result] = influences(result, known)
        pending += [
            arg for own, arg in zip(call.target.inputs, call.args, strict=True) if own in known[result]
        ]
    return found


def _check_result(function: Function, position: int, rows: frozenset[str]) -> None:
    for node, scope in row_scopes(function.graph, function.outputs[position], rows).items():
        if scope is Scope.REDUCED:
            raise refusal(node, "takes a statistic over rows")


def _check_row_by_row(node: fx.Node, rows: frozenset[str]) -> None:
    for spec in tensor_specs(node.meta["spec"]):
        if rows & symbols_in(spec.numel) and not counts_rows(spec.numel, rows):
            raise refusal(node, "pairs rows with each other, or leaves some out")
    args = arguments(node)
    if node.target is ops.attention and rows & symbols_in(spec_of(args[1]).shape[1]):
        raise refusal(node, "works across rows")
    if not isinstance(node.target, OpOverload):
        return
    if any(rows & symbols_of(given) and not _is_extent(formal) for formal, given in named_arguments(node)):
        raise refusal(node, "uses the number of rows on this rank")
    written = spec_of(args[1]).numel if node.target is aten.slice_scatter.default else 0
    if written != 0 and not counts_rows(written, rows):
        raise refusal(node, "writes to some rows and not to others")
    searches = node.target.overloadpacket in (aten.isin, aten.bucketize) and is_tensor(args[1])
    if searches and rows & symbols_of(spec_of(args[1])):
        raise refusal(node, "compares each row with all the others")
    if node.target is aten.embedding.default and args[3:4] == (True,):
        raise refusal(node, "scales its gradient by how often each token is in the batch")
    # A convolution with a group for each row is how a row gets weights of its own.
    by_group = node.target is aten.convolution.default and rows & symbols_of(args[-1])
    dims = None if by_group or node.target.overloadpacket in _ROW_MOVES else worked_dims(node)
    if dims and is_tensor(args[0]) and any(rows & symbols_in(spec_of(args[0]).shape[dim]) for dim in dims):
        raise refusal(node, "works across rows")


def _is_extent(formal: Any) -> bool:
    """Whether an argument says how large the result is, and not what its values are."""
    if formal.name in ("start", "end"):
        return True
    return "int" in str(formal.type) and formal.name not in ("shifts", "diagonal", "offset")
