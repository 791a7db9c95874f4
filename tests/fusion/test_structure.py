"""What the pass does to a graph. No kernel is built."""

import subprocess
import sys
import time

import pytest
import torch

from ruda_compile import ops
from ruda_compile.fusion import is_fusible, is_view
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_item, add_node
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.sizes import symbol
from ruda_compile.passes.fuse import fuse_function
from ruda_compile.tracing import trace_function
from tests.fusion.cases import CASES, rms_norm, rotate
from tests.fusion.support import B, T, fused, kernels, left_to_torch, spec

aten = torch.ops.aten


def calls(function):
    names = (
        "kernel" if isinstance(n.target, Kernel) else n.target.__name__
        for n in function.graph.nodes
        if n.op == "call_function"
    )
    return [name.split(".")[0] for name in names if name != "getitem"]


def product(left, right):
    return ops.matmul(left, right, None, torch.float32)


def test_a_graph_of_external_nodes_and_strided_views_is_left_alone():
    function = trace_function(
        lambda x, w: product(x[:, :4], w.t()).cumsum(0), [spec(T, 8), spec(6, 4)], "f", decompose=True
    )
    before = list(function.graph.nodes)
    fuse_function(function)
    assert list(function.graph.nodes) == before


def test_nodes_are_told_apart():
    function = trace_function(lambda x: (x.t().exp() % 2.5).cumsum(0), [spec(T, 8)], "f", decompose=True)
    nodes = [node for node in function.graph.nodes if node.op == "call_function"]
    assert [(is_view(node), is_fusible(node)) for node in nodes] == [
        (True, True),
        (False, True),
        *[(False, False)] * 2,
    ]


def test_a_transpose_for_matmul_shares_the_buffer():
    def code(x, w):
        y = x.exp()
        return product(y, w), product(y.t(), x)

    function = fused(code, [spec(T, 8), spec(8, 8)])
    assert calls(function) == ["kernel", "matmul", "permute", "matmul"]
    assert len(kernels(function)[0].output_dtypes) == 1


def test_attention_gets_its_own_order_without_a_copy():
    def code(q, cos):
        turned = (q.transpose(1, 2) * cos + rotate(q.transpose(1, 2))).transpose(1, 2)
        return ops.attention(turned, q, q, None, None, True, 1.0)[0]

    assert calls(fused(code, [spec(B, T, 2, 16), spec(T, 16)])) == ["kernel", "attention"]


def test_a_reshape_that_strides_cannot_express_becomes_a_kernel():
    function = fused(lambda x, w: product(x.transpose(0, 1).flatten(0, 1), w), [spec(B, T, 8), spec(8, 8)])
    assert calls(function) == ["kernel", "view", "matmul"]


def test_outputs_are_contiguous_in_any_dtype():
    assert calls(fused(lambda x: (x.t(), x.flatten()), [spec(T, 8)])).count("kernel") == 1
    assert left_to_torch(fused(lambda x: x.t(), [spec(T, 8, dtype=torch.complex64)])) == [aten.clone.default]


def test_a_kernel_that_takes_memory_waits_for_its_reader():
    def code(x, w):
        wide = x[:, :1].expand(-1, 64).exp()
        return product(product(x, w), w), wide

    assert calls(fused(code, [spec(T, 8), spec(8, 8)])) == ["matmul", "matmul", "kernel"]


def test_a_kernel_that_frees_memory_runs_at_once():
    def code(x, w):
        total = product(x, w).sum(0)
        return product(x, w.t()), total

    assert calls(fused(code, [spec(T, 8), spec(8, 8)])) == ["matmul", "permute", "kernel", "matmul"]


@pytest.mark.parametrize("needs", ["nothing", "its result", "its size"])
def test_only_what_does_not_need_a_collective_moves_above_it(needs):
    function, shape, received = Function("f"), spec(T, 8), symbol("received")
    graph = function.graph
    x = add_input(graph, "x", shape)
    first = add_node(graph, aten.exp.default, (x,), shape)
    exchange = add_node(graph, ops.Op(torch.clone, has_effect=True), (first,), (shape, received))
    other = {"nothing": 2, "its result": add_item(exchange, 0), "its size": received}[needs]
    graph.output((add_node(graph, aten.mul.Tensor, (x, other), shape),))
    fuse_function(function)
    assert calls(function) == ["kernel", "clone", *["kernel"] * (needs != "nothing")]


def test_a_transposed_operand_is_copied_without_turning_its_rows():
    def code(q, k):
        return torch.bmm(q, k.permute(0, 2, 3, 1).flatten(0, 1))

    (copy,) = kernels(fused(code, [spec(2 * B, T, 16), spec(B, T, 2, 16)]))
    assert [value.attribute.stride for value in copy.values if value.op == "load"] == [1]


def test_saved_tensors_are_contiguous():
    function = Function("f")
    x = add_input(function.graph, "x", spec(T, 8))
    turned = add_node(function.graph, aten.permute.default, (x, [1, 0]), spec(8, T))
    function.graph.output((add_node(function.graph, ops.save, (turned,), None),))
    fuse_function(function)
    assert calls(function) == ["kernel", "save"]


def test_a_whole_tensor_is_not_given_to_the_thread_that_sums_it():
    function = fused(lambda x: x - x.mean(), [spec(T, 512)])
    assert not any(value.op == "reduce" for value in kernels(function)[-1].values)


def test_kernels_do_not_depend_on_the_names_of_sizes():
    first, second = (kernels(fused(rms_norm, [spec(rows, 64), spec(64)])) for rows in (B, T))
    assert first == second and first[0].name.isidentifier()
    assert first != kernels(fused(rms_norm, [spec(B, 32), spec(32)]))


@pytest.mark.slow
def test_kernels_are_the_same_in_another_process_and_need_no_triton():
    script = (
        "import sys; from tests.fusion.cases import CASES; from tests.fusion.support import fused, kernels\n"
        "before = set(sys.modules); import ruda_compile.codegen.triton.fused\n"
        "assert 'triton' not in set(sys.modules) - before\n"
        "print([kernels(fused(case.code, case.specs)) for case in CASES.values()])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str([kernels(fused(case.code, case.specs)) for case in CASES.values()])


def overlapping_chain(length):
    function, shape = Function("chain"), spec(T, 32)
    graph = function.graph
    pool = [add_input(graph, f"x{number}", shape) for number in range(4)]
    for step in range(length // 2):
        moved = (aten.flip.default, (pool[-1], [1])) if step % 3 else (aten.tanh.default, (pool[-1],))
        pool.append(add_node(graph, aten.add.Tensor, (add_node(graph, *moved, shape), pool[-3]), shape))
    graph.output(tuple(pool[::7]))
    return function


def test_time_is_near_linear_on_overlapping_chains():
    seconds = []
    for length in (300, 2400):
        function, start = overlapping_chain(length), time.process_time()
        fuse_function(function)
        seconds.append(time.process_time() - start)
    assert seconds[1] < 20 * seconds[0]
