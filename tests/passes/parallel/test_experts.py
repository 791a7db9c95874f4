import pytest

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.specs import spec_of
from tests.models import causal_model, token_batch
from tests.passes.support import assert_same_meaning, calls, step_after


def test_one_expert_rank_sorts_and_multiplies_with_no_all_to_all():
    model = causal_model("mixtral")
    step = step_after("experts", model, token_batch(2, 8))
    assert [len(calls(step, op)) for op in (ops.routed_experts, ops.all_to_all, ops.grouped_matmul)] == [
        0,
        0,
        2,
    ]
    assert_same_meaning(step, model, token_batch(3, 6))


def test_several_expert_ranks_exchange_each_token_once_and_hold_only_their_own_experts():
    step = step_after("experts", causal_model("mixtral"), token_batch(2, 8), rc.Mesh(256, 4))
    assert len(calls(step, ops.all_to_all_counts)) == 1
    assert [(node.args[2], str(spec_of(node))) for node in calls(step, ops.all_to_all)] == [
        ("dispatch", "float32[received, 32]"),
        ("dispatch", "int64[received, 2]"),
        ("dispatch", "float32[received, 2]"),
        ("return", "float32[sent, 32]"),
    ]
    assert {str(spec_of(node.args[1]).shape[0]) for node in calls(step, ops.grouped_matmul)} == {
        "owned_of_5_on_4"
    }
    assert [step.layout.sizes(position)["owned_of_5_on_4"] for position in range(4)] == [2, 1, 1, 1]


def test_expert_weights_read_outside_their_layer_are_refused():
    model = causal_model("mixtral")
    model.model.layers[0].mlp.register_forward_hook(lambda block, _, out: out + block.experts.down_proj.sum())
    with pytest.raises(UnsupportedError, match="down_proj is read outside its expert layer"):
        step_after("experts", model, token_batch(2, 8), rc.Mesh(1, 2))
