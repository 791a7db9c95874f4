"""What a user changes between steps takes effect at the next one, or is refused."""

import copy
import math
import os
import types
import warnings

import numpy
import peft
import pytest
import torch
from torch import nn
from torch.nn import functional

import ruda_compile as rc
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch
from tests.program.habits.support import Small, assert_same_step, compiled, own, programs, rank, rows

STRENGTH = 1.0


def _set(name, value):
    return lambda model: setattr(model, name, value)


def _halve_output(model):
    model.first.register_forward_hook(lambda module, args, output: output / 2)


# What the model has at first, what it does with that, and the change.
CHANGES = {
    "number": ({"scale": 1.0}, lambda m, h: h * m.scale, _set("scale", 0.5)),
    "flag": ({"on": False}, lambda m, h: h.relu() if m.on else h, _set("on", True)),
    "new attribute": ({}, lambda m, h: h * getattr(m, "scale", 1), _set("scale", 3)),
    "function": ({"act": torch.sin}, lambda m, h: m.act(h), _set("act", torch.cos)),
    "dict": ({"by": {"a": 1.0}}, lambda m, h: h * m.by["a"], lambda m: m.by.update(a=2.0)),
    "list": ({"by": [2.0]}, lambda m, h: h * sum(m.by), lambda m: m.by.append(1.0)),
    "namespace": (
        {"by": types.SimpleNamespace(a=1)},
        lambda m, h: h * m.by.a,
        lambda m: setattr(m.by, "a", 2),
    ),
    "array": ({"by": numpy.ones(2)}, lambda m, h: h * float(m.by[1]), lambda m: m.by.fill(3)),
    "tensor in place": ({"by": torch.ones(7)}, lambda m, h: h * m.by, lambda m: m.by.data.fill_(2)),
    "other tensor": ({"by": torch.ones(7)}, lambda m, h: h * m.by, _set("by", torch.arange(7.0))),
    "item of a tensor": ({"by": torch.ones(())}, lambda m, h: h * m.by.item(), lambda m: m.by.fill_(2)),
    "buffer": ({"by": nn.Buffer(torch.ones(7))}, lambda m, h: h * m.by, lambda m: m.by.fill_(2)),
    "other buffer": ({"by": nn.Buffer(torch.ones(7))}, lambda m, h: h * m.by, _set("by", torch.arange(7.0))),
    "eval": ({"drop": nn.Dropout(0.5)}, lambda m, h: m.drop(h), lambda m: m.drop.eval()),
    "rate": ({"drop": nn.Dropout(0.5)}, lambda m, h: m.drop(h), lambda m: setattr(m.drop, "p", 0.0)),
    "module": ({"act": nn.ReLU()}, lambda m, h: m.act(h), _set("act", nn.Identity())),
    "frozen": ({}, None, lambda m: m.first.requires_grad_(False)),
    "hook": ({}, None, _halve_output),
}


def change(name, where):
    attributes, between, make_change = CHANGES[name]
    model = Small(between, **copy.deepcopy(attributes))
    program, eager = compiled(model)
    program.step(own(rows()))
    make_change(program if where == "program" else model)
    make_change(eager)
    assert_same_step(program, eager)


