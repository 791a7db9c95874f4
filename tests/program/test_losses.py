"""Each way of writing a loss is completed exactly over uneven micro-batches."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile.inspection.in_process import InProcess
from tests.eager import assert_matches_eager
from tests.models import Regressor, feature_batch


class WithLoss(Regressor):
    def __init__(self, loss):
        super().__init__()
        self.loss_of = loss
        self.register_buffer("class_weights", torch.tensor([0.25, 1.0, 3.0]))

    def forward(self, x, y, labels, mask):
        return self.loss_of(self, self.predict(x), y, labels, mask)


def batch(rows):
    labels = torch.arange(rows) % 4 - 1
    return {
        **feature_batch(rows, rows),
        "labels": labels.masked_fill(labels < 0, -100),
        "mask": (labels != 1).float(),
    }


def errors(out, y):
    return (out - y).square().sum(1)


EXACT = {
    "cross entropy": lambda m, out, y, labels, mask: F.cross_entropy(out, labels, label_smoothing=0.1),
    "class weights": lambda m, out, y, labels, mask: F.cross_entropy(out, labels, m.class_weights),
    "nll": lambda m, out, y, labels, mask: F.nll_loss(out.log_softmax(1), labels),
    "soft targets": lambda m, out, y, labels, mask: F.cross_entropy(out, y.softmax(1)),
    "weighted soft targets": lambda m, out, y, labels, mask: F.cross_entropy(
        out, y.softmax(1), m.class_weights, label_smoothing=0.2
    ),
    "cosine": lambda m, out, y, labels, mask: F.cosine_similarity(out, y * mask[:, None], eps=0.3).mean(),
    "binary": lambda m, out, y, labels, mask: F.binary_cross_entropy_with_logits(out, y.sigmoid()),
    "absolute": lambda m, out, y, labels, mask: F.l1_loss(out, y) + F.huber_loss(out, y),
    "plain sum": lambda m, out, y, labels, mask: errors(out, y).sum(),
    "sum over shape": lambda m, out, y, labels, mask: errors(out, y).sum() / out.shape[0],
    "one over shape": lambda m, out, y, labels, mask: errors(out, y).sum() * (1 / out.shape[0]),
    "shape plus a float": lambda m, out, y, labels, mask: errors(out, y).sum() / (0.5 * out.numel() + 0.1),
    "root of shape": lambda m, out, y, labels, mask: errors(out, y).sum() * out.shape[0] ** -0.5,
    "nonzero count": lambda m, out, y, labels, mask: (errors(out, y) * mask).sum() / mask.count_nonzero(),
    "rows first": lambda m, out, y, labels, mask: ((out - y).square().mean(0) * m.class_weights).mean(),
    "weights": lambda m, out, y, labels, mask: (errors(out, y) * mask / 8).sum() / (mask / 8).sum(),
    "clamped": lambda m, out, y, labels, mask: (errors(out, y) * mask).sum() / (mask / 64).sum().clamp(min=1),
    "offset": lambda m, out, y, labels, mask: errors(out, y).sum() / (3 * (labels >= 0).float().sum() + 0.5),
    "two counts": lambda m, out, y, labels, mask: F.cross_entropy(out, labels) - 0.3 * F.mse_loss(out, y),
    "stacked": lambda m, out, y, labels, mask: torch.stack([F.cross_entropy(out, labels), out.mean()]).mean(),
    "penalty": lambda m, out, y, labels, mask: 1 + F.mse_loss(out, y) + 0.1 * m.body[0].weight.square().sum(),
    "learnt scale": lambda m, out, y, labels, mask: m.gain.exp() * F.mse_loss(out, y) - m.gain,
    "root": lambda m, out, y, labels, mask: F.mse_loss(out, y).sqrt(),
    "count from the forward": lambda m, out, y, labels, mask: out.sum() / (out > 0).sum(),
    "not a sum": lambda m, out, y, labels, mask: errors(out, y).max(),
    "back into its samples": lambda m, out, y, labels, mask: (out - out.mean(0) / 2).square().mean(),
    "works across samples": lambda m, out, y, labels, mask: (out.tanh().softmax(0) * y).sum(),
    "pairs samples": lambda m, out, y, labels, mask: (out @ y.T).logsumexp(1).mean(),
    "leaves some out": lambda m, out, y, labels, mask: (out[1:] - y[:-1]).mean(),
    "uses the batch size": lambda m, out, y, labels, mask: (out / out.shape[0]).sum(),
    "batch size on this rank": lambda m, out, y, labels, mask: out.sum().add(y.sum(), alpha=y.shape[0]),
}


@pytest.mark.parametrize("name", EXACT)
def test_micro_batches_give_the_loss_of_the_whole(name):
    model, window = WithLoss(EXACT[name]), [batch(1), batch(7), batch(0), batch(3)]
    program = rc.compile(model, batch(3))
    assert_matches_eager(program, program.step(window), model, window)


@pytest.mark.parametrize(
    "count",
    [
        lambda values: len(values),
        lambda values: float(values.numel()),
        lambda values: values.shape.numel(),
        lambda values: torch.tensor(values.numel()),
        lambda values: math.log(values.numel()),
        lambda values: int(values.numel() // 2),
        lambda values: math.ceil(values.numel() / 5),
        lambda values: 2 ** values.numel(),
    ],
)
def test_a_count_of_tokens_that_python_holds_is_that_of_the_step(count):
    """Unlike `len(rows)`, these fix no single size, only a product of two."""

    def objective(model, batch):
        values = model.predict(batch["x"]).flatten(0, 1).square().sum(1)
        return values.sum() / count(values)

    model, x = Regressor(), torch.randn(5, 4, 5)
    job = InProcess(model, {"x": x[:3]}, rc.Mesh(1), objective=objective)
    torch.testing.assert_close(
        job.step([[{"x": x[:3]}, {"x": x[3:]}]]).loss, objective(model, {"x": x}).detach()
    )


def test_each_reduction_has_its_own_count():
    loss = rc.compile(WithLoss(EXACT["two counts"]), batch(3)).step(batch(7))
    assert {name: term.global_count for name, term in loss.terms.items()} == {"loss": 5, "loss_2": 21}
    assert loss.global_count == 5


def test_a_weight_divides_unclamped_and_zero_weight_gives_zero():
    program = rc.compile(WithLoss(EXACT["weights"]), batch(3))
    loss = program(batch(3))
    assert (loss.global_count, loss.global_weight.item(), loss.local_weight.item()) == (2, 0.25, 0.25)
    torch.testing.assert_close(loss.mean(), loss.loss_sum * 4)
    nothing = program({**batch(3), "mask": torch.zeros(3)})
    nothing.mean().backward()
    assert nothing.global_mean() == 0
    assert not program.get_parameter("gain").grad.any()


def test_batch_norm_is_exact_in_eval_mode():
    model = Regressor()
    model.body[1] = nn.BatchNorm1d(7)
    model(**feature_batch(9))
    program = rc.compile(model.eval(), feature_batch(4))
    assert_matches_eager(program, program.step(feature_batch(5)), model, [feature_batch(5)])


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, input_ids, labels):
        logits, targets = self.head(self.table(input_ids))[:, :-1], labels[:, 1:]
        each = F.cross_entropy(logits.reshape(-1, 9), targets.reshape(-1), reduction="none").view_as(targets)
        return each.sum() / (targets != -100).sum() + F.cross_entropy(logits.transpose(1, 2), targets)


def test_rows_too_short_to_have_a_target_add_nothing():
    model, window = Shifted(), [torch.randint(9, (3, length)) for length in (1, 5, 2)]
    window = [{"input_ids": tokens, "labels": tokens} for tokens in window]
    program = rc.compile(model, window[0])
    assert_matches_eager(program, program.step(window), model, window)
