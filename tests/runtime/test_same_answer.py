"""Any mesh gives the loss and the gradients of one process on the whole batch."""

import math

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from tests.eager import assert_matches_eager, assert_same_gradients, eager_step
from tests.models import DENSE, MOE, Regressor, causal_model, feature_batch, token_batch

MESHES = [(1, 1), (2, 1), (1, 2), (3, 1), (2, 2)]
QUICK = {
    "llama": [(1, 1), (2, 1), (3, 1)],
    "qwen3_moe": MESHES,
    "gpt2": [(3, 1)],
    "mixtral": [(1, 2)],
    "deepseek_v3": [],
}
CASES = [
    pytest.param(
        kind,
        mesh,
        id=f"{kind}-{mesh[0]}x{mesh[1]}",
        marks=[] if mesh in QUICK.get(kind, [(2, 1)]) else pytest.mark.slow,
    )
    for mesh in MESHES
    for kind in (*DENSE, *MOE)
]


def windows(world, step):
    """Each rank's micro-batches: unequal in number, rows and length. One rank in turn has nothing."""
    shapes = [
        [(2, 9, "right")],
        [(1, 14, None), (3, 5, "left")],
        [(4, 7, "left"), (0, 7, None), (1, 6, None)],
    ]
    chosen = [shapes[(rank + step) % 3] for rank in range(world)]
    if world > 1 and step < world:
        chosen[step] = [(0, 8, None)]
    return [
        [
            token_batch(rows, length, 100 * step + 10 * rank + at, padding)
            for at, (rows, length, padding) in enumerate(own)
        ]
        for rank, own in enumerate(chosen)
    ]


def train_beside_eager(kind, data, expert):
    model, rank = causal_model(kind), dist.get_rank()
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(data, expert))
    # A large eps keeps Adam from blowing up the rounding noise in gradients that are truly zero.
    optimizers = [
        rc.AdamW(program, lr=1e-3, eps=1e-4),
        torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4),
    ]
    for step in range(5):
        everyone = windows(data * expert, step)
        batches = [batch for own in everyone for batch in own]
        loss = program.step(everyone[rank])
        assert_matches_eager(program, loss, model, batches)
        counts = [sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in own) for own in everyone]
        assert (loss.local_count.item(), loss.global_count) == (counts[rank], sum(counts))
        assert type(loss.global_count) is int
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)
    assert "program_2.py" not in program.source()
    assert not program.report().aten_operators
    return float(loss.global_mean()), sum(shard.to_local().numel() for shard in program.parameters())


@pytest.mark.parametrize(("kind", "mesh"), CASES)
def test_five_steps_match_eager(ranks, kind, mesh):
    world = math.prod(mesh)
    losses, held = zip(*ranks.run(world, train_beside_eager, kind, *mesh), strict=True)
    assert len(set(losses)) == 1
    whole = sum(parameter.numel() for parameter in causal_model(kind).parameters())
    assert sum(held) == whole
    assert max(held) < 1.2 * whole / world


def plain_module_by_backward():
    model, rank = Regressor(), dist.get_rank()
    batches = [feature_batch(rows, seed=rows) for rows in (1, 0, 6)]
    program = rc.compile(model, batches[rank])
    loss = program(batches[rank])
    loss.mean().backward()
    assert_matches_eager(program, loss, model, batches)
    assert loss.global_count == 21
    for name, shard in program.named_parameters():
        whole = model.get_parameter(name).detach().flatten()
        size = math.ceil(len(whole) / 3)
        assert torch.equal(shard.to_local(), whole[rank * size :][:size])
        assert (shard.grad is None) == name.startswith("unused")
    return loss.mean().item(), loss.global_mean().item()


def test_backward_on_a_plain_module_with_sizes_that_three_does_not_divide(ranks):
    shares, means = zip(*ranks.run(3, plain_module_by_backward), strict=True)
    assert shares[1] == 0
    assert sum(shares) == pytest.approx(means[0])


