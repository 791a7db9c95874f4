import pytest
import torch

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.compiler.compiler import plan
from ruda_compile.planning.choices import Candidate
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.search import Planner
from ruda_compile.planning.timeline import Timeline, compute_seconds, step_seconds
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch


def moe():
    with torch.device("meta"):
        return causal_model("qwen3_moe", hidden_size=1024, moe_intermediate_size=1024, num_experts=16)


def dense(length, cluster, schedule=None, **sizes):
    with torch.device("meta"):
        model = causal_model(
            "llama",
            hidden_size=1024,
            intermediate_size=4096,
            num_attention_heads=8,
            num_key_value_heads=8,
            **sizes,
        )
    tokens = torch.zeros(1, length, dtype=torch.int64)
    return Planner(
        model, {"input_ids": tokens, "labels": tokens}, cluster, schedule, target="triton", precision="bf16"
    )


def test_transfer_times_follow_the_stated_rates():
    cluster = Cluster(link_bandwidth=100, network_bandwidth=10, gpus_per_node=4, hop_seconds=0)
    assert cluster.transfer_seconds("all_gather", 400, 4, 1) == 300 / 100
    assert cluster.transfer_seconds("all_gather", 800, 8, 1) == 700 / 40
    assert cluster.transfer_seconds("reduce_scatter", 200, 2, 4) == 100 / 10
    assert cluster.transfer_seconds("all_to_all", 800, 8, 1) == 400 / 10
    assert cluster.transfer_seconds("send", 800, 2, 4) == 800 / 10


def test_nothing_runs_before_what_it_waits_for_and_transfers_hide_behind_kernels():
    on_eight = plan(moe(), token_batch(4, 64), mesh=rc.Mesh(2, 8), target="triton")
    graph = on_eight.memory.graph
    spans = Timeline(graph).spans(Scenario.of(graph, on_eight.step.layout, on_eight.sizes), Cluster())
    by_node, arrived = {span.node: span for span in spans}, 0.0
    for node in graph.nodes:
        if node.target is ops.wait:
            arrived = max(arrived, by_node[node.args[0]].end)
        elif node in by_node:
            assert by_node[node].start >= arrived
    travelling = sum(span.end - span.start for span in spans if span.transfer)
    assert max(travelling, compute_seconds(spans)) < step_seconds(spans) < travelling + compute_seconds(spans)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [rc.Mesh(8, 2), rc.Mesh(1, 2, tensor=2, context=2)], ids=["expert", "all"])
def test_a_prediction_is_that_of_a_trace_for_its_own_mesh(mesh):
    planner = Planner(moe(), token_batch(1, 64), Cluster(), target="triton")
    choice = planner.predict(Candidate(mesh, 8 * mesh.ranks, 4, 4))
    exact = plan(moe(), token_batch(4, 64), mesh=mesh, target="triton").at_level(4)
    assert choice.peak_bytes_per_rank == exact.memory.peak(exact.sizes, accumulating=True)


def test_samples_are_dealt_evenly_to_the_model_parallel_groups():
    mesh = rc.Mesh(3, pipeline=2, tensor=2)
    assert sorted(map(mesh.turn_of, range(12))) == list(range(12))
    for samples, rows in ((3, 1), (7, 1), (30, 2)):
        shares = [len(range(mesh.turn_of(rank), samples, 12)) for rank in range(12)]
        counts = [sum(-(-shares[own] // rows) for own in mesh.model_group(rank)) for rank in range(12)]
        assert max(counts) == Candidate(mesh, samples, rows, 0).micro_batches


@pytest.mark.slow
def test_the_choice_follows_the_job():
    (one_sequence,) = dense(32768, Cluster()).choices(4, 1, {}, wanted=1)
    assert one_sequence.candidate.mesh.tensor * one_sequence.candidate.mesh.context == 4
    slow_network = Cluster(gpus_per_node=2, network_bandwidth=1e9)
    (many_samples,) = dense(2048, slow_network).choices(4, 256, {"pipeline": 1}, rows=4, wanted=1)
    assert many_samples.candidate.mesh.replicas >= 2


@pytest.mark.slow
def test_a_small_device_gets_a_higher_level_and_a_tiny_one_more_nodes():
    planner = dense(16384, Cluster(memory=1e9, gpus_per_node=1), num_hidden_layers=8)
    (alone,) = planner.choices(1, 1, {})
    assert not alone.fits and alone.candidate.level == 8
    larger = planner.smallest_cluster(1, 1, {})
    assert larger.fits and larger.candidate.level > 0
    assert not planner.choices(larger.candidate.mesh.ranks - 1, 1, {})[0].fits


def on_an_automatic_mesh():
    model, batch = causal_model("llama", num_hidden_layers=1), token_batch(2, 8)
    program = rc.compile(model, batch, mesh="auto")
    assert_matches_eager(program, program.step(batch), model, [batch] * 2)
    return program.report().mesh


def test_all_ranks_take_the_automatic_mesh(ranks):
    first, second = ranks.run(2, on_an_automatic_mesh)
    assert first == second


@pytest.mark.slow
def test_an_automatic_mesh_divides_a_batch_that_would_not_fit():
    model, batch = causal_model("llama"), token_batch(7, 64, padding="right")
    given = rc.compile(model, batch)
    budget = given.forecast({key: value[:2] for key, value in batch.items()}).peak_bytes
    assert given.forecast(batch, smallest=True).peak_bytes > budget
    program = rc.compile(model, batch, mesh="auto", memory_budget=budget)
    assert_matches_eager(program, program.step(batch), model, [batch])
    assert program.forecast(batch, smallest=True).peak_bytes <= budget


@pytest.mark.slow
def test_a_given_schedule_stays_and_context_ranks_may_outnumber_the_heads():
    planner = dense(32768, Cluster(), schedule="1f1b", num_hidden_layers=4)
    assert planner.choices(2, 8, {"pipeline": 2}, wanted=1)[0].candidate.mesh.schedule == "1f1b"
    (long,) = planner.choices(16, 1, {"tensor": 1, "pipeline": 1}, wanted=1)
    assert long.candidate.mesh.context == 16
