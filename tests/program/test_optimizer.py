"""Clipping inside AdamW, and what it does with gradients that are not finite."""

import copy

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from tests.eager import eager_step
from tests.models import Regressor, causal_model, feature_batch, token_batch


def clipped_steps():
    model, rank = causal_model("qwen3_moe"), dist.get_rank()
    batches = [token_batch(2, 6), token_batch(3, 6, seed=1)]
    program = rc.compile(model, batches[0], mesh=rc.Mesh(data=1, expert=2))
    # With a large eps the update follows the gradients' scale, which Adam otherwise hides.
    ours = rc.AdamW(program, lr=0.1, eps=0.1)
    theirs = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.1)
    for limit in 0.05, 1e6, 0.2:
        ours.max_grad_norm = limit
        program.step(batches[rank])
        ours.step()
        ours.zero_grad()
        eager_step(model, batches)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        theirs.step()
        assert ours.grad_norm == pytest.approx(norm.item(), rel=1e-4) and 0.2 < norm < 1e6
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()))


def test_max_grad_norm_clips_as_one_process_does(ranks):
    ranks.run(2, clipped_steps)


def skipped_steps():
    rank, batch = dist.get_rank(), feature_batch(2, dist.get_rank())
    program = rc.compile(Regressor(), batch)
    optimizer = rc.AdamW(program, lr=0.1)

    def train(batch, spoil=lambda: None):
        program.step(batch)
        spoil()
        optimizer.step()
        optimizer.zero_grad()
        return copy.deepcopy([program.full_state_dict(), optimizer.state_dict()["state"]])

    def spoil_one_shard():
        if rank == 1:
            program.get_parameter("body.3.weight").grad.to_local()[0] = torch.inf

    before = train(batch)
    with pytest.warns(RuntimeWarning, match=r"skipped this update.*body\.3\.weight.*rank 1"):
        torch.testing.assert_close(train(batch, spoil_one_shard), before, rtol=0, atol=0)
    with pytest.warns(RuntimeWarning, match="2 skipped"):
        spoilt = batch | {"x": batch["x"] * torch.nan} if rank == 0 else batch
        torch.testing.assert_close(train(spoilt), before, rtol=0, atol=0)
    assert optimizer.skipped

    weights, state = train(batch)
    assert (optimizer.skipped, optimizer.skipped_steps) == (False, 2)
    assert {int(entry["step"]) for entry in state.values()} == {2}
    assert weights["gain"].isfinite() and weights["gain"] != before[0]["gain"]


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_update_on_all(ranks):
    ranks.run(2, skipped_steps)


@pytest.mark.parametrize("limit", [0, -1.0, float("nan")])
def test_a_limit_that_is_not_positive_is_refused(limit):
    with pytest.raises(rc.RudaError, match="max_grad_norm"):
        rc.AdamW(rc.compile(Regressor(), feature_batch(2)), max_grad_norm=limit)
