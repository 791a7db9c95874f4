import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.ir.function import Function
from tests.models import causal_model, token_batch
from tests.passes.support import calls, step_after


def between(start):
    """What runs while a collective travels."""
    (wait,) = start.users
    return [node.target for node in start.graph.nodes if start < node < wait]


def test_one_block_runs_during_each_gather_and_each_reduction():
    step = step_after("schedule", causal_model("llama", num_hidden_layers=3), token_batch(2, 8), rc.Mesh(2))

    def blocks_during(function, op):
        starts = [node for node in calls(function, op) if "layers" in node.args[0]]
        return [sum(isinstance(target, Function) for target in between(start)) for start in starts]

    assert blocks_during(step.forward, ops.gather) == [0, 1, 1]
    assert blocks_during(step.backward, ops.gather) == [0, 1, 1]
    assert blocks_during(step.backward, ops.reduce_scatter) == [1, 1, 0]


def test_weight_gradients_run_while_the_tokens_gradients_travel():
    step = step_after("schedule", causal_model("mixtral"), token_batch(2, 8), rc.Mesh(1, 2))
    assert not calls(step, ops.all_to_all)
    last = [node for node in calls(step, ops.start_all_to_all) if node.args[2] == "dispatch gradient"]
    assert [between(start).count(ops.grouped_outer) for start in last] == [2, 2]
