import pytest
import torch

from ruda_compile import ops
from ruda_compile.analysis.verifier import verify
from ruda_compile.errors import GraphError
from ruda_compile.ir.specs import TensorSpec
from tests.passes.support import Custom, calls, rows, step_after


def forget_a_wait(step):
    step.backward.graph.erase_node(next(iter(calls(step, ops.reduce_scatter)[0].users)))


def forget_a_gradient(step):
    (node,) = calls(step, ops.reduce_scatter)
    node.args = (node.args[0], node.args[1][1:], node.args[2][1:])


def mislabel_a_shape(step):
    calls(step, ops.matmul)[0].meta["spec"] = TensorSpec((1, 1), torch.float32)


def use_too_early(step):
    calls(step, ops.gather)[0].prepend(calls(step, ops.matmul)[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (forget_a_wait, "not awaited exactly once"),
        (forget_a_gradient, "gradient of parts.0.a.weight is reduced 0 times"),
        (mislabel_a_shape, r"is marked float32\[1, 1\]"),
        (use_too_early, "before it is made"),
    ],
)
def test_a_broken_rule_is_reported_with_the_pass(damage, message):
    step = step_after("shard", Custom(lambda a, b, c, x, labels: a(x).square().mean()), rows())
    damage(step)
    with pytest.raises(GraphError, match=f"After pass mine, .*{message}"):
        verify(step, "mine")
