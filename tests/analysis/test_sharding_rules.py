"""Checks every sharding rule by brute force: each of its strategies runs on ranks, against whole tensors."""

import itertools

import pytest
import torch
from torch import fx

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.analysis import sharding_rules
from ruda_compile.analysis.sharding_rules import slot_shapes
from ruda_compile.analysis.strategies import Strategies
from ruda_compile.codegen.reference import ReferenceTarget, run_on_rank
from ruda_compile.distributed.in_process import run_in_process
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_item, add_node
from ruda_compile.ir.sharding import PARTIAL, RANK_ON, TENSOR, Split, canonical
from ruda_compile.ir.specs import TensorSpec, place
from ruda_compile.ops import ctc, packed, sinkhorn, sparse
from ruda_compile.passes.sharding.lower import lower_function
from ruda_compile.runtime.resharding import ReshardingContext
from ruda_compile.support.torch_private import pytree

aten, prims = torch.ops.aten, torch.ops.prims
F64 = torch.float64
_generator = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, generator=_generator, dtype=F64)


def ids(high, *shape):
    return torch.randint(high, shape, generator=_generator)


def attention_arguments(key_heads, causal, edges=0):
    parts = real(3, 5, 6, 2), real(3, 5, key_heads, 2), real(3, 5, key_heads, 4)
    spans = torch.tensor([[[0, 0, 2, 2, 3]] * 3, [[1, 3, 3, 5, 5]] * 3], dtype=torch.int32)
    return *parts, real(3, 6, 5, 5), (ids(4, 3, 5) > 0), causal, 0.5, *spans[:edges]


def attention_cases():
    cases = [(3, False), (6, True), (1, False), (2, True, 1), (2, False, 1), (2, True, 2)]
    for given in itertools.starmap(attention_arguments, cases):
        yield ops.attention, given
        yield ops.attention_backward, (real(3, 5, 6, 4), *ops.attention(*given), *given)


