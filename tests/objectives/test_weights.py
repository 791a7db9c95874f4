"""Smoothing, ignore indices and weights, with the weights' sum as the denominator."""

import pytest
import torch
from torch.nn import functional

import ruda_compile as rc
from tests.models import VOCABULARY, causal_model, joined, token_batch
from tests.objectives.support import assert_matches, on_meshes, own_share, run_on

SHAPES = [(2, 9, "right"), (1, 14, None), (3, 5, "left")]


def weighted_batches(scale=1.0):
    batches = [token_batch(rows, length, rows, padding) for rows, length, padding in SHAPES]
    for batch in batches:
        batch["loss_weights"] = scale * (batch["input_ids"] % 4) / 4
    return batches


def written_out(model, batches, ignored=-100, smoothing=0.0, classes=None):
    whole = joined(batches)
    logits = model(whole["input_ids"], whole["attention_mask"]).logits[:, :-1].flatten(0, 1)
    labels, weights = (whole[key][:, 1:].flatten() for key in ("labels", "loss_weights"))
    valid = (labels != -100) & (labels != ignored)
    losses = functional.cross_entropy(
        logits[valid], labels[valid], classes, reduction="none", label_smoothing=smoothing
    )
    divisor = (weights[valid] * (1 if classes is None else classes[labels[valid]])).sum()
    return (losses * weights[valid]).sum() / divisor, int(valid.sum()), divisor


def weigh_the_models_own_loss(kind, mesh):
    model, batches = causal_model(kind), weighted_batches(scale=0.01)
    program = rc.compile(model, batches[0], mesh=rc.Mesh(*mesh))
    expected, count, weight = written_out(model, batches)
    loss = program.step(own_share(batches))
    assert weight < 1 and loss.global_count == count
    torch.testing.assert_close(loss.global_weight, weight)
    assert_matches(program, loss, model, expected)

    nothing = program.step(own_share(weighted_batches(scale=0.0)))
    assert (nothing.global_mean().item(), nothing.global_count) == (0, count)
    assert not any(gradient.any() for gradient in program.full_gradients().values())

    for bad in (-0.5, float("nan"), float("inf")):
        batches[0]["loss_weights"][0, 2] = bad
        with pytest.raises(rc.RudaError, match=rf"rank 0: loss_weights holds {bad}"):
            program.step(own_share(batches))
    batches[0]["loss_weights"] = torch.ones(2)
    with pytest.raises(rc.RudaError, match=r"rank 0: loss_weights has shape \[2\]"):
        program.step(own_share(batches))


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("llama", (2, 1), True), ("qwen3_moe", (2, 2), False)))
def test_loss_weights_shift_with_the_labels_and_their_sum_divides(ranks, kind, mesh):
    run_on(ranks, weigh_the_models_own_loss, kind, mesh)


def smooth_and_weigh_classes(kind, mesh):
    model, batches, classes = causal_model(kind), weighted_batches(), torch.linspace(0, 2, VOCABULARY)
    expected, count, _ = written_out(model, batches, 7, 0.2, classes)
    for batch in batches:
        batch["labels"] = batch["labels"].masked_fill(batch["labels"] == -100, 7)
    objective = rc.CausalLM(label_smoothing=0.2, ignore_index=7, class_weights=classes)
    program = rc.compile(model, batches[0], mesh=rc.Mesh(*mesh), objective=objective)
    loss = program.step(own_share(batches))
    assert loss.global_count == count
    assert_matches(program, loss, model, expected)
    assert "kernels.linear_cross_entropy" in program.source()["program.py"]


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("llama", (3, 1), True), ("qwen3_moe", (2, 2), False)))
def test_smoothing_ignore_index_and_class_weights_stay_in_the_fused_head(ranks, kind, mesh):
    run_on(ranks, smooth_and_weigh_classes, kind, mesh)


def test_built_in_objectives_run_in_eager():
    model, batch = causal_model("llama"), token_batch(2, 6)
    torch.testing.assert_close(rc.CausalLM()(model, batch).mean(), model(**batch).loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"ignore_index": None}, "whole number"),
        ({"class_weights": [1, -1]}, "non-negative"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(rc.RudaError, match=message):
        rc.CausalLM(**options)