@pytest.mark.parametrize("where", ["program", "model"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_step(ranks, name, where):
    ranks.run(2, change, name, where)


def test_globals_closures_and_classes_are_read_again(monkeypatch):
    class Settings:
        shift = 0.0

    power = 1
    program, eager = compiled(Small(lambda _, hidden: hidden**power * STRENGTH + Settings.shift))
    monkeypatch.setitem(globals(), "STRENGTH", 2.0)
    assert_same_step(program, eager)
    Settings.shift = 0.5
    assert_same_step(program, eager)
    power = 2
    assert_same_step(program, eager)


def test_an_environment_variable_is_read_again(monkeypatch):
    program, eager = compiled(Small(lambda _, hidden: hidden * float(os.environ.get("STRENGTH", 1))))
    monkeypatch.setenv("STRENGTH", "2")
    assert_same_step(program, eager)


def test_pefts_switches_take_effect():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(causal_model("llama"), settings), token_batch(2, 6)
    program, eager = rc.compile(model, batch), copy.deepcopy(model)
    with torch.no_grad(), program.disable_adapter(), eager.disable_adapter():
        torch.testing.assert_close(program(batch).global_mean(), eager(**batch).loss)
    assert_matches_eager(program, program.step(batch), eager, [batch])
    program.merge_adapter()
    with torch.no_grad():
        torch.testing.assert_close(program(batch).global_mean(), eager(**batch).loss)


def test_a_removed_hook_stops():
    program, eager = compiled(Small())
    hook = program.last.register_forward_pre_hook(lambda _, args: args[0] * 0)
    assert program.step(rows()).global_mean() != eager(**rows())
    hook.remove()
    assert_same_step(program, eager)


def _annealed(model, hidden, beta):
    ramp = min(1.0, model.steps / 5) * math.exp(-model.heat)
    return functional.softmax(hidden / model.heat, -1) * ramp + (1 - beta) * hidden.clamp(max=beta)


def anneal():
    program, eager = compiled(Small(_annealed, heat=2.0, steps=0), rows() | {"beta": 0.9})
    for step in range(1, 12):
        for model in (program, eager):
            model.heat, model.steps = 2.0 - step / 10, step
        assert_same_step(program, eager, rows() | {"beta": 0.9**step})
    # The first, one that follows the numbers on the ramp, one after it, and one when beta first changes.
    assert programs(program) <= 4


def test_numbers_that_change_at_every_step_are_not_compiled_each_time(ranks):
    ranks.run(2, anneal)


def test_a_number_that_python_needs_is_still_right_and_its_cost_is_reported():
    program, eager = compiled(Small(lambda model, hidden: hidden * len(f"{model.size:.0f}"), size=1.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(5, 14):
            program.size = eager.size = float(size)
            assert_same_step(program, eager)
    assert sum("because size changed" in str(each.message) for each in caught) == 1


def follow_a_teacher():
    model, teacher = Small(), Small().requires_grad_(False)

    def objective(student, batch):
        with torch.no_grad():
            wanted = teacher.first(batch["x"]) + 1
        return (student.first(batch["x"]) - wanted).square().mean()

    program, eager = compiled(model, objective=objective)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (program, eager)]
    for _ in range(3):
        loss, expected = program.step(own(rows())).global_mean(), objective(eager, rows())
        torch.testing.assert_close(loss, expected.detach())
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for mean, latest in zip(teacher.parameters(), program.parameters(), strict=True):
            mean.data.mul_(0.5).add_(latest.data, alpha=0.5)
    assert programs(program) == 1


def test_a_teacher_outside_the_model_is_read_at_each_step(ranks):
    ranks.run(2, follow_a_teacher)


@pytest.mark.parametrize("where", ["program", "model"])
@pytest.mark.parametrize(
    "make_change",
    [
        lambda model: setattr(model.last, "bias", nn.Parameter(torch.ones(3))),
        _set("last", nn.Linear(7, 3)),
        _set("extra", nn.Parameter(torch.ones(1))),
        lambda model: nn.utils.parametrizations.weight_norm(model.last),
    ],
)
def test_a_replaced_parameter_is_refused(make_change, where):
    model = Small()
    program = rc.compile(model, rows())
    make_change(program if where == "program" else model)
    for attempt in (lambda: program.step(rows()), program.full_state_dict):
        with pytest.raises(rc.RudaError, match="replaced, added or removed"):
            attempt()


def change_on_one_rank(name):
    attributes, between, make_change = CHANGES[name]
    program, _ = compiled(Small(between, **copy.deepcopy(attributes)))
    program.step(own(rows()))
    if rank() == 1:
        make_change(program)
    with pytest.raises(rc.RudaError, match="on every rank"):
        program.step(own(rows()))
    if rank() == 0:
        make_change(program)
    program.step(own(rows()))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_on_one_rank_is_refused_on_all(ranks, name):
    ranks.run(2, change_on_one_rank, name)


def read_own_rank():
    def between(model, hidden):
        return hidden if model.place >= 0 else -hidden

    assert_same_step(*compiled(Small(between, place=rank())))


def test_ranks_may_differ_in_what_leaves_the_graph_alone(ranks):
    ranks.run(2, read_own_rank)


@pytest.mark.parametrize("where", ["program", "model"])
def test_gradient_checkpointing_lowers_the_memory_and_keeps_the_answer(where):
    model, batch = causal_model("llama"), token_batch(8, 32)
    program = rc.compile(model, batch)
    eager = copy.deepcopy(model)
    before = program.report().peak_bytes_per_rank
    (program if where == "program" else model).gradient_checkpointing_enable()
    assert_matches_eager(program, program.step(batch), eager, [batch])
    assert program.report().peak_bytes_per_rank < before
