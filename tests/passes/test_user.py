from functools import partial

import pytest
import torch
from torch import fx

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import GraphError, UnsupportedError
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.reference import Evaluation
from ruda_compile.ir.specs import spec_of
from ruda_compile.passes.pipeline import pipeline
from ruda_compile.passes.user import Pass, with_user_passes
from tests.models import causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after

aten = torch.ops.aten
MODEL = Custom(lambda a, b, c, x, labels: c(b(a(x)).tanh()).square().mean())


def nothing(graph):
    pass


def test_passes_go_where_they_ask_and_keep_their_order():
    given = [
        nothing,
        partial(nothing),
        Pass(lambda graph: None, after="capture"),
        Pass(nothing, after="capture", name="second"),
        Pass(nothing, before="second", name="between"),
    ]
    order = list(with_user_passes(pipeline("cpu"), given))
    assert order[:3] == ["lambda", "between", "second"]
    assert order[order.index("autodiff") - 2 : order.index("autodiff")] == ["nothing", "nothing_2"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ["fuse"], "function of a torch.fx.Graph"),
        (lambda: [Pass(nothing, after="polish")], "no pass 'polish'. The passes are capture"),
        (lambda: [Pass(nothing, after="fuse")], "before fuse"),
        (lambda: [Pass(nothing, before="capture")], "after capture"),
        (lambda: [Pass(nothing, name="shard")], "already is a pass"),
        (lambda: [Pass(nothing, before="shard", after="loss")], "either"),
    ],
)
def test_a_misplaced_pass_is_refused(make, message):
    with pytest.raises(UnsupportedError, match=message):
        with_user_passes(pipeline("cpu"), make())


def replacing_tanh(make):
    def rewrite(graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            with graph.inserting_before(node):
                node.replace_all_uses_with(make(graph, node.args[0]))

    return rewrite


def tanh_by_sigmoid(graph, x):
    flat = graph.call_function(aten.view.default, (x, [x.meta["val"].numel()]))
    gate = graph.call_function(aten.sigmoid.default, (graph.call_function(aten.mul.Tensor, (flat, 2)),))
    result = graph.call_function(aten.sub.Tensor, (graph.call_function(aten.mul.Tensor, (gate, 2)), 1))
    return graph.call_function(aten.view.default, (result, list(x.meta["val"].shape)))


def test_new_nodes_get_symbolic_shapes_and_a_source_line():
    step = step_after("rewrite", MODEL, rows(), passes=[replacing_tanh(tanh_by_sigmoid)])
    (gate,) = calls(step, aten.sigmoid.default)
    assert not calls(step, aten.tanh.default)
    assert "batch" in str(spec_of(gate)) and "test_user.py" in gate.meta["source"]
    assert_same_meaning(step, MODEL, rows(7))


def test_a_pass_may_return_a_new_graph():
    def copied(graph):
        twin = fx.Graph()
        twin.output(twin.graph_copy(graph, {}))
        return twin

    step = step_after("fuse", MODEL, rows(), passes=[copied, Pass(copied, before="fuse")])
    assert_same_meaning(step, MODEL, rows(7))


def test_a_pass_that_changes_values_fails_the_comparison():
    step = step_after("rewrite", MODEL, rows(), passes=[replacing_tanh(lambda graph, x: x)])
    with pytest.raises(AssertionError, match="eager gives"):
        assert_same_meaning(step, MODEL, rows())


def dropping_waits(graph):
    for node in graph.find_nodes(op="call_function", target=ops.wait):
        if not node.users:
            graph.erase_node(node)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (replacing_tanh(lambda graph, x: graph.call_function(torch.tanh, (x,))), "Use an ATen overload"),
        (replacing_tanh(lambda graph, x: graph.call_function(aten.tanh_.default, (x,))), "works in place"),
        (replacing_tanh(lambda graph, x: graph.call_function(aten.sum.default, (x,))), "cannot call"),
        (replacing_tanh(lambda graph, x: 1 / 0), "rewrite failed on forward: ZeroDivisionError"),
        (lambda graph: "done", "lambda returned a str"),
        (lambda graph: graph.output_node().update_arg(0, ()), "changed the inputs or results"),
        (Pass(dropping_waits, after="shard"), "After pass dropping_waits.* not awaited"),
    ],
)
def test_a_broken_graph_is_blamed_on_its_pass(wrong, message):
    with pytest.raises(GraphError, match=message):
        step_after("fuse", MODEL, rows(), passes=[wrong])


@pytest.mark.slow
def test_the_step_means_the_same_after_every_pass():
    model, batch = causal_model("qwen3_moe", tie_word_embeddings=False), token_batch(3, 7, padding="right")
    expected = eager_outcome(model, batch)
    for name, step in plan(model, batch, mesh=rc.Mesh(1)).stages():
        assert compare(Evaluation(step, model, batch).outcome(), expected).matches(), name
