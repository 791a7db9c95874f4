"""The routed layer on ranks: gradients, the correction bias and the routing details."""

import math

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from tests.eager import assert_matches_eager
from tests.nn.experts.models import EXPERTS, GROUPED, SOFTMAX, Stack, own_share, rows


def train_beside_eager(routing, mesh):
    model = Stack(routing, balancing=0.3)
    program = rc.compile(model, rows(2), mesh=rc.Mesh(*mesh))
    for step, empty in enumerate((None, 0, 1)):
        batches = [rows(count, 10 * step + count) for count in (3, 1, 5, 2, 4)]
        assert_matches_eager(program, program.step(own_share(batches, empty)), model, batches)
        program.zero_grad()
        if routing is GROUPED:
            loads = rc.update_correction_bias(program, 0.05)
            torch.testing.assert_close(loads, rc.update_correction_bias(model, 0.05))
            assert loads["blocks.1.mlp"].sum() == 15 * 4 * routing.top_k
            assert len(program.get_parameter("blocks.0.mlp.correction_bias")) == -(
                -EXPERTS // math.prod(mesh)
            )
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("routing", "mesh"),
    [(SOFTMAX, (2, 1)), pytest.param(GROUPED, (3, 1), marks=pytest.mark.slow), (GROUPED, (2, 2))],
    ids=["softmax-2x1", "grouped-3x1", "grouped-2x2"],
)
def test_balancing_by_loss_and_by_bias_is_that_of_one_process(ranks, routing, mesh):
    ranks.run(math.prod(mesh), train_beside_eager, routing, mesh)


def details_beside_eager():
    model, rank = Stack(GROUPED).eval(), dist.get_rank()
    program = rc.compile(model, rows(2), mesh=rc.Mesh(2, 2))
    x = rows(1 + rank, rank)["x"]
    details = program.infer({"x": x})
    for ours, expected in zip(details, model(x), strict=True):
        torch.testing.assert_close(ours[:3], expected[:3])
        owners = expected.selected_experts.flatten() // (EXPERTS // 2)
        assert ours.sent_rows.tolist() == owners.bincount(minlength=2).tolist()
    return details[1].sent_rows.tolist(), details[1].received_rows.tolist()


def test_details_count_the_pairs_that_each_rank_sends_and_receives(ranks):
    sent, received = zip(*ranks.run(4, details_beside_eager), strict=True)
    for rank in range(4):
        first = rank - rank % 2
        assert received[rank] == [sent[first][rank % 2], sent[first + 1][rank % 2]]


def test_the_bias_stays_float32_in_a_bf16_step():
    program = rc.compile(Stack(GROUPED), rows(2), precision="bf16")
    parameters = program._compiler.layout.parameters
    assert parameters["blocks.0.mlp.correction_bias"].compute_dtype == torch.float32
    assert parameters["blocks.0.mlp.router.weight"].compute_dtype == torch.bfloat16
    assert program.step(rows(3)).global_mean().isfinite()
