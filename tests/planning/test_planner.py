import pytest
import torch
from ruda_compile.inspection.planner import describe, ranked_choices

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.compiler.compiler import plan
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.timeline import Timeline, compute_seconds, step_seconds
from tests.models import causal_model, token_batch


def moe():
    with torch.device("meta"):
        return causal_model("qwen3_moe", hidden_size=1024, moe_intermediate_size=1024, num_experts=16)


def planned(mesh):
    return plan(moe(), token_batch(4, 64), mesh=mesh, target="triton")


@pytest.fixture(scope="module")
def on_eight():
    return planned(rc.Mesh(2, 8))


def test_transfer_times_follow_the_stated_rates():
    cluster = Cluster(link_bandwidth=100, network_bandwidth=10, gpus_per_node=4, hop_seconds=0)
    assert cluster.transfer_seconds("all_gather", 400, 4, 1) == 300 / 100
    assert cluster.transfer_seconds("all_gather", 800, 8, 1) == 700 / 40
    assert cluster.transfer_seconds("reduce_scatter", 200, 2, 4) == 100 / 10
    assert cluster.transfer_seconds("all_to_all", 800, 8, 1) == 400 / 10


def test_nothing_runs_before_what_it_waits_for_and_transfers_hide_behind_kernels(on_eight):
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


def test_choices_are_ranked_and_agree_with_a_trace_of_their_own_mesh(on_eight):
    skeleton = weightless_copy(moe(), "fp32")
    layouts = [plan_layout(skeleton, rc.Mesh(16 // degree, degree), "fp32") for degree in (2, 8)]
    exact = planned(rc.Mesh(8, 2))
    peak = exact.memory.peak(exact.sizes)
    cluster = Cluster(memory=peak / 2)

    choices = ranked_choices(layouts, lambda layout: on_eight, cluster)

    resized = next(choice for choice in choices if (choice.expert, choice.recompute) == (2, 0))
    assert resized.peak_bytes_per_rank == pytest.approx(peak, rel=1e-3)
    fitting = [choice for choice in choices if choice.fits]
    assert {choice.expert for choice in fitting} == {8} and choices[: len(fitting)] == fitting
    assert fitting == sorted(fitting, key=lambda choice: choice.step_seconds)
    text = describe(choices, 256, cluster, rc.Mesh())
    assert "rc.Mesh(data=2, expert=8)" in text and "no fit" in text
    assert "Nothing fits" in describe(choices[len(fitting) :], 256, cluster, rc.Mesh())
