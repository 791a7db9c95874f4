"""Autograd around a program: inputs' gradients, hooks, and what eager raises on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ruda_compile as rc
from tests.eager import assert_same_gradients
from tests.models import causal_model, token_batch
from tests.program.habits.support import Small, assert_same_weights, compiled, gradients, own, rows

WAYS = {
    "step": lambda program, batch: program.step(batch),
    "backward": lambda program, batch: program(batch).mean().backward(),
}


def encode_outside(way, frozen):
    program, eager = compiled(Small().requires_grad_(not frozen))
    outer, batch = nn.Linear(5, 5), rows()
    WAYS[way](program, own(batch) | {"x": outer(own(batch)["x"])})
    ours = outer.weight.grad.clone()
    dist.all_reduce(ours)
    outer.zero_grad()
    eager(outer(batch["x"]), batch["y"]).backward()
    torch.testing.assert_close(ours, outer.weight.grad)
    torch.testing.assert_close(program.full_gradients(), gradients(eager))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_an_input_that_needs_a_gradient_gets_it(ranks, way, frozen):
    ranks.run(2, encode_outside, way, frozen)


def test_a_language_model_gives_its_embeddings_their_gradient():
    model, labels = causal_model("llama"), token_batch(2, 6)["labels"]
    embeddings = torch.randn(2, 6, model.config.hidden_size, requires_grad=True)
    batch = {"inputs_embeds": embeddings, "labels": labels}
    program = rc.compile(model, batch)
    (ours,) = torch.autograd.grad(3 * program(batch).mean(), embeddings)
    torch.testing.assert_close(ours, torch.autograd.grad(3 * model(**batch).loss, embeddings)[0])
    assert all(each.grad is None for each in program.parameters())


def hook_parameters(way):
    program, eager = compiled(Small())
    for model in (program, eager):
        model.first.weight.register_hook(lambda gradient: gradient / gradient.norm())
        optimizer = torch.optim.SGD([model.last.weight], 0.1)
        model.last.weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    for _ in range(2):
        WAYS[way](program, own(rows()))
        eager(**rows()).backward()
    assert_same_gradients(program.full_gradients(), gradients(eager))
    assert_same_weights(program, eager)


@pytest.mark.parametrize("way", WAYS)
def test_hooks_on_parameters_see_the_whole_gradient(ranks, way):
    ranks.run(2, hook_parameters, way)


def take_gradients():
    program, eager = compiled(Small())
    ours = torch.autograd.grad(program(own(rows())).mean(), list(program.parameters()))
    theirs = torch.autograd.grad(eager(**rows()), list(eager.parameters()))
    torch.testing.assert_close([each.full_tensor() for each in ours], list(theirs))
    assert all(each.grad is None for each in program.parameters())
    with pytest.raises(rc.RudaError, match="create_graph"):
        torch.autograd.grad(program(own(rows())).mean(), program.last.bias, create_graph=True)


def test_autograd_grad_gives_the_gradients_of_one_process(ranks):
    ranks.run(2, take_gradients)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda program, batch: program.last.weight.detach().mul_(2), "last.weight"),
        (lambda program, batch: program.last.weight[0].detach().zero_(), "last.weight"),
        (lambda program, batch: rc.AdamW(program).step(), "first.weight"),
        (lambda program, batch: torch.optim.SGD(program.parameters(), foreach=True).step(), "first.weight"),
        (lambda program, batch: program.load_state_dict(program.full_state_dict()), "first.weight"),
        (lambda program, batch: batch["x"].zero_(), "batch's x"),
        (lambda program, batch: program.gain.zero_(), "gain"),
    ],
)
def test_a_change_between_forward_and_backward_raises(change, named):
    program, batch = compiled(Small(lambda m, h: h * m.gain, gain=torch.full((7,), 2.0)))[0], rows()
    program.step(batch)
    loss = program(batch).mean()
    change(program, batch)
    with pytest.raises(rc.RudaError, match=f"{named} was changed in place"):
        loss.backward()


def test_a_loader_may_fill_the_same_tensors_again():
    def loader():
        reused = rows(4)
        for seed in range(2):
            yield {key: reused[key].copy_(value) for key, value in rows(4, seed).items()}

    program, eager = compiled(Small())
    expected = (eager(**rows(4, 0)) + eager(**rows(4, 1))).detach() / 2
    torch.testing.assert_close(program.step(loader()).global_mean(), expected)


def test_hooks_that_would_never_run_are_refused():
    model = Small()
    hook = model.last.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(rc.RudaError, match=r"last\.bias has a gradient hook"):
        rc.compile(model, rows())
    hook.remove()
    program = rc.compile(model, rows())
    for register, message in (
        (model.last.bias.register_hook, "gradient hook"),
        (program.last.register_full_backward_hook, "backward hooks"),
        (program.register_forward_hook, "program itself"),
    ):
        with register(print), pytest.raises(rc.RudaError, match=message):
            program.step(rows())


def test_a_given_number_of_items_divides_and_only_targets_are_counted():
    model, batch = causal_model("llama"), token_batch(3, 6)
    batch["labels"][:, :3] = -100
    batch["num_items_in_batch"] = torch.tensor(20)
    loss = rc.compile(model, batch).step(batch)
    torch.testing.assert_close(loss.global_mean(), model(**batch).loss.detach())
    assert loss.global_count == (batch["labels"][:, 1:] != -100).sum()
