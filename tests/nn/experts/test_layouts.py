"""A different expert layout in each layer."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile import ExpertLayout, ops
from ruda_compile.analysis.verifier import verify
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import GraphError, MeshError
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch
from tests.nn.experts.models import SOFTMAX, Stack, own_share, rows
from tests.passes.support import calls, step_after

# Layers 1 and 3 are dense, and layer 4 takes the mesh's own degree.
LAYOUTS = {
    "model.layers.0": ExpertLayout(4, [0, 3, 3, 4, 6]),
    "model.layers.2.mlp.experts": ExpertLayout(1),
    "model.layers.5.mlp": ExpertLayout(2, [0, 1, 6]),
}


def mixed_model():
    return causal_model("qwen3_moe", num_hidden_layers=6, mlp_only_layers=[1, 3])


def train_beside_eager():
    model = mixed_model()
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(2, 2, LAYOUTS))
    optimizers = [rc.AdamW(program, eps=1e-4), torch.optim.AdamW(model.parameters(), eps=1e-4)]
    for step, empty in enumerate((None, 1, 2)):
        batches = [token_batch(1 + at % 3, 5 + at, 10 * step + at) for at in range(5)]
        assert_matches_eager(program, program.step(own_share(batches, empty)), model, batches)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.testing.assert_close(program.clip_grad_norm_(0.5), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)
    shards = (program.get_parameter(f"model.layers.{at}.mlp.experts.down_proj") for at in (0, 2, 4, 5))
    return [len(shard.to_local()) / (32 * 22) for shard in shards]


def test_degrees_1_2_and_4_with_uneven_owners_match_eager(ranks):
    experts_held = [[3, 1.5, 1.5, 0.5], [0, 1.5, 1.5, 2.5], [1, 1.5, 1.5, 0.5], [2, 1.5, 1.5, 2.5]]
    assert ranks.run(4, train_beside_eager) == experts_held


def test_each_gradient_is_reduced_over_the_ranks_that_own_the_same_experts():
    step = step_after("shard", mixed_model(), token_batch(2, 8), rc.Mesh(4, 2, LAYOUTS))
    buckets = (step.layout.bucket_named[node.args[0]] for node in calls(step, ops.reduce_scatter))
    groups = {bucket.name: list(step.layout.partitions[bucket.group][0]) for bucket in buckets}
    everyone = list(range(8))
    expected = {0: [0, 4], 2: everyone, 4: [0, 2, 4, 6], 5: [0, 2, 4, 6]}
    assert {at: groups.pop(f"model.layers.{at}.mlp.experts") for at in expected} == expected
    assert all(members == everyone for members in groups.values())


def test_the_report_names_each_layers_groups_and_counts_its_fullest_rank():
    def report(boundaries):
        return plan(
            Stack(SOFTMAX), rows(9), mesh=rc.Mesh(4, 2, {"blocks.1": ExpertLayout(4, boundaries)})
        ).report()

    even, uneven = report(None), report([0, 1, 2, 7, 8])
    exchanges = {each.group for each in even.collectives if each.kind == "all_to_all"}
    assert exchanges == {"expert", "expert (degree 4)"}
    assert uneven.parameter_bytes_per_rank - even.parameter_bytes_per_rank == (5 - 2) * 3 * 5 * 6 * 4 // 2
    assert uneven.flops > even.flops


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"blocks.1": ExpertLayout(3)}, "blocks.1 has expert degree 3, which does not divide the 4 ranks"),
        ({"blocks.1": ExpertLayout(0)}, "blocks.1 has expert degree 0"),
        ({"blocks.1": ExpertLayout(2, [1, 4, 8])}, "expert 0 of layer blocks.1 has no owner"),
        ({"blocks.1": ExpertLayout(2, [0, 4, 7])}, r"blocks.1.mlp.experts has 8 .* expert 7 has no owner"),
        ({"blocks.1": ExpertLayout(2, [0, 4, 9])}, r"blocks.1.mlp.experts has 8 .* there is no expert 8"),
        ({"blocks.1": ExpertLayout(4, [0, 5, 3, 6, 8])}, "expert 3 of layer blocks.1 has two owners"),
        ({"blocks.1": ExpertLayout(2, [0, 8])}, "blocks.1 has degree 2 and boundaries"),
        ({"blocks.1": ExpertLayout(2, [0, 4.0, 8])}, "blocks.1 has degree 2 and boundaries"),
        ({"blocks.1": 2}, "'blocks.1' is given 2"),
        ({"head": ExpertLayout(2)}, "layer head, where the model has no experts"),
        ({"blocks": ExpertLayout(2), "blocks.1": ExpertLayout(4)}, "blocks.1.mlp.experts has two layouts"),
    ],
)
def test_bad_layouts_are_refused_by_name_with_no_ranks_running(layers, message):
    with pytest.raises(MeshError, match=message):
        plan(Stack(SOFTMAX), rows(2), mesh=rc.Mesh(4, layers=layers))


def compile_with_own_boundaries():
    layers = {"blocks.1": ExpertLayout(2, [0, 3 + dist.get_rank(), 8])}
    with pytest.raises(MeshError, match=r"disagree on the mesh .*blocks.1"):
        rc.compile(Stack(SOFTMAX), rows(2), mesh=rc.Mesh(layers=layers))
    with pytest.raises(MeshError, match="blocks has expert degree 4, which does not divide the 2 ranks"):
        rc.compile(Stack(SOFTMAX), rows(2), mesh=rc.Mesh(layers={"blocks": ExpertLayout(4)}))


def test_ranks_that_disagree_on_a_layout_all_raise(ranks):
    ranks.run(2, compile_with_own_boundaries)


def _drop_an_exchange(step):
    exchange = next(node for node in calls(step, ops.all_to_all) if node.args[2] == "dispatch gradient")
    exchange.replace_all_uses_with(exchange.args[0])
    exchange.graph.erase_node(exchange)


def _exchange_with_the_other_degree(step):
    ours, theirs = (node.args[0].meta for node in calls(step, ops.all_to_all_counts))
    ours["spec"] = theirs["spec"]


def _shard_experts_over_all(step):
    buckets = tuple(replace(bucket, group="all") for bucket in step.layout.buckets)
    step.layout = replace(step.layout, buckets=buckets)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop_an_exchange, "runs return gradient, dispatch gradient, which"),
        (_exchange_with_the_other_degree, "not its experts' degree"),
        (_shard_experts_over_all, "mlp.experts is sharded over all"),
    ],
)
def test_the_verifier_refuses_collectives_that_could_deadlock(damage, message):
    step = step_after("shard", Stack(SOFTMAX), rows(2), rc.Mesh(2, 2, {"blocks.1": ExpertLayout(4)}))
    damage(step)
    with pytest.raises(GraphError, match=message):
        verify(step, "damage")
