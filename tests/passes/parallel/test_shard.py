import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.ir.step import is_parameter
from tests.models import causal_model, token_batch
from tests.passes.support import calls, step_after


def buckets(function, op):
    return [node.args[0].removeprefix("model.") for node in calls(function, op)]


def test_each_block_is_gathered_in_both_directions_and_a_tied_gradient_is_reduced_once():
    step = step_after("shard", causal_model("llama"), token_batch(2, 8), rc.Mesh(1024))
    assert not any(map(is_parameter, step.forward.inputs + step.backward.inputs))
    assert buckets(step.forward, ops.gather) == ["embed_tokens", "layers.0", "layers.1", "norm"]
    assert buckets(step.backward, ops.gather) == ["norm", "layers.1", "layers.0"]
    assert buckets(step.backward, ops.reduce_scatter) == ["norm", "layers.1", "layers.0", "embed_tokens"]


def test_a_frozen_block_is_gathered_but_not_reduced_and_experts_have_their_own_group():
    model = causal_model("mixtral")
    model.model.layers[1].requires_grad_(False)
    step = step_after("shard", model, token_batch(2, 8), rc.Mesh(2, 2))
    assert {"layers.1", "layers.1.mlp.experts"} <= set(buckets(step.backward, ops.gather))
    reduced = {
        node.args[0]: step.layout.bucket_named[node.args[0]].group for node in calls(step, ops.reduce_scatter)
    }
    assert {name: group for name, group in reduced.items() if "layers" in name} == {
        "model.layers.0": "all",
        "model.layers.0.mlp.experts": "data",
    }
