"""Operators whose results have sizes that depend on values. The host finds the places that they choose.

Each rule returns NotImplemented if the host cannot. A node marked `IN_ORDER` reads or writes places in rising
order, each chosen by its own sample, so that batches which are joined give their results joined.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile.analysis.sample_order import IN_ORDER, PLACES
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.tracing.values import ValueReader, chance_of

aten = torch.ops.aten

VALUE_RULES: dict[Any, Callable[..., Any]] = {}
_COLUMNS_OF = "columns of"


def _rule(*overloads: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        VALUE_RULES.update(dict.fromkeys(overloads, function))
        return function

    return register


@_rule(aten._local_scalar_dense.default)
def _item(reader: ValueReader, x: Tensor) -> Any:
    if (chance := chance_of(reader.trace.node_of(x))) is None:
        return reader.number(x)
    if not 0 < chance < 1:
        return chance >= 1
    happens = reader.drawn(chance)
    return False if reader.takes_draw(happens) else reader.fixed(happens)


@_rule(aten.equal.default)
def _equal(reader: ValueReader, x: Tensor, y: Tensor) -> Any:
    return x.shape == y.shape and reader.number((x == y).all())


def _true_places(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero().flatten()


def _each_count(mask: Tensor) -> Tensor:
    return mask.reshape(len(mask), -1).count_nonzero(1)


def _chosen(reader: ValueReader, mask: fx.Node) -> Any:
    return reader.scalar(reader.add(torch.count_nonzero, (mask,)))


def _count(reader: ValueReader, mask: fx.Node) -> Size:
    spec = spec_of(mask)
    if reader.style.even and reader.has_samples(mask):
        counts = reader.add(_each_count, (mask,))
        least, most = (
            reader.fixed_scalar(reader.fact(how, reader.add(extreme, (counts,))))
            for how, extreme in (("min", torch.amin), ("max", torch.amax))
        )
        if least == most:
            return spec.shape[0] * most
    return reader.count(reader.add(torch.count_nonzero, (mask,)), mask)


def _places(reader: ValueReader, mask: fx.Node, count: Size | None = None) -> Tensor:
    """Where the flattened mask is true."""
    shape = [_count(reader, mask) if count is None else count]
    return reader.feed(reader.add(_true_places, (mask,)), shape, **_marks(reader, mask))


def _marks(reader: ValueReader, chooser: fx.Node) -> dict[str, Any]:
    return {PLACES: spec_of(chooser).numel} if reader.has_samples(chooser) else {}


def _in_order(reader: ValueReader, result: Tensor, places: Tensor) -> Tensor:
    if PLACES in _without_views(reader.trace.node_of(places)).meta:
        reader.trace.node_of(result).meta[IN_ORDER] = True
    return result


def _without_views(node: fx.Node) -> fx.Node:
    while node.target is aten.view.default:
        node = arguments(node)[0]
    return node


@_rule(aten.nonzero.default)
def _nonzero(reader: ValueReader, x: Tensor) -> Any:
    if (mask := reader.node(x)) is None:
        return NotImplemented
    if x.dim() == 1:
        return _places(reader, mask).unsqueeze(1)
    shape, marks = [_count(reader, mask), x.dim()], dict.fromkeys(_marks(reader, mask))
    return reader.feed(reader.add(torch.nonzero, (mask,)), shape, **marks, **{_COLUMNS_OF: mask})


def _mask_behind(reader: ValueReader, indices: Sequence[Tensor]) -> fx.Node | None:
    """The mask that `indices` are, or whose `nonzero(as_tuple=True)` they are."""
    if len(indices) == 1 and indices[0].dtype in (torch.bool, torch.uint8):
        return reader.node(indices[0])
    cuts = [_without_views(reader.trace.node_of(index)) for index in indices]
    if any(
        cut.target is not aten.slice.Tensor or index.dim() != 1
        for cut, index in zip(cuts, indices, strict=True)
    ):
        return None
    table = arguments(cuts[0])[0]
    in_turn = all(arguments(cut) == (table, 1, at, at + 1, 1) for at, cut in enumerate(cuts))
    return table.meta.get(_COLUMNS_OF) if in_turn and spec_of(table).shape[1:] == (len(cuts),) else None


def _flattened(
    reader: ValueReader, x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[Tensor, int, fx.Node] | None:
    """`x` with the dimensions that a mask covers as one, that dimension, and the mask."""
    given = [at for at, index in enumerate(indices) if index is not None]
    if not given or given[-1] - given[0] >= len(given):
        return None
    if (mask := _mask_behind(reader, [index for index in indices if index is not None])) is None:
        return None
    dim, shape = given[0], torch.Size(map(reader.sizes.symint, spec_of(mask).shape))
    if shape != x.shape[dim : dim + len(shape)]:
        return None
    return x.reshape(*x.shape[:dim], math.prod(shape), *x.shape[dim + len(shape) :]), dim, mask


def _by_position(reader: ValueReader, indices: Sequence[Any]) -> list[Tensor | None] | None:
    """For masks among other indices. None if there is none, or one that the host cannot know."""
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if len(indices) - sum(index is None for index in indices) < 2 or not masks:
        return None
    if not all(map(reader.local, masks)):
        return None
    parts = (own.nonzero().unbind(1) if any(own is mask for mask in masks) else [own] for own in indices)
    return [index for part in parts for index in part]


def _lone_places(reader: ValueReader, x: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """Whether the only index is what the host has found for that very dimension."""
    *others, last = indices
    if last is None or last.dim() != 1 or any(index is not None for index in others):
        return False
    among = _without_views(reader.trace.node_of(last)).meta.get(PLACES)
    return among is not None and among == reader.sizes.size(x.shape[len(others)])


def _by_rows(reader: ValueReader, mask: Tensor) -> Tensor:
    """Without the last dimensions along which it is only broadcast."""
    while mask.dim() > 1 and reader.sizes.size(mask.stride(-1)) == 0:
        mask = mask[..., 0]
    return mask


def _row_mask(reader: ValueReader, x: Tensor, indices: Sequence[Any]) -> Tensor | None:
    """For a mask of all of `x` that takes whole rows, so that their number is what the host counts."""
    mask = indices[0]
    if len(indices) != 1 or mask is None or mask.dtype != torch.bool or not 1 < mask.dim() == x.dim():
        return None
    if not isinstance(width := reader.sizes.size(mask.shape[-1]), int) or width < 2:
        return None
    if (own := reader.local(mask)) is None:
        return None
    return mask[..., 0] if mask.shape == x.shape and reader.fixed(reader.add(_takes_rows, (own,))) else None


def _takes_rows(mask: Tensor) -> bool:
    return bool((mask == mask[..., :1]).all())


@_rule(aten.index.Tensor)
def _index(reader: ValueReader, x: Tensor, indices: list[Any]) -> Any:
    if (rows := _row_mask(reader, x, indices)) is not None:
        return aten.index.Tensor(x, [rows]).flatten()
    if _lone_places(reader, x, indices):
        return _in_order(reader, x.index_select(len(indices) - 1, indices[-1]), indices[-1])
    if found := _flattened(reader, x, indices):
        flat, dim, mask = found
        return flat.index_select(dim, _places(reader, mask))
    positions = _by_position(reader, indices)
    return NotImplemented if positions is None else aten.index.Tensor(x, positions)


@_rule(aten.index_select.default)
def _index_select(reader: ValueReader, x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim() or not _lone_places(reader, x, [*[None] * (dim % x.dim()), index]):
        return NotImplemented
    return _in_order(reader, reader.trace.plainly(aten.index_select.default, x, dim, index), index)


@_rule(aten.index_put.default)
def _index_put(reader: ValueReader, x: Tensor, indices: list[Any], values: Tensor, adds: bool = False) -> Any:
    if (rows := _row_mask(reader, x, indices)) is not None and values.dim() == 1:
        row = x.shape[rows.dim() :]
        return aten.index_put.default(
            x, [rows], values.reshape(values.shape[0] // math.prod(row), *row), adds
        )
    if _lone_places(reader, x, indices):
        return _in_order(
            reader, reader.trace.plainly(aten.index_put.default, x, indices, values, adds), indices[-1]
        )
    if found := _flattened(reader, x, indices):
        flat, dim, mask = found
        at = values.dim() - flat.dim() + dim
        count = reader.sizes.size(values.shape[at]) if at >= 0 else 1
        places = _places(reader, mask, None if count == 1 else _as_many(reader, mask, count))
        return aten.index_put.default(flat, [*[None] * dim, places], values, adds).view(x.shape)
    positions = _by_position(reader, indices)
    return NotImplemented if positions is None else aten.index_put.default(x, positions, values, adds)


def _as_many(reader: ValueReader, mask: fx.Node, count: Size) -> Size:
    chosen, given = _chosen(reader, mask), reader.reading.size(count)
    if chosen != given and not reader.given.is_stand_in:
        raise ValueError(f"the mask chooses {chosen} places, but there are values for {given}")
    return count


@_rule(aten.masked_select.default)
def _masked_select(reader: ValueReader, x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index.Tensor(x, [mask])


@_rule(aten.masked_scatter.default)
def _masked_scatter(reader: ValueReader, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if (chooser := reader.node(mask := _by_rows(reader, mask))) is None:
        return NotImplemented
    row = x.shape[mask.dim() :]
    width, entries = math.prod(row), source.numel()
    needed = _chosen(reader, chooser) * reader.reading.size(reader.sizes.size(width))
    if needed < reader.reading.size(reader.sizes.size(entries)):
        # What is left over here would go to the next rank's places.
        if reader.has_samples(chooser) and not reader.given.is_stand_in:
            reader.cannot_split("scatters fewer values than it has")
        entries = reader.sizes.symint(_count(reader, chooser)) * width
        source = source.flatten()[:entries]
    return aten.index_put.default(x, [mask], source.reshape(entries // width, *row))


@_rule(aten.repeat_interleave.Tensor)
def _repeated_places(reader: ValueReader, repeats: Tensor, output_size: Any = None) -> Any:
    if (counts := reader.node(repeats)) is None:
        return NotImplemented
    total = reader.add(torch.sum, (counts,))
    size = reader.count(total, counts) if output_size is None else reader.sizes.size(output_size)
    return reader.feed(reader.add(torch.repeat_interleave, (counts,)), [size], **_marks(reader, counts))


def _distinct(op: Any) -> Callable[..., Any]:
    def rule(reader: ValueReader, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (source := reader.node(x)) is None:
            return NotImplemented
        found = reader.add(op, (source, *args), kwargs=kwargs)
        values, inverse, counts = (reader.add(operator.getitem, (found, at)) for at in range(3))
        if reader.value(values).dim() != 1:
            return NotImplemented
        why = "looks for distinct values among the samples" if reader.has_samples(source) else None
        size = reader.own_size(reader.add(len, (values,)), why)
        if why and reader.value(inverse).numel():
            reader.cannot_split(why)
        shapes = [[size], spec_of(source).shape, [size]]
        return tuple(
            reader.feed(part, shape if part is values or reader.value(part).numel() else [0])
            for part, shape in zip((values, inverse, counts), shapes, strict=True)
        )

    return rule


VALUE_RULES.update({op: _distinct(op) for op in (aten.unique_consecutive.default, aten._unique2.default)})
