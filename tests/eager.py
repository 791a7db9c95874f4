"""Eager PyTorch in one process, and what it means to match it."""

import copy

import torch

from tests.models import joined


def loss_of(output):
    return getattr(output, "loss", output)


def eager_step(model, batches):
    """The loss and gradients of the whole batch."""
    model.zero_grad()
    loss = loss_of(model(**joined(batches)))
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    """Within `tolerance` of each gradient's largest value, or of a thousandth of the model's largest."""
    assert list(actual) == list(expected)
    assert [name for name in actual if actual[name] is None] == [n for n in expected if expected[n] is None]
    present = {name: gradient for name, gradient in expected.items() if gradient is not None}
    largest = max(gradient.abs().max().item() for gradient in present.values())
    for name, gradient in present.items():
        bound = tolerance * max(gradient.abs().max().item(), largest / 1000)
        torch.testing.assert_close(
            actual[name], gradient, rtol=0, atol=bound, msg=lambda text, n=name: f"{n}: {text}"
        )


def assert_matches_eager(program, loss, model, batches):
    expected_loss, expected_gradients = eager_step(model, batches)
    torch.testing.assert_close(loss.global_mean().cpu(), expected_loss, rtol=1e-5, atol=1e-6)
    assert_same_gradients(program.full_gradients(), expected_gradients)


def assert_as_close_as_eager_bf16(program, model, batch):
    """A bf16 step has fp32 results, with about the error of the model cast to bf16, or less."""
    loss, gradients = program.step(batch).global_mean().cpu(), program.full_gradients()
    expected_loss, expected = eager_step(model, [batch])
    narrow_batch = {
        key: value.bfloat16() if value.is_floating_point() else value for key, value in batch.items()
    }
    _, narrow = eager_step(copy.deepcopy(model).bfloat16(), [narrow_batch])
    used = [name for name, value in expected.items() if value is not None]

    def squared_error(found):
        return sum((found[name] - expected[name]).square().sum() for name in used)

    assert {gradients[name].dtype for name in used} == {torch.float32}
    assert 0 < squared_error(gradients) < 2 * squared_error(narrow)
    torch.testing.assert_close(loss, expected_loss, rtol=2e-2, atol=0)
