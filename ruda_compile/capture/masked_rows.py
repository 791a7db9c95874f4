"""Runs the rows that a mask selects at full size, with the others kept out of every result and gradient."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile.analysis.axes import worked_dims
from ruda_compile.analysis.selections import Access, access_of, has_rows, row_dim, works_row_by_row
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import map_sizes, may_need_gradient, symbols_of
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import substitute
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ops.selections import coordinate
from ruda_compile.tracing.selections import depends_on_values
from ruda_compile.tracing.splicing import spliced

aten = torch.ops.aten


def run_under_masks(function: Function) -> None:
    """Afterwards no size counts selected rows. The latest selection goes first: it may lie in another."""
    while found := function.graph.find_nodes(op="call_function", target=coordinate):
        firsts = {str(node.args[1]): node for node in reversed(found)}
        _Selection(max(firsts.values())).widen()
        simplify(function)


class _Selection:
    def __init__(self, first: fx.Node) -> None:
        self.mask, self.count, self._line = arguments(first)[0], str(first.args[1]), first.meta["source"]

    def widen(self) -> None:
        count, graph = self.count, self.mask.graph
        nodes = [
            node
            for node in graph.nodes
            if count in symbols_of((node.meta.get("spec"), node.args))
            or any(has_rows(own, count) for own in node.all_input_nodes)
        ]
        accesses = {node: access_of(node, count) for node in nodes}
        self._dims = {node: row_dim(node, count) for node in nodes if self._keeps_rows(node, accesses[node])}
        full = {count: spec_of(self.mask).numel}
        for node in nodes:
            parts = node.args, node.meta["spec"]
            node.args, node.meta["spec"] = map_sizes(parts, lambda size: substitute(size, full))
        for node in nodes:
            users, access = list(node.users), accesses[node]
            result = self._accessed(node, access) if access else self._masked(node)
            if node in self._dims:
                self._dims[result] = self._dims[node]
            for user in users:
                user.replace_input_with(node, result)

    def _keeps_rows(self, node: fx.Node, access: Access | None) -> bool:
        """False if it leaves none, as a sum does. Raises for all else."""
        if node.op == "output":
            raise depends_on_values(self._line, "it returns the rows that they select")
        if access or node.target is coordinate or works_row_by_row(node, self.count):
            return has_rows(node, self.count)
        if has_rows(node, self.count) or kind_of(node) not in (aten.sum, aten.mean):
            cause = f"{target_name(node.target)} works across the rows that they select"
            raise depends_on_values(node.meta.get("source") or self._line, cause)
        return False

    def _accessed(self, node: fx.Node, access: Access) -> fx.Node:
        # Operands have been replaced since the access was read.
        args = arguments(node)
        if access.values is None:
            return spliced(node, _read, args[0], self.mask, access.first, access.dims)
        values = args[2 if kind_of(node) is aten.index_put else 3]
        return spliced(node, _write, args[0], self.mask, access.first, access.dims, values, access.adds)

    def _masked(self, node: fx.Node) -> fx.Node:
        """A row that is not selected may hold a NaN, so it is zeroed wherever a gradient sums over rows."""
        if node.target is coordinate:
            return spliced(node, _positions, self.mask, node.args[2])
        rows = [own for own in node.all_input_nodes if own in self._dims]
        shared = [own for own in node.all_input_nodes if own not in rows and may_need_gradient(own)]
        if node in self._dims and not shared:
            return node
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):
            trailing = len(spec_of(node).shape) - 1 - self._dims[node]
            for own in shared:
                node.replace_input_with(own, spliced(node, _zeroed, own, self.mask, trailing))
            return node
        for own in rows:
            node.replace_input_with(own, self._zeroed(node, own))
        if kind_of(node) is aten.mean and node not in self._dims:
            dims = tuple(worked_dims(node) or range(len(spec_of(rows[0]).shape)))
            keepdim = len(spec_of(node).shape) == len(spec_of(rows[0]).shape)
            return spliced(node, _mean, node.args[0], self.mask, self._dims[rows[0]], dims, keepdim)
        return self._zeroed(node.next, node) if node in self._dims and is_tensor(node) else node

    def _zeroed(self, before: fx.Node, rows: fx.Node) -> fx.Node:
        return spliced(before, _zeroed, rows, self.mask, len(spec_of(rows).shape) - 1 - self._dims[rows])


def _zeroed(rows: Tensor, mask: Tensor, trailing: int) -> Tensor:
    return torch.where(mask.reshape(-1, *[1] * trailing), rows, torch.zeros((), dtype=rows.dtype))


def _mean(rows: Tensor, mask: Tensor, row_dim: int, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    others = math.prod(rows.shape[dim] for dim in dims if dim != row_dim)
    return rows.sum(dims, keepdim=keepdim) / (mask.sum() * others)


def _positions(mask: Tensor, dim: int) -> Tensor:
    """0 for an entry that is not selected, whose own position may lie outside a table."""
    positions = torch.arange(mask.shape[dim]).view(-1, *[1] * (mask.dim() - 1 - dim))
    return (positions * mask).flatten()


def _read(table: Tensor, mask: Tensor, first: int, dims: tuple[int, ...]) -> Tensor:
    indexed = [first + dims.index(dim) for dim in sorted(dims)]
    table = table.permute([*indexed, *(dim for dim in range(table.dim()) if dim not in indexed)])
    table = table[tuple(slice(None) if dim in dims else None for dim in range(mask.dim()))]
    rows = torch.where(_before(mask, table), table, torch.zeros((), dtype=table.dtype))
    return rows.flatten(0, mask.dim() - 1).movedim(0, first)


def _write(
    table: Tensor, mask: Tensor, first: int, dims: tuple[int, ...], rows: Tensor, adds: bool
) -> Tensor:
    before, after = table.shape[:first], table.shape[first + len(dims) :]
    rows = rows.expand(*before, mask.numel(), *after).movedim(first, 0).unflatten(0, mask.shape)
    others = [dim for dim in range(mask.dim()) if dim not in dims]
    if others and not adds:
        # Of several rows for one place, the last one stays.
        sizes = [size if dim in others else 1 for dim, size in enumerate(mask.shape)]
        order = torch.arange(1, math.prod(sizes) + 1).view(sizes)
        mask = order == (order * mask).amax(others, keepdim=True)

    def in_table(values: Tensor) -> Tensor:
        places = list(range(first, first + len(dims)))
        return gathered(values, mask.dim(), dims).movedim(list(range(len(dims))), places)

    rows = in_table(torch.where(_before(mask, rows), rows, torch.zeros((), dtype=rows.dtype))).to(table.dtype)
    if adds:
        return table + rows
    return torch.where(in_table(mask[(..., *[None] * (len(before) + len(after)))]).bool(), rows, table)


def gathered(values: Tensor, rank: int, dims: tuple[int, ...]) -> Tensor:
    """Of the first `rank` dimensions, `dims` stay in that order, and the others are summed."""
    others: Any = [dim for dim in range(rank) if dim not in dims]
    values = values.sum(others) if others else values
    return values.permute([*map(sorted(dims).index, dims), *range(len(dims), values.dim())])


def _before(mask: Tensor, values: Tensor) -> Tensor:
    return mask[(..., *[None] * (values.dim() - mask.dim()))]
