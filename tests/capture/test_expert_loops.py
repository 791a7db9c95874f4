"""Loops over the experts that got tokens, as people write them, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ruda_compile as rc
from benchmarks.zoo.tiny import batch_for, tiny_model
from ruda_compile.hf.experts import expert_layers
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess

WIDTH, EXPERTS = 8, 3


def by_where(self, x, weights, ids):
    out, mask = torch.zeros_like(x), functional.one_hot(ids, EXPERTS).permute(2, 1, 0)
    for number, expert in enumerate(self.experts):
        slots, rows = torch.where(mask[number])
        if rows.numel() == 0:
            continue
        out.index_add_(0, rows, expert(x[None, rows].reshape(-1, WIDTH)) * weights[rows, slots, None])
    return out


def by_masks(self, x, weights, ids):
    out = x.clone()
    for slot in range(2):
        for number, expert in enumerate(self.experts):
            if (ids[:, slot] == number).any():
                mask = ids[:, slot] == number
                out[mask] += weights[mask, slot].unsqueeze(1) * expert(x[mask])
    return out


def by_assignment(self, x, weights, ids):
    out = x.sin()
    for number in ids[:, 0].unique():
        rows = (ids[:, 0] == number).nonzero().squeeze(1)
        if len(rows) > 0:
            out[rows] = self.experts[number](x[rows]) * weights[rows, :1]
    return out


def by_hits(self, x, weights, ids):
    out, mask = torch.zeros_like(x), functional.one_hot(ids, EXPERTS + 1).permute(2, 1, 0)
    for (number,) in (mask.sum((1, 2)) > 0).nonzero():
        slots, rows = torch.where(mask[number])
        hidden = (x[rows] @ self.up[number] + self.bias[number]).tanh()
        out = out.index_add(
            0, rows, hidden @ self.down.view(EXPERTS, -1, WIDTH)[number] * weights[rows, slots, None]
        )
    return out


def by_threshold(self, x, weights, ids):
    out, scores = torch.zeros_like(x), self.router(x).sigmoid()
    for number, expert in enumerate(self.experts):
        mask = scores[:, number] > 0.5
        if mask.sum() == 0:
            continue
        out[mask] += expert(x[mask]) * scores[mask][:, number, None]
    return out


def weighted_first(self, x, weights, ids):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == number)
        out[rows] += expert(x[rows] * weights[rows, slots, None])
    return out


def dense_unless_unused(self, x, weights, ids):
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        if (mask := ids[:, :1] == number).any():
            out = out + expert(x) * mask
    return out


def not_finite_elsewhere(self, x, weights, ids):
    """The rows that are not selected have no logarithm, and within them is a second selection."""
    out, mask = x.clone(), self.router(x)[:, 0] > 0
    rows = self.experts[0](x[mask] * self.router(x)[mask][:, :1].log()) * self.bias[0, :WIDTH]
    inner = rows[:, 0] > 0
    changed = rows.clone()
    changed[inner] = rows[inner].cos()
    out[mask] = changed
    return out


class Layer(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.router = loop, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH))
            for _ in range(EXPERTS)
        )
        shapes = (EXPERTS, WIDTH, 12), (EXPERTS, 12), (EXPERTS * 12, WIDTH)
        self.up, self.bias, self.down = (nn.Parameter(torch.randn(shape) / 3) for shape in shapes)

    def forward(self, hidden):
        x = hidden.reshape(-1, WIDTH)
        return self.loop(self, x, *self.router(x).softmax(-1).topk(2)).view(hidden.shape)


class Model(nn.Module):
    def __init__(self, loop, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(loop) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


BATCH = torch.randn(5, 7, WIDTH, generator=torch.Generator().manual_seed(0))


def slowly(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def check(model, mesh):
    """The second rank has no samples, and only serves its experts. Returns the names of the expert layers."""
    job = InProcess(model, {"x": BATCH[:2, :4]}, mesh)
    shares = [[{"x": BATCH[:2]}, {"x": BATCH[2:]}], *[[]] * (mesh.ranks - 1)]
    assert compare(job.step(shares), eager_outcome(model, {"x": BATCH})).differing() == []
    assert job.plan.step.join is None
    return [bucket.name for bucket in job.plan.step.layout.buckets if bucket.ownership]


@pytest.mark.parametrize("loop", [by_where, by_hits, *slowly(by_masks, by_assignment, by_threshold)])
def test_a_loop_becomes_an_expert_layer(loop):
    inner = "" if loop is by_hits else ".experts"
    assert check(Model(loop), rc.Mesh(1, expert=2)) == [f"layers.0{inner}", f"layers.1{inner}"]


@pytest.mark.parametrize("loop", [weighted_first, dense_unless_unused, not_finite_elsewhere])
def test_other_selections_run_under_their_masks(loop):
    assert check(Model(loop, 1), rc.Mesh(1)) == []


def test_a_frozen_loop_is_an_expert_layer_too():
    model = Model(by_where)
    model.layers[0].requires_grad_(False)
    assert len(check(model, rc.Mesh(1, expert=2))) == 2


@pytest.mark.slow
def test_layers_of_one_block_may_have_other_owners():
    layers = {"layers.0": rc.ExpertLayout(1), "layers.1": rc.ExpertLayout(2, [0, 0, 3])}
    assert len(check(Model(by_where), rc.Mesh(1, expert=2, layers=layers))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
def test_loops_on_the_other_axes(axis):
    assert len(check(Model(by_where), rc.Mesh(1, expert=2, **{axis: 2}))) == 2


def changes_the_rest(self, x, weights, ids):
    return x * 2 if (ids == 0).any() else x


def has_a_capacity(self, x, weights, ids):
    out, (rows, _) = x.clone(), torch.where(ids == 0)
    out[rows] = self.experts[0](x[rows]) if rows.shape[0] > 4 else x[rows]
    return out


def sums_down_the_rows(self, x, weights, ids):
    out, mask = x.clone(), ids[:, 0] == 0
    out[mask] = x[mask].cumsum(0)
    return out


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (changes_the_rest, "does more than skip"),
        (has_a_capacity, "how many rows"),
        (sums_down_the_rows, "cumsum"),
    ],
)
def test_what_a_mask_cannot_do_is_refused_with_its_line(loop, cause):
    with pytest.raises(rc.RudaError, match=rf"test_expert_loops.py:\d+: .*{cause}"):
        InProcess(Model(loop, 1), {"x": BATCH}, rc.Mesh(1))


@pytest.mark.parametrize("kind", ["llama4_text", *slowly("jetmoe", "ergo", "dbrx")])
def test_experts_without_the_common_interface(kind):
    batch = batch_for(f"causal/{kind}", 3, 11)
    model = tiny_model(f"causal/{kind}", batch)
    job = InProcess(model, batch, rc.Mesh(1, expert=2))
    assert compare(job.step([batch, []]), eager_outcome(model, batch)).matches()
    assert {own.degree for own in job.plan.step.layout.ownerships} == {2}


def test_a_block_that_only_has_the_same_parts_is_traced_as_it_is():
    model = tiny_model("causal/llama4_text", batch_for("causal/llama4_text", 3, 11))
    block = model.model.layers[0].feed_forward

    class Halved(type(block)):
        def forward(self, hidden):
            result, logits = super().forward(hidden)
            return result / 2, logits

    block.__class__ = Halved
    assert list(expert_layers(model)) == ["model.layers.1.feed_forward.experts"]


def with_assertions(self, x, weights, ids):
    if weights.isnan().any():
        raise AssertionError
    if self.router(x).abs().max() > 100:
        raise ValueError(f"{x.shape} is too large")
    return x * torch.distributions.Categorical(logits=self.router(x)).entropy()[:, None]


@pytest.mark.slow
def test_assertions_on_learnt_values_are_checked_on_the_device():
    model = Model(with_assertions)
    check(model, rc.Mesh(2))
    with pytest.raises(rc.RudaError, match=r"assertion.*test_expert_loops.py"):
        InProcess(model, {"x": BATCH}, rc.Mesh(1)).step([{"x": BATCH * 300}])


class WithAnIdleExpert(nn.Module):
    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layer = nn.Linear(WIDTH, WIDTH), Layer(loop)

    def forward(self, x):
        x = self.first(x)
        chosen = (self.layer.router(x) - 99 * (torch.arange(EXPERTS) == 1)).softmax(-1).topk(2)
        return (x + self.layer.loop(self.layer, x, *chosen)).square().mean()


@pytest.mark.parametrize(
    ("loop", "is_skipped"), [(by_where, True), (dense_unless_unused, True), (weighted_first, False)]
)
def test_an_expert_without_tokens_has_no_gradient_where_eager_skips_it(loop, is_skipped):
    model, x = WithAnIdleExpert(loop), torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))
    ours = InProcess(model, {"x": x}, rc.Mesh(2)).step([{"x": x[:1]}, {"x": x[1:]}])
    model(x).backward()
    assert (model.layer.experts[1][1].weight.grad is None) == is_skipped
    assert {name: own is None for name, own in ours.gradients.items()} == {
        name: own.grad is None for name, own in model.named_parameters()
    }


class Ignoring(nn.Module):
    """The loss leaves out the first samples, as it would padding, and expert 1 gets only those."""

    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Steered(loop, idle) for idle in (0, 2))

    def forward(self, x, counted):
        for block in self.blocks:
            x = block(x, counted, 99.0 * (torch.arange(EXPERTS) == block.idle))
        return (x * counted).square().mean()


class Steered(nn.Module):
    def __init__(self, loop, idle):
        super().__init__()
        self.layer, self.idle = Layer(loop), idle

    def forward(self, x, counted, shunned):
        steering = (torch.arange(EXPERTS) == 1) * (4 - 300 * counted) - shunned
        chosen = (self.layer.router(x) + steering).softmax(-1).topk(1)
        return x + self.layer.loop(self.layer, x, *chosen)


@pytest.mark.parametrize("axis", ["data", "expert", "tensor", "pipeline"])
@pytest.mark.parametrize("loop", [by_where, dense_unless_unused])
def test_an_expert_that_only_ignored_rows_reach_has_a_gradient_of_zero(loop, axis):
    model, x = Ignoring(loop), torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))
    batch = {"x": x, "counted": (torch.arange(16) > 1).float()[:, None]}
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(3), slice(3, 16))]
    ours = InProcess(model, batch, rc.Mesh(**{axis: 2})).step(parts)
    model(**batch).backward()
    assert not model.blocks[1].layer.experts[1][1].weight.grad.any()
    assert model.blocks[1].layer.experts[2][1].weight.grad is None
    assert {name: own is None for name, own in ours.gradients.items()} == {
        name: own.grad is None for name, own in model.named_parameters()
    }
