"""Ranks that trace different graphs, or meet a fault, neither hang nor drift apart."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ruda_compile as rc
from ruda_compile.errors import BatchError, CommunicationError, MeshError, UnsupportedError
from tests.eager import assert_matches_eager, assert_same_gradients
from tests.models import VOCABULARY, Regressor, causal_model, feature_batch, token_batch


class Branching(nn.Module):
    """Long rows take a layer, an expert layer and a parameter that short rows skip."""

    def __init__(self, swapped=False):
        super().__init__()
        self.experts = causal_model("qwen3_moe").model.layers[0].mlp
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3))
        self.shift = nn.Parameter(torch.randn(32))
        self.swapped = swapped

    def forward(self, x):
        long = x.shape[1] > 4
        order = [0, 1, 2] if long else [2, 0] if self.swapped else [0, 2]
        for index in order:
            x = self.layers[index](x)
        return (self.experts(x + self.shift) if long else x).square().mean()


def sequences(rank):
    return {"x": torch.randn(2, [3, 6][rank], 32, generator=torch.Generator().manual_seed(rank))}


def branch_on_one_rank(expert):
    model = Branching()
    program = rc.compile(model, sequences(dist.get_rank()), mesh=rc.Mesh(expert=expert))
    loss = program.step(sequences(dist.get_rank()))
    expected = model(**sequences(0)) / 3 + model(**sequences(1)) * 2 / 3
    expected.backward()
    torch.testing.assert_close(loss.global_mean(), expected)
    assert_same_gradients(
        program.full_gradients(), {name: value.grad for name, value in model.named_parameters()}
    )
    assert all(shard.grad is not None for shard in program.parameters())

    # Now no rank is long, and one of them has to compile again.
    program.zero_grad()
    assert_matches_eager(program, program.step(sequences(0)), model, [sequences(0)] * 2)
    assert program.get_parameter("shift").grad is None


@pytest.mark.parametrize("expert", [1, 2])
def test_layers_that_only_one_rank_takes(ranks, expert):
    ranks.run(2, branch_on_one_rank, expert)


def opposite_orders():
    program = rc.compile(Branching(swapped=True), sequences(dist.get_rank()))
    with pytest.raises(UnsupportedError, match=r"layers\.0.*layers\.2.*different orders"):
        program.step(sequences(dist.get_rank()))
    assert program.step(sequences(1)).global_count == 2 * 2 * 6 * 32


def test_layers_in_opposite_orders_are_refused_on_every_rank(ranks):
    ranks.run(2, opposite_orders)


def bad_batches():
    model, rank = causal_model("gpt2"), dist.get_rank()
    good = token_batch(2, 6, rank)
    program = rc.compile(model, good)
    for bad, cause in [
        ({**good, "labels": good["labels"].clamp(min=VOCABULARY)}, "labels gives 67 as a class"),
        (
            {**good, "input_ids": -1 - 0 * good["input_ids"]},
            "input_ids gives -1 as an index of transformer.wte",
        ),
        (token_batch(1, 65), "too long: position 64"),
        ({"input_ids": good["input_ids"]}, "no loss"),
        ({**good, "cu_seqlens": torch.tensor([0, 6])}, "its boundaries must go from 0"),
        ({**good, "input_ids": good["input_ids"].tolist()}, "'input_ids' is a list"),
    ]:
        with pytest.raises(rc.RudaError, match=f"rank 1: .*{cause}"):
            program.step([good, bad] if rank else good)
        assert all(shard.grad is None for shard in program.parameters())
    assert_matches_eager(program, program.step(good), model, [token_batch(2, 6, 0), token_batch(2, 6, 1)])
    with pytest.raises(CommunicationError, match="rank 0 called step, but rank 1 called full_gradients"):
        program.full_gradients() if rank else program.step(good)
    with pytest.raises(BatchError, match="rank 0: A batch is a dict"):
        program.step(good if rank else good["input_ids"])


def test_a_bad_batch_on_one_rank_raises_on_all_and_changes_nothing(ranks):
    ranks.run(2, bad_batches)


def bad_compiles():
    rank, batch = dist.get_rank(), feature_batch(2)
    with pytest.raises(MeshError, match=r"Mesh\(data=2, expert=2\) needs 4 ranks, but 2 are running"):
        rc.compile(Regressor(), batch, mesh=rc.Mesh(2, 2))
    with pytest.raises(MeshError, match="rank 1 and rank 0 disagree on the mesh"):
        rc.compile(Regressor(), batch, mesh=rc.Mesh(expert=rank + 1))
    model = Regressor()
    model.gain.requires_grad_(rank == 0)
    with pytest.raises(MeshError, match="disagree on the model parameters"):
        rc.compile(model, batch)


def test_ranks_that_disagree_find_out_at_compile_time(ranks):
    ranks.run(2, bad_compiles)


class Counting(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, x, y):
        self.calls += 1
        self.seen = self.seen + x.sum(0)
        return super().forward(x, y)


def buffer_updates():
    window = [[feature_batch(2), feature_batch(3, seed=1)], [feature_batch(0)]][dist.get_rank()]
    program = rc.compile(Counting(), feature_batch(2))
    program.step(window)
    state = program.full_state_dict()
    torch.testing.assert_close(
        state["seen"], feature_batch(2)["x"].sum(0) + feature_batch(3, seed=1)["x"].sum(0)
    )
    return program.get_buffer("calls").item(), state["calls"].item()


def test_a_rank_with_no_samples_gets_the_buffers_of_the_others(ranks):
    assert ranks.run(2, buffer_updates) == [(1, 1), (1, 1)]


class HugeCounts(Regressor):
    def forward(self, x, y, repeats):
        return (self.predict(x) - y).square().sum() / repeats.sum()


def huge_counts():
    batch = {**feature_batch(1), "repeats": torch.tensor([[2**53 + 1, 2**63 - 1][dist.get_rank()]])}
    return rc.compile(HugeCounts(), batch).step(batch).global_count


def test_counts_never_round(ranks):
    assert ranks.run(2, huge_counts) == [2**53 + 2**63] * 2
