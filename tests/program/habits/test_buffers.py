"""A buffer that the forward updates gets the value of one process on the whole batch, or is refused."""

import pytest
import torch
from torch import nn

import ruda_compile as rc
from tests.program.habits.support import Small, assert_same_weights, compiled, rank, rows


def _updating(update):
    def between(model, hidden):
        with torch.no_grad():
            update(model.state, hidden.detach())
        return hidden

    return Small(between, state=nn.Buffer(torch.ones(7)))


SUMS = {
    "sum": lambda state, h: state.add_(h.sum(0)),
    "scaled": lambda state, h: state.sub_(h.square().sum(0) / 4, alpha=2),
    "rows": lambda state, h: state.add_(h.shape[0]),
    "winners": lambda state, h: state.add_(nn.functional.one_hot(h.argmax(1), 7).sum(0)),
    "index_add_": lambda state, h: state.index_add_(0, h.argmax(1), h[:, 0]),
    "scatter_add_": lambda state, h: state.scatter_add_(0, h.argmax(1), torch.ones_like(h[:, 0])),
    "product": lambda state, h: state.add_((h.T @ h)[0:1].view(7)),
    "calls": lambda state, h: state.add_(1),
    "decay": lambda state, h: state.mul_(0.5),
}


def collect(name):
    collect_with(SUMS[name])


def collect_with(update):
    program, eager = compiled(_updating(update))
    held, batch = program.state, rows(9)
    parts = [
        {key: value[start:stop] for key, value in batch.items()} for start, stop in ((0, 2), (2, 5), (5, 9))
    ]
    for windows in ([parts[:2], parts[2:]], [[], parts]):
        program.step(windows[rank()])
        eager(**batch)
        torch.testing.assert_close(held, eager.state)
    assert_same_weights(program, eager)


@pytest.mark.parametrize("name", SUMS)
def test_sums_over_rows_and_counters_are_those_of_the_whole_batch(ranks, name):
    ranks.run(2, collect, name)


OTHERS = [
    lambda state, h: state.lerp_(h.mean(0), 0.1),
    lambda state, h: state.add_(h.mean(0)),
    lambda state, h: state.mul_(0.9).add_(h.sum(0)),
    lambda state, h: state.copy_(torch.maximum(state, h.amax(0))),
    lambda state, h: state.copy_(h.sum(0)),
    lambda state, h: state.add_(h.sum(0).square()),
    lambda state, h: state.add_(h.sum(0).long()),
    lambda state, h: state.add_(h[0]),
    lambda state, h: state.add_((h * state).sum(0)),
]


def follow(number):
    collect_with(OTHERS[number])


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(1, len(OTHERS)))]
)
def test_any_other_update_from_the_rows_is_that_of_the_whole_batch_too(ranks, number):
    ranks.run(2, follow, number)


@pytest.mark.parametrize("update", OTHERS)
def test_in_inference_such_an_update_is_refused_by_line(update):
    model = _updating(lambda state, hidden: update(state, hidden) if model.training else None)
    program = rc.compile(model.eval(), rows())
    model.train()
    with pytest.raises(rc.RudaError, match=r"test_buffers.py:\d+"):
        program.infer(rows())