def starved_experts(expert):
    """Two experts for three ranks; the first layer also sends every token to expert 0."""
    model = causal_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, norm_topk_prob=False)
    with torch.no_grad():
        model.model.layers[0].mlp.gate.weight.zero_()
    batches = [token_batch(rank + 1, 7, rank) for rank in range(3)]
    program = rc.compile(model, batches[0], mesh=rc.Mesh(expert=expert))
    assert_matches_eager(program, program.step(batches[dist.get_rank()]), model, batches)
    idle = model.model.layers[0].mlp.experts.down_proj.grad.abs().sum((1, 2)) == 0
    return program.get_parameter("model.layers.0.mlp.experts.down_proj").to_local().numel(), int(idle.sum())


def test_an_expert_with_no_tokens_and_a_rank_with_no_experts(ranks):
    assert ranks.run(3, starved_experts, 3) == [(32 * 22, 1), (32 * 22, 1), (0, 1)]


def moe_habits():
    model, rank = causal_model("qwen3_moe"), dist.get_rank()
    model.model.layers[0].mlp.experts.down_proj.requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    program = rc.compile(model, token_batch(0, 8), mesh=rc.Mesh(1, 2))
    batches = [token_batch(3, 9), token_batch(0, 4)]
    expected, _ = eager_step(model, batches)
    with torch.no_grad():
        torch.testing.assert_close(program.eval()(batches[rank]).global_mean(), expected)
    assert all(shard.grad is None for shard in program.parameters())

    loss = program.train()(batches[rank])
    loss.mean().backward()
    assert_matches_eager(program, loss, model, batches)

    norm = program.clip_grad_norm_(0.1)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert norm > 0.1
    assert_same_gradients(
        program.full_gradients(), {name: value.grad for name, value in model.named_parameters()}
    )

    for trained in (program, model):
        torch.optim.SGD(trained.parameters(), lr=0.5, momentum=0.9).step()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()))


def test_no_grad_backward_clipping_and_torch_optim_with_an_empty_expert_rank(ranks):
    ranks.run(2, moe_habits)


def nothing_to_learn():
    model, rank = causal_model("llama"), dist.get_rank()
    batches = [token_batch(2, 6), token_batch(3, 6, seed=1)]
    batches[1]["labels"].fill_(-100)
    program = rc.compile(model, batches[0])
    assert_matches_eager(program, program.step(batches[rank]), model, batches)

    program.zero_grad()
    loss = program.step(batches[1])
    assert (loss.global_mean().item(), loss.global_count) == (0, 0)
    assert all(not gradient.any() for gradient in program.full_gradients().values())

    program.zero_grad()
    loss = program.step([])
    assert (loss.global_mean().item(), loss.global_count) == (0, 0)
    assert set(program.full_gradients().values()) == {None}


def test_ranks_with_no_valid_label_add_nothing(ranks):
    ranks.run(2, nothing_to_learn)


def accumulated_by_hand():
    model, rank = causal_model("llama"), dist.get_rank()
    batches = [token_batch(1 + at, 5 + at, at) for at in range(4)]
    program = rc.compile(model, batches[0])
    total = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    losses = [program(batch) for batch in batches[rank::2]]
    for loss in losses:
        loss.normalized(total).backward()
    assert_same_gradients(program.full_gradients(), eager_step(model, batches)[1])


def test_normalized_accumulates_a_window_exactly(ranks):
    ranks.run(2, accumulated_by_hand)


def dropout_losses():
    program = rc.compile(
        causal_model("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3), token_batch(2, 8)
    )
    sums = []
    for seed in (5, None, 5):
        if seed:
            torch.manual_seed(seed)
        sums.append(program.step(token_batch(2, 8)).loss_sum.item())
    with torch.no_grad():
        evaluated = program.eval()(token_batch(2, 8)).global_mean()
    torch.testing.assert_close(evaluated, causal_model("gpt2")(**token_batch(2, 8)).loss)
    return sums


def test_dropout_differs_between_ranks_and_steps_and_repeats_under_a_seed(ranks):
    (first, second, again), (other_rank, _, other_again) = ranks.run(2, dropout_losses)
    assert (first, other_rank) == (again, other_again)
    assert len({first, second, other_rank}) == 3
