"""The context and pipeline axes on real ranks, against eager PyTorch in one process."""

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.errors import BatchError
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch
from tests.program import test_value_checks as checks
from tests.runtime import test_tensor_and_replicas as shared

slow = pytest.mark.slow
CONTEXT, PIPELINE = rc.Mesh(1, context=2), rc.Mesh(1, pipeline=2)
both = pytest.mark.parametrize("mesh", [CONTEXT, PIPELINE], ids=["context", "pipeline"])


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("llama", CONTEXT),
        ("llama", PIPELINE),
        pytest.param("gpt2", rc.Mesh(1, context=3), marks=slow),
        pytest.param("gpt2", rc.Mesh(2, pipeline=2, schedule="1f1b"), marks=slow),
        pytest.param("deepseek_v3", rc.Mesh(1, context=2, tensor=2), marks=slow),
        pytest.param("llama", rc.Mesh(1, replicas=2, pipeline=2, tensor=2), marks=slow),
        pytest.param("qwen3_moe", rc.Mesh(1, 2, context=2, pipeline=2), marks=slow),
    ],
    ids=lambda value: getattr(value, "call", value),
)
def test_training_matches_eager_and_each_replica_holds_the_model_once(ranks, kind, mesh):
    held = ranks.run(mesh.ranks, shared.train_beside_eager, kind, mesh)
    assert mesh.replicas <= sum(held) < 1.1 * mesh.replicas


@slow
@both
@pytest.mark.parametrize("target", ["triton", "cuda"])
def test_the_gpu_targets_run_them_too(ranks, target, mesh):
    ranks.run(2, shared.train_beside_eager, "llama", mesh, 1, target)


@slow
def test_the_back_ends_own_collectives_serve_both_axes(ranks):
    ranks.run(4, shared.train_beside_eager, "llama", rc.Mesh(context=2, pipeline=2), 2, "cpu", True)


@both
def test_a_plain_loop_keeps_its_meaning(ranks, mesh):
    torch.testing.assert_close(*ranks.run(2, shared.own_backward, mesh), rtol=0, atol=0)


@both
def test_statistics_and_buffers_count_each_micro_batch_once(ranks, mesh):
    ranks.run(2, shared.sums_over_the_step, mesh)


@slow
@both
def test_the_report_predicts_the_collectives(ranks, mesh):
    for counted, predicted in ranks.run(2, shared.counted_step, mesh, 1):
        assert counted == predicted


@slow
@both
def test_evaluation_and_generation_give_each_rank_its_own_rows(ranks, mesh):
    ranks.run(2, shared.evaluate_and_generate, "llama", mesh)


@slow
@both
@pytest.mark.parametrize("check", [shared.four_bits, shared.in_bf16_and_checkpointed])
def test_lora_4_bits_bf16_and_activation_checkpointing(ranks, check, mesh):
    ranks.run(2, check, mesh)


def an_index_out_of_range(mesh):
    model, good = checks.Picking(checks.gathering), checks.batch(0, 3, 2)
    program = rc.compile(model, good, mesh=mesh)
    with pytest.raises(BatchError, match=r"rank 1: .* outside 0 to 3"):
        program.step(checks.batch(0, 4) if dist.get_rank() else [])
    assert_matches_eager(program, program.step(good), model, [good] * 2)


@both
def test_a_fault_on_the_device_names_its_batch_and_adds_no_gradient(ranks, mesh):
    ranks.run(2, an_index_out_of_range, mesh)


def with_dropout(mesh):
    """A wrong mask in the backward would show as a slope that is not the loss's."""
    model = causal_model("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3).double()
    program, batch = rc.compile(model, token_batch(2, 8), mesh=mesh), token_batch(2, 7, dist.get_rank())

    def loss():
        torch.manual_seed(dist.get_rank())
        return float(program.step(batch).global_mean())

    loss()
    gradients, losses = [own.grad.clone() for own in program.parameters()], []
    for distance in (1e-3, -2e-3):
        for parameter, gradient in zip(program.parameters(), gradients, strict=True):
            parameter.data.add_(gradient, alpha=distance)
        losses.append(loss())
    slope = sum(float(gradient.square().sum()) for gradient in gradients)
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope, rel=2e-3)


@slow
@both
def test_dropout_draws_the_same_mask_for_the_backward(ranks, mesh):
    ranks.run(2, with_dropout, mesh)


def more_stages_than_layers():
    model, batch = Regressor(), feature_batch(3)
    program = rc.compile(model, batch, mesh=rc.Mesh(pipeline=4))
    assert_matches_eager(program, program.step([batch] * (dist.get_rank() % 2)), model, [batch] * 2)


@slow
def test_a_stage_may_have_no_blocks(ranks):
    ranks.run(4, more_stages_than_layers)
