"""State that the forward itself changes or draws in Python is never frozen in silence."""

import itertools
import random
import secrets

import numpy
import pytest
import torch

import ruda_compile as rc
from ruda_compile.inspection.in_process import InProcess
from tests.program.habits.support import Small, compiled, rows

CALLS = 0


def _warm_up(model, hidden):
    model.calls += 1
    return hidden / 2 if model.calls > 100 else hidden


def _count_globally(model, hidden):
    global CALLS
    CALLS += 1
    return hidden / 2 if CALLS % 50 == 0 else hidden


def _remember(model, hidden):
    model.seen.append(1)
    return hidden / 2 if len(model.seen) > 100 else hidden


def _rarely(draw):
    return lambda model, hidden: hidden / 2 if draw(model) < 1e-6 else hidden


@pytest.mark.parametrize(
    ("between", "attributes", "cause"),
    [
        (_warm_up, {"calls": 0}, "calls"),
        (_count_globally, {}, "CALLS"),
        (_remember, {"seen": []}, "seen"),
        (lambda m, h: h / 2 if next(m.count) > 100 else h, {"count": itertools.count()}, "count"),
        (_rarely(lambda _: random.random()), {}, "random module"),
        (_rarely(lambda _: numpy.random.rand()), {}, "NumPy"),
        (_rarely(lambda m: m.dice.random()), {"dice": random.Random(0)}, "dice"),
        (_rarely(lambda m: m.dice.random()), {"dice": numpy.random.default_rng(0)}, "dice"),
        (_rarely(lambda _: numpy.random.default_rng().random()), {}, "system's randomness"),
        (_rarely(lambda _: 1 + secrets.randbelow(9)), {}, "system's randomness"),
        (_rarely(lambda _: torch.rand(()).item()), {}, "test_python_state.py"),
        (lambda m, h: h * torch.rand(7, generator=m.dice), {"dice": torch.Generator()}, "enerator"),
    ],
)
def test_a_counter_or_a_draw_that_the_loss_may_depend_on_is_refused(between, attributes, cause):
    with pytest.raises(rc.RudaError, match=cause):
        compiled(Small(between, **attributes))


def test_a_counter_that_nothing_reads_is_reported_and_left_alone():
    def count(model, hidden):
        model.calls += 1
        return hidden

    with pytest.warns(UserWarning, match="sets its attribute calls"):
        program, eager = compiled(Small(count, calls=0))
    torch.testing.assert_close(program.step(rows()).global_mean(), eager(**rows()).detach())


def test_a_hook_that_only_records_is_refused():
    program, outputs = compiled(Small())[0], {}
    program.first.register_forward_hook(lambda module, args, output: outputs.update(first=output))
    with pytest.raises(rc.RudaError, match="only records"):
        program.step(rows())


@pytest.mark.parametrize("test", [lambda rows: rows > 5, lambda rows: rows % 2 == 0, lambda rows: rows == 7])
def test_a_branch_on_the_number_of_rows_goes_by_the_whole_step(test):
    model, whole = Small(lambda _, hidden: hidden / 2 if test(hidden.shape[0]) else hidden), rows(7)
    shares = [{key: value[own] for key, value in whole.items()} for own in (slice(4), slice(4, 7))]
    torch.testing.assert_close(InProcess(model, whole, rc.Mesh(2)).step(shares).loss, model(**whole).detach())
