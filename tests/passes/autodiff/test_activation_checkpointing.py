import pytest
import torch
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.analysis.verifier import verify
from ruda_compile.ir.graph import ancestors
from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.step import is_parameter
from ruda_compile.passes.autodiff.activation_checkpointing import recompute
from tests.models import causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after, step_before


def saved(step):
    return list(step.forward.outputs[-1].args)


def test_a_pointwise_chain_keeps_one_value_and_no_parameter():
    model = Custom(lambda a, b, c, x, labels: b(F.gelu(a(x)).exp().sin()).mean())
    assert len(saved(step_before("recompute", model, rows()))) > 3
    step = step_after("recompute", model, rows())
    assert [node.op if node.op == "placeholder" else node.target for node in saved(step)] == [
        "placeholder",
        ops.matmul,
    ]
    assert not any(map(is_parameter, saved(step)))
    assert_same_meaning(step, model, rows(4))


def test_dropout_keeps_its_seed_and_not_its_mask():
    step = step_after("recompute", Custom(lambda a, b, c, x, labels: F.dropout(a(x)).mean()), rows())
    assert ops.draw_seed in {node.target for node in saved(step)}
    assert calls(step.backward, ops.uniform)
    assert ops.uniform not in {node.target for node in ancestors(saved(step))}


def test_routing_all_to_alls_and_matmuls_are_never_repeated():
    arguments = causal_model("qwen3_moe"), token_batch(2, 8), rc.Mesh(1, 2)
    costly = (
        ops.topk,
        ops.sort_pairs,
        ops.all_to_all,
        ops.matmul,
        ops.grouped_matmul,
        ops.attention,
        torch.ops.aten.sum.dim_IntList,
    )
    before, after = step_before("recompute", *arguments), step_after("recompute", *arguments)
    assert [len(calls(after, op)) for op in costly] == [len(calls(before, op)) for op in costly]


@pytest.mark.parametrize("policy", LEVELS[2:6:3])
def test_a_price_on_memory_repeats_matmuls_but_never_routing(policy):
    model = causal_model("qwen3_moe")
    step = step_before("recompute", model, token_batch(2, 8))
    recompute(step, policy)
    verify(step, "recompute")
    backwards = [function.backward for function in step.functions() if function.backward]
    assert any(len(calls(function, ops.grouped_matmul)) == 3 for function in backwards)
    assert any(len(calls(function, ops.grouped_matmul)) == 2 for function in backwards) == (policy.share < 1)
    assert not [
        node for function in backwards for op in (ops.topk, ops.sort_pairs) for node in calls(function, op)
    ]
    assert_same_meaning(step, model, token_batch(3, 5))
