"""Each operator's sharding rule: which dimensions of its operands and results are the same factor.

A rule is written for one mesh axis, as einsum would have it, with one entry for each argument:

    a letter   a factor, which may be split. A result that lacks it is then a partial sum.
    a capital  a factor that ids point into. It is split only into one range for each rank.
    *          entries meet along this dimension, so it has to be replicated.
    #          entries move along this dimension, but do not meet.
    +          before an operand that is only added, and so is a partial sum where the result is one.
    ...        any leading factors.

Operands broadcast. A reshape, and a slice or a join along a split dimension, are in `strategies`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import named_arguments, worked_dims
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ops import ctc, packed, sinkhorn, sparse
from ruda_compile.ops.collectives import received_pairs
from ruda_compile.ops.step_samples import among_step, own_samples, sum_over_ranks

aten, prims = torch.ops.aten, torch.ops.prims

MIXED, MOVED, BROADCAST = "*", "#", "1"
Dims = tuple[str, ...]

_ATTENDED = "bth*,b*h*,b*h*,bht*,b*,,,bt,bt,,,bht"
_HEAD = "n*,V*,V,n,*,"
_EINSUMS: dict[Any, str] = {
    aten.mm: "mk,kn->mn",
    aten.addmm: "+mn,mk,kn->mn",
    aten.bmm: "bmk,bkn->bmn",
    aten.embedding: "Vh,...->...h",
    aten.searchsorted: "...*,...*->...*",
    aten.view_as_complex: "...*->...",
    aten.view_as_real: "...->...*",
    ops.matmul: "mk,kn,+mn->mn",
    ops.embedding_gradient: "nh,n,,,+Vh->Vh",
    ops.attention: f"{_ATTENDED}->bth*,bht",
    ops.attention_backward: f"bth*,bth*,bht,{_ATTENDED}->bth*,b*h*,b*h*",
    ops.cross_entropy: "n*,n,,,*->n",
    ops.linear_row_losses: f"{_HEAD},->n",
    ops.linear_cross_entropy: f"{_HEAD},n,,,->,n*,V*,V",
    ops.logit_statistics: "n*,n,->n*",
    ops.linear_logit_statistics: "n*,**,*,n,->n*",
    ops.class_range: "n->",
    ops.topk: "...*->...*,...*",
    ops.permute_rows: "#h,#,##->#h",
    ops.combine_rows: "#h,#,##->#h",
    ops.grouped_matmul: "#k,#kn,#->#n",
    ops.grouped_outer: "*m,*n,#->#mn",
    sinkhorn.sinkhorn: "...**->...**",
    sinkhorn.sinkhorn_backward: "...**,...**->...**",
    sparse.chosen_dots: "bthd,b#d,btk->bthk",
    sparse.chosen_sum: "bthk,b#d,btk->bthd",
    sparse.chosen_outer: "bthk,bthd,btk->b#d",
    sparse.choose_rows: "bt**,bt*,b**,b*,t->bt*",
}
# Beside those that ATen tags. A creator has no operand that is not broadcast.
_POINTWISE = {
    *(aten._to_copy, aten.detach, aten.clone, aten.expand, aten.full, aten.floor_divide),
    *(aten.polar, aten._conj),
    *(prims.convert_element_type, ops.rescale, ops.uniform, ops.uniform_at, ops.all_reduce, packed.rounded),
}
# These work along the dimensions that their arguments name, and treat the others alike.
_SUMS = {aten.sum, aten.mean}
_MOVES = {aten.slice, aten.slice_scatter, aten.cat, aten.scatter, aten.scatter_add}
_ALONG_DIMS = {
    *(aten._softmax, aten._log_softmax, aten._safe_softmax, aten.logsumexp, aten.linalg_vector_norm),
    *(aten.amax, aten.amin, aten.argmax, aten.argmin, aten.any, aten.all, aten.prod, aten.var),
    *(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.sort, aten.topk),
    *(aten.flip, prims.rev, aten.roll, aten.tril, aten.triu, aten.constant_pad_nd),
    aten.linalg_solve_triangular,
}
# Small, or needed on every rank.
ALWAYS_REPLICATED = {
    *(aten.arange, prims.iota, ops.constant, ops.draw_seed, ops.padding_mask, ops.record_fault),
    *(ops.sort_pairs, ops.all_to_all_counts, received_pairs, ops.step_total),
    *(among_step, own_samples, sum_over_ranks, ops.record_reach),
}

# Those of an axis that has been lowered, with the slot of the full value. Their rule is in `strategies`.
RESHARDS = {ops.all_gather_along: 1, ops.padded_part: 1, ops.reduce_scatter_along: 0, ops.own_part: 0}

# The arguments, by position, in which an operator is linear at once. Each tuple is one choice.
_FIRST, _BOTH = ((0,),), ((0, 1),)
_LINEAR: dict[Any, tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys((aten.view, aten.permute, aten.expand, aten.slice, aten.clone, aten.detach), _FIRST),
    **dict.fromkeys((aten.neg, aten.sum, aten.mean, aten.cat, aten.div, aten._to_copy), _FIRST),
    **dict.fromkeys((ops.permute_rows, ops.combine_rows, ops.all_to_all, ops.rescale), _FIRST),
    **dict.fromkeys((aten.add, aten.sub, aten.slice_scatter), _BOTH),
    **dict.fromkeys((*RESHARDS, ops.all_reduce), _FIRST),
    aten.mul: ((0,), (1,)),
}


@dataclass(frozen=True)
class Rule:
    """`slots` has the dimensions of each of the node's `operands_of`, and then of each result.

    A factor that is in `extents` has that size, and its dimensions are multiples of it, as query heads are
    of key heads.
    """

    slots: tuple[Dims, ...]
    addends: frozenset[int] = frozenset()
    extents: Mapping[str, Size] = field(default_factory=dict)


def kind_of(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """In the order of the arguments, once for each use."""
    return _nodes_in((node.args, node.kwargs))


def results_of(node: fx.Node) -> tuple[Any, ...]:
    spec = node.meta.get("spec")
    return spec if isinstance(spec, tuple) else (spec,)


def slot_shapes(node: fx.Node) -> list[tuple[Size, ...]]:
    specs = (*(operand.meta["spec"] for operand in operands_of(node)), *results_of(node))
    return [spec.shape if isinstance(spec, TensorSpec) else () for spec in specs]


def rule_of(node: fx.Node) -> Rule | None:
    kind = kind_of(node)
    if kind in _EINSUMS:
        rule: Rule | None = _written(node, _EINSUMS[kind])
    elif kind in _BUILDERS:
        rule = _BUILDERS[kind](node)
    elif kind in _POINTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        rule = _pointwise(node)
    else:
        rule = _along(node, worked_dims(node)) if kind in _SUMS | _MOVES | _ALONG_DIMS else None
    if rule is not None and kind in (ops.attention, ops.attention_backward):
        rule = _for_attention(node, rule)
    return rule and _fitted(rule, node)


def linear_slots(node: fx.Node) -> list[frozenset[int]]:
    """Each set of operands that may be partial sums at once, while the others are replicated."""
    if not is_tensor(node) or not spec_of(node).dtype.is_floating_point or node.kwargs.get("rounding_mode"):
        return []
    counts = [len(_nodes_in(argument)) for argument in node.args]
    return [
        frozenset(sum(counts[:position]) + at for position in positions for at in range(counts[position]))
        for positions in _LINEAR.get(kind_of(node), ())
        if all(counts[position] for position in positions)
    ]


def _nodes_in(values: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(values, found.append)
    return found


def _factors(count: int, stem: str = "d") -> Dims:
    return tuple(f"{stem}{dim}" for dim in range(count))


def _last(dims: Sequence[str], count: int) -> Dims:
    return tuple(dims[len(dims) - count :])


def _fitted(rule: Rule, node: fx.Node) -> Rule | None:
    """Leaves out the dimensions that broadcast, and the factors whose sizes only guards make equal."""
    shapes, kind = slot_shapes(node), kind_of(node)
    if list(map(len, rule.slots)) != list(map(len, shapes)):
        return None
    sizes: dict[str, set[Size]] = {}
    # Only operands broadcast, and not those of a join. A sum may keep a dimension as 1.
    first_exact = (
        0 if kind in (aten.cat, aten.slice_scatter) else len(shapes if kind in _SUMS else operands_of(node))
    )
    for slot, (dims, shape) in enumerate(zip(rule.slots, shapes, strict=True)):
        for factor, size in zip(dims, shape, strict=True):
            sizes.setdefault(factor, set()).update({size} - ({1} if slot < first_exact else set()))
    unequal = {factor for factor, own in sizes.items() if len(own) > 1} - {MIXED, MOVED, *rule.extents}
    slots = (
        tuple(
            BROADCAST if size == 1 or factor in unequal else factor
            for factor, size in zip(*pair, strict=True)
        )
        for pair in zip(rule.slots, shapes, strict=True)
    )
    return replace(rule, slots=tuple(slots))


def _written(node: fx.Node, text: str) -> Rule:
    given, returned = (side.split(",") for side in text.split("->"))
    entries = [entry for entry, argument in zip(given, node.args, strict=False) for _ in _nodes_in(argument)]
    slots = []
    for entry, shape in zip([*entries, *returned], slot_shapes(node), strict=False):
        named = entry.lstrip("+.")
        count = len(shape) - len(named) if "..." in entry else 0
        leading = _factors(count)[::-1]
        slots.append(_last((*leading, *named), len(shape)))
    return Rule(tuple(slots), frozenset(slot for slot, entry in enumerate(entries) if "+" in entry))


def _for_attention(node: fx.Node, rule: Rule) -> Rule:
    given = ops.AttentionArguments.of(node)
    # What such a query sees follows from its position.
    positional = {"t": MIXED} if given.causal and given.stops is None else {}
    slots = tuple(tuple(positional.get(factor, factor) for factor in dims) for dims in rule.slots)
    key_heads = spec_of(given.key).shape[2]
    return Rule(slots, extents={} if key_heads == 1 else {"h": key_heads})


def _pointwise(node: fx.Node) -> Rule:
    shapes = slot_shapes(node)
    return Rule(tuple(_last(_factors(len(shapes[-1])), len(shape)) for shape in shapes))


def _along(node: fx.Node, worked: Sequence[int] | None) -> Rule:
    kind, shapes, given = kind_of(node), slot_shapes(node), len(operands_of(node))
    factors = _factors(len(shapes[-1 if kind is aten.cat else 0]))
    worked = range(len(factors)) if worked is None else worked
    mark = MOVED if kind in _MOVES or kind in (aten.gather, ops.stack_rows) else MIXED
    dims = tuple(mark if dim in worked and kind not in _SUMS else own for dim, own in enumerate(factors))
    others = tuple(own for dim, own in enumerate(factors) if dim not in worked)
    slots = [dims if slot < given or len(shape) == len(dims) else others for slot, shape in enumerate(shapes)]
    if kind is aten.cat:
        slots = [(BROADCAST,) if shape == (0,) else own for own, shape in zip(slots, shapes, strict=True)]
    if kind in (aten.gather, aten.scatter, aten.scatter_add):
        # These do not broadcast: a smaller index reads or writes only the first entries.
        short = {dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}
        slots = [tuple(MOVED if dim in short else own for dim, own in enumerate(each)) for each in slots]
    return Rule(tuple(slots))


def _permute(node: fx.Node) -> Rule:
    factors = _factors(len(spec_of(node).shape))
    return Rule((factors, tuple(factors[dim] for dim in arguments(node)[1])))


def _repeat(node: fx.Node) -> Rule:
    source, repeats = arguments(node)
    dims = tuple(
        own if count == 1 else MOVED for own, count in zip(_factors(len(repeats)), repeats, strict=True)
    )
    return Rule((_last(dims, len(spec_of(source).shape)), dims))


def _unfold(node: fx.Node) -> Rule | None:
    source, dim = arguments(node)[:2]
    dims = list(_factors(len(spec_of(source).shape)))
    if not dims:
        return None
    dims[dim] = MIXED
    return Rule((tuple(dims), (*dims, MIXED)))


def _indexed(table: Any, indices: Sequence[Any], chosen: Dims) -> tuple[Dims, list[Dims], Dims]:
    """The dimensions of the table, of each index, and of the entries that they pick."""
    at = [dim for dim, index in enumerate(indices) if index is not None]
    dims = tuple(MOVED if dim in at else own for dim, own in enumerate(_factors(len(spec_of(table).shape))))
    kept, place = [own for own in dims if own != MOVED], at[0] if at[-1] - at[0] < len(at) else 0
    by_index = [_last(chosen, len(spec_of(indices[dim]).shape)) for dim in at]
    return dims, by_index, (*kept[:place], *chosen, *kept[place:])


def _index(node: fx.Node) -> Rule | None:
    args, kind = arguments(node), kind_of(node)
    by_slice = kind in (aten.index_select, aten.index_add)
    rank = len(spec_of(args[0]).shape)
    indices = [*[None] * (args[1] % max(rank, 1)), args[2]] if by_slice else args[1]
    specs = [spec_of(index) for index in indices if index is not None]
    if not rank or not specs or any(spec.dtype in (torch.bool, torch.uint8) for spec in specs):
        return None
    count = max(len(spec.shape) for spec in specs)
    if kind in (aten.index, aten.index_select):
        table, by_index, picked = _indexed(args[0], indices, _factors(count, "i"))
        return Rule((table, *by_index, picked))
    table, by_index, picked = _indexed(args[0], indices, (MOVED,) * count)
    return Rule((table, *by_index, _last(picked, len(spec_of(args[3 if by_slice else 2]).shape)), table))


def _convolution(node: fx.Node) -> Rule | None:
    given = {formal.name: value for formal, value in named_arguments(node)}
    space = MIXED * (len(spec_of(given["weight"]).shape) - 2)
    if given["groups"] != 1:
        x, weight, y, bias = f"bg{space}", f"g*{space}", f"bg{space}", "g"
    else:
        x, weight, y, bias = (
            f"bi{space}",
            f"{'io' if given['transposed'] else 'oi'}{space}",
            f"bo{space}",
            "o",
        )
    if kind_of(node) is aten.convolution:
        rule = _written(node, f"{x},{weight},+{bias}->{y}")
    else:
        # Every rank would give the whole gradient of the bias, which is no partial sum.
        x, weight = (dims.replace("i", MIXED) for dims in (x, weight))
        rule = _written(node, f"{y},{x},{weight}->{x},{weight},{bias}")
    return replace(rule, extents={} if given["groups"] == 1 else {"g": given["groups"]})


def _ctc(node: fx.Node) -> Rule:
    """Targets that lie all in a row cannot be split with their samples."""
    is_forward = kind_of(node) is ctc.ctc
    text = "*b*,b*,b,b->b" if is_forward else "b,*b*,b*,b,b->*b*"
    in_a_row = len(spec_of(arguments(node)[1 if is_forward else 2]).shape) == 1
    return _written(node, text.replace(",b*,", ",b,").replace("b", MOVED) if in_a_row else text)


_BUILDERS: dict[Any, Callable[[fx.Node], Rule | None]] = {
    aten.permute: _permute,
    aten.repeat: _repeat,
    aten.unfold: _unfold,
    **dict.fromkeys((ctc.ctc, ctc.ctc_backward), _ctc),
    aten.gather: lambda node: _along(node, worked_dims(node)),
    ops.stack_rows: lambda node: _along(node, [0]),
    **dict.fromkeys((aten.index, aten.index_select, aten.index_put, aten.index_add), _index),
    **dict.fromkeys((aten.convolution, aten.convolution_backward), _convolution),
}