def convolution_cases():
    for groups, transposed in itertools.product((1, 3, 6), (False, True)):
        weight = real(6, 12 // groups, 2) if transposed else real(12, 6 // groups, 2)
        x, options = real(3, 6, 5), ([1], [1], [1], transposed, [0], groups)
        yield aten.convolution.default, (x, weight, real(12), *options)
        gradient = torch.ones_like(aten.convolution(x, weight, None, *options)).cumsum(1).cumsum(0)
        yield aten.convolution_backward.default, (gradient, x, weight, [12], *options, [True] * 3)


def head_cases():
    labels = torch.tensor([0, 6, -100, 3, 4])
    head = real(5, 4), real(7, 4), real(7), labels, real(7).abs(), (-100, 0.1, 0.5, 2.0)
    yield ops.linear_row_losses, head
    yield ops.linear_logit_statistics, (*head[:4], head[5])
    yield ops.logit_statistics, (real(5, 7), labels, -100)
    yield ops.linear_cross_entropy, (*head, real(5), real(), (True, True, True))
    yield ops.cross_entropy, (real(5, 7), labels, -100, 0.1, real(7))


def routing_cases():
    source, places, offsets = ops.sort_pairs(ids(3, 5, 2), 3, 10)
    yield ops.permute_rows, (real(5, 6), source, places)
    yield ops.combine_rows, (real(10, 6), source, places)
    yield ops.grouped_matmul, (real(10, 4), real(3, 4, 6), offsets)
    yield ops.grouped_outer, (real(10, 4), real(10, 6), offsets)


X, CHOSEN = real(4, 6, 5), ids(4, 3, 5, 3)
ALIGNED = X.log_softmax(-1), ids(4, 6, 2) + 1, ids(2, 6) + 3, ids(3, 6), 0, False
CASES = [
    (aten.mm.default, (real(4, 6), real(6, 5))),
    (aten.addmm.default, (real(5), real(4, 6), real(6, 5))),
    (aten.bmm.default, (real(3, 4, 6), real(3, 6, 5))),
    (ops.matmul, (real(4, 6), real(6, 5), real(5), F64)),
    (ops.matmul, (real(4, 6), real(6, 5), real(4, 5), F64)),
    (ops.matmul, (real(4, 6), real(6, 1), real(1), F64)),
    (aten.embedding.default, (real(7, 4), ids(7, 3, 5))),
    (ops.embedding_gradient, (real(9, 4), ids(7, 9), 7, 5, real(7, 4))),
    *attention_cases(),
    *convolution_cases(),
    *head_cases(),
    *routing_cases(),
    (ops.topk, (X, 2)),
    (ctc.ctc.default, ALIGNED),
    (ctc.ctc_backward.default, (real(6), *ALIGNED)),
    (sinkhorn.sinkhorn, (real(3, 4, 3, 3).abs(), 3, -1, 0.0, False)),
    (sinkhorn.sinkhorn_backward, (real(4, 3, 3), real(4, 3, 3).abs(), 3, -1, 0.0, False)),
    (sparse.chosen_dots, (real(3, 5, 4, 6), real(3, 4, 6), CHOSEN)),
    (sparse.chosen_sum, (real(3, 5, 4, 3), real(3, 4, 6), CHOSEN)),
    (sparse.chosen_outer, (real(3, 5, 4, 3), real(3, 5, 4, 6), CHOSEN, 4)),
    (sparse.choose_rows, (real(3, 5, 4, 6), real(3, 5, 4), real(3, 4, 6), ids(5, 3, 4) > 0, ids(5, 5), 2)),
    (aten.searchsorted.Tensor, (X.sort().values, real(4, 6, 3))),
    (aten.searchsorted.Tensor, (real(6).sort().values, real(6, 3))),
    (aten.view_as_complex.default, (real(4, 3, 2),)),
    (aten.view_as_real.default, (torch.complex(X, X + 1),)),
    (aten._conj.default, (torch.complex(X, X + 1),)),
    (aten.polar.default, (X.abs(), real(6, 5))),
    *(
        (target, (X, real(6, 1)))
        for target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    ),
    (aten.add.Tensor, (X, 2.0)),
    (aten.div.Tensor, (X, real(5)), {}),
    (aten.div.Tensor_mode, (X, real(5)), {"rounding_mode": "floor"}),
    (aten.where.self, (ids(2, 4, 1, 5) > 0, X, real())),
    (aten.floor_divide.default, (ids(9, 4, 6), 2)),
    *(
        (target, (X,))
        for target in (aten.neg.default, aten.exp.default, aten.clone.default, aten.detach.default)
    ),
    (aten._to_copy.default, (X.float(),), {"dtype": F64}),
    (aten._to_copy.default, (3 * X,), {"dtype": torch.int64}),
    (prims.convert_element_type.default, (X.float(), F64)),
    (aten.expand.default, (real(6, 1), [4, 6, 5])),
    (aten.full.default, ([4, 6], 2.0)),
    (ops.uniform, (torch.tensor(7), [4, 6, 5])),
    (ops.uniform_at, (torch.tensor(7), ids(99, 4, 6))),
    (ops.rescale, (X, real())),
    (packed.rounded, (X, torch.bfloat16)),
    (aten.permute.default, (X, [2, 0, 1])),
    *(
        (aten.view.default, (X, shape))
        for shape in ([24, 5], [4, 2, 3, 5], [2, 2, 30], [4, 6, 1, 5], [3, 40])
    ),
    *(
        (aten.slice.Tensor, (X, 1, *bounds))
        for bounds in ((0, 3, 1), (2, 6, 1), (3, 6, 1), (1, 6, 2), (0, 5, 2))
    ),
    (aten.slice_scatter.default, (X, real(4, 3, 5), 1, 3, 2**63 - 1)),
    (aten.slice_scatter.default, (X, real(4, 3, 5), 1, 1, 6, 2)),
    (aten.cat.default, ([real(4, 3, 5), real(4, 3, 5)], 1)),
    (aten.cat.default, ([real(4, 2), real(4, 4)], -1)),
    (aten.cat.default, ([real(0), real(4, 2, 6)], -2)),
    (ops.stack_rows, (real(2, 5), real(4, 5))),
    (aten.repeat.default, (X, [2, 1, 3, 1])),
    (aten.unfold.default, (X, 1, 3, 2)),
    (aten.gather.default, (X, 1, ids(6, 4, 3, 5))),
    (aten.gather.default, (X, 1, ids(6, 1, 3, 5))),
    (aten.scatter.src, (X, 2, real(4, 6, 5).argsort()[..., :2], real(4, 6, 2))),
    (aten.scatter_add.default, (X, 1, ids(6, 3, 2, 5), real(4, 3, 5))),
    (aten.index_select.default, (X, 1, ids(6, 7))),
    (aten.index_add.default, (X, 1, ids(6, 7), real(4, 7, 5))),
    (aten.index.Tensor, (X, [None, ids(6, 3, 4)])),
    (aten.index.Tensor, (X, [ids(4, 3, 1), None, ids(5, 4)])),
    (aten.index_put.default, (X, [None, ids(6, 3)], real(3, 5), True)),
    (aten.index_put.default, (X, [ids(4, 3), None, ids(5, 3)], real(3, 6), True)),
    *(
        (target, (X, [0, 2], keep))
        for target in (aten.sum.dim_IntList, aten.mean.dim)
        for keep in (False, True)
    ),
    *(
        (target, (X,))
        for target in (aten.sum.default, aten.mean.default, aten.tril.default, aten.triu.default)
    ),
    (aten.sum.dim_IntList, (ids(9, 4, 6), [0])),
    *((target, (X, [1])) for target in (aten.amax.default, aten.amin.default, aten.logsumexp.default)),
    *((target, (X, [1])) for target in (aten.flip.default, prims.rev.default, aten.var.correction)),
    *((target, (X, 1)) for target in (aten.argmax.default, aten.argmin.default, aten.prod.dim_int)),
    *((target, (X, 1)) for target in (aten.cumsum.default, aten.cumprod.default, aten.sort.default)),
    *((target, (X, 1)) for target in (aten.cummax.default, aten.cummin.default, aten._safe_softmax.default)),
    *((target, (X, 1, False)) for target in (aten._softmax.default, aten._log_softmax.default)),
    *((target, (X > 1, 1)) for target in (aten.any.dim, aten.all.dim)),
    (aten.topk.default, (X, 2, 1)),
    (aten.roll.default, (X, [1], [1])),
    (aten.linalg_vector_norm.default, (X, 2, [1], True)),
    (aten.constant_pad_nd.default, (X, [0, 0, 1, -2], 3.0)),
    (aten.linalg_solve_triangular.default, (real(4, 3, 3).abs() + 1, real(4, 3, 5)), {"upper": True}),
]


def spec_like(value):
    return TensorSpec(tuple(value.shape), value.dtype)


def share_of(value, rank, parts):
    """Each rank holds something, or an operator that is not linear could pass."""
    return value * (rank + 1) / sum(range(parts + 1))


def one_call(target, args, kwargs, expected, parts, strategy=None):
    """A function of whole tensors that runs `target` as the strategy says; and that call."""
    graph, placements = (function := Function("one")).graph, iter(strategy.operands if strategy else ())

    def moved(node, placement):
        spec = node.meta["spec"].placed(TENSOR, placement)
        if placement == PARTIAL:
            return add_node(graph, share_of, (node, RANK_ON[TENSOR], parts), spec)
        return (
            node if placement == node.meta["spec"].on(TENSOR) else add_node(graph, ops.reshard, (node,), spec)
        )

    def given(value):
        is_tensor = isinstance(value, torch.Tensor)
        return moved(add_input(graph, "x", spec_like(value)), next(placements, None)) if is_tensor else value

    several = isinstance(expected, tuple)
    spec = tuple(map(spec_like, expected)) if several else spec_like(expected)
    call = add_node(graph, target, fx.node.map_aggregate(args, given), spec, kwargs=kwargs)
    if strategy:
        place(call, TENSOR, strategy.results)
    graph.output(
        tuple(moved(add_item(call, at), None) for at in range(len(spec))) if several else (moved(call, None),)
    )
    return function, call


def splits_of(dim, size):
    for outer, units in itertools.product(range(1, size + 1), range(2, size + 1)):
        if size % (outer * units) == 0:
            yield Split(dim, outer, ((units, size // (outer * units)),))
    yield from (Split(dim, 1, ((cut, 1), (size - cut, 1))) for cut in range(2, size - 1, 2))


def strategies_of(call, parts):
    strategies = Strategies(parts)
    found = {
        strategies.with_split(call, slot, canonical(split, parts))
        for slot, shape in enumerate(slot_shapes(call))
        for dim, size in enumerate(shape)
        for split in splits_of(dim, size)
    }
    return [*(found - {None}), *strategies.linear(call)]


def check_case(target, args, kwargs, parts):
    expected = target(*args, **kwargs)
    allowed = strategies_of(one_call(target, args, kwargs, expected, parts)[1], parts)
    functions = [one_call(target, args, kwargs, expected, parts, strategy)[0] for strategy in allowed]
    for function in functions:
        lower_function(function, parts)
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]

    def on_rank(ranks):
        context = ReshardingContext({str(RANK_ON[TENSOR]): ranks.rank}, ranks)
        return [run_on_rank(function, context, *tensors) for function in functions]

    for results in run_in_process(rc.Mesh(1, tensor=parts), ReferenceTarget().library, on_rank):
        for strategy, actual in zip(allowed, results, strict=True):
            wanted = tuple(expected) if isinstance(expected, tuple) else (expected,)
            torch.testing.assert_close(actual, wanted, msg=lambda text, own=strategy: f"{own}: {text}")
    return len(allowed)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_every_strategy_gives_the_result_on_whole_tensors(case):
    target, args, kwargs = (*case, {})[:3]
    tried = sum(check_case(target, args, kwargs, parts) for parts in (2, 3))
    assert tried > 0


def test_every_operator_with_a_rule_is_checked():
    rules = sharding_rules
    tables = rules._EINSUMS, rules._BUILDERS, rules._POINTWISE, rules._SUMS, rules._MOVES, rules._ALONG_DIMS
    checked = {getattr(case[0], "overloadpacket", case[0]) for case in CASES}
    # These need ranks of their own, which the tests of meshes with two axes give them.
    collectives = {ops.all_to_all, ops.all_reduce, ops.class_range, *rules.RESHARDS}
    assert {kind for table in (*tables, rules._LINEAR) for kind in table} - checked == collectives


def test_the_check_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(sharding_rules._EINSUMS, aten.cumsum, "...->...")
    with pytest.raises(AssertionError):
        check_case(aten.cumsum.default, (X, 1), {}, 2)
