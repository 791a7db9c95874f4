"""Where eager raises on a value, a step raises `BatchError` on every rank, and the program goes on."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.errors import BatchError
from ruda_compile.inspection.reference import Evaluation
from ruda_compile.nn.experts import Experts
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch
from tests.passes.support import assert_same_meaning, calls, step_after

LINE = r"test_value_checks\.py:\d+"


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.code = nn.Linear(4, 4), code

    def forward(self, h, picks):
        return self.code(self.linear(h), picks)


class Picking(nn.Module):
    """`code(hidden, picks)` runs in two blocks, on [rows, 4] and [rows, 1]."""

    def __init__(self, code, on_device=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.on_device = nn.ModuleList([Block(code), Block(code)]), on_device
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, picks):
        self.calls += 1
        # Only the device knows what follows from a parameter.
        picks = picks + (self.blocks[0].linear.bias[0] > 9) if self.on_device else picks
        for block in self.blocks:
            x = block(x, picks)
        return x.square().mean()


def batch(*picks):
    x = torch.randn(len(picks), 4, generator=torch.Generator().manual_seed(len(picks)))
    return {"x": x, "picks": torch.tensor(picks, dtype=torch.int64)[:, None]}


def numbers(h):
    return torch.arange(h.shape[0])


def gathering(h, picks):
    return h * h.gather(1, picks)


def asserting(h, picks):
    torch._assert_async((picks < 4).all(), "too large")
    return h


class OwnLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, picks):
        return h + torch.zeros_like(h).scatter_(1, picks, 1.0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


# Each with a value that eager raises on.
USES = {
    "embedding": (lambda h, p: h + F.embedding(p[:, 0], torch.eye(4)), -1),
    "index": (lambda h, p: h * h[numbers(h), p[:, 0] - 4, None], -1),
    "gather": (gathering, 4),
    "index_select": (lambda h, p: h + torch.eye(4).index_select(0, p[:, 0]), 4),
    "take": (lambda h, p: h * torch.eye(2).take(p), 4),
    "scatter": (lambda h, p: h.scatter(1, p, 0.5), 4),
    "scatter_add": (lambda h, p: h.scatter_add(1, p, h[:, :1]), -1),
    "scatter_reduce": (lambda h, p: h * torch.ones_like(h).scatter_reduce(1, p, p * 2.0, "amax"), 4),
    "index_put": (lambda h, p: h.index_put((numbers(h), p[:, 0]), h[:, 0] * 2), 4),
    "one_hot": (lambda h, p: h + F.one_hot(p[:, 0], 4), 4),
    "nll_loss": (lambda h, p: h * F.nll_loss(h, p[:, 0], reduction="none")[:, None], 4),
    "cross_entropy": (lambda h, p: h * F.cross_entropy(h, p[:, 0], reduction="none")[:, None], -2),
    "floor_divide": (lambda h, p: h * (7 // (p - 5)), 5),
    "remainder": (lambda h, p: h * ((p + 7) % (p + 1)), -1),
    "binary_cross_entropy": (
        lambda h, p: h * F.binary_cross_entropy((p + 1) / 5, h[:, :1].detach().sigmoid(), reduction="none"),
        5,
    ),
    "an assertion": (asserting, 4),
    "an autograd function": (OwnLookup.apply, 4),
}
QUICK = ("gather", "index_put", "an autograd function")


@pytest.mark.parametrize("name", USES)
def test_the_graph_raises_where_eager_does(name):
    code, wrong = USES[name]
    model, good, bad = Picking(code), batch(0, 3, 2), batch(0, wrong, 2)
    with pytest.raises((RuntimeError, IndexError)):
        model(**bad)
    step = step_after("recompute", model, good)
    assert_same_meaning(step, model, good)
    with pytest.raises(BatchError, match=LINE):
        Evaluation(step, model, bad)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in USES]
)
def test_a_program_raises_and_goes_on(name):
    code, wrong = USES[name]
    model, good, bad = Picking(code), batch(0, 3, 2), batch(0, wrong, 2)
    program = rc.compile(model, good)
    with pytest.raises(BatchError, match=LINE):
        program.step(bad)
    assert all(shard.grad is None for shard in program.parameters())
    assert program.get_buffer("calls") == 0
    assert_matches_eager(program, program.step(good), model, [good])


def one_rank_with_a_bad_index():
    model, windows = Picking(gathering), [[batch(0, 1), batch(2)], [batch(3, 3, 1)]]
    program, rank = rc.compile(model, batch(0, 1)), dist.get_rank()
    for run in (program.step, program, program.infer):
        for others in (batch(0, 1), batch()):
            with pytest.raises(BatchError, match=rf"rank 1: .* outside 0 to 3 as an index at .*{LINE}"):
                run(batch(1, 4) if rank else others)
    assert all(shard.grad is None for shard in program.parameters())

    with pytest.raises(BatchError, match="rank 0"):
        program.step([batch(0, 1), batch(7)] if rank == 0 else [])
    program.zero_grad()
    assert_matches_eager(program, program.step(windows[rank]), model, windows[0] + windows[1])


def test_every_rank_raises_before_the_backward(ranks):
    ranks.run(2, one_rank_with_a_bad_index)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_flat_offset_must_stay_in_its_row(on_device):
    model = Picking(lambda h, p: h * h.flatten()[numbers(h)[:, None] * 4 + p], on_device)
    program = rc.compile(model, good := batch(0, 3, 2))
    with pytest.raises(BatchError, match=rf"offset within its own sample .*{LINE}"):
        program.step(batch(4, 0, 0))
    assert_matches_eager(program, program.step(good), model, [good])


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.router = Experts(4, 4, 4), nn.Linear(4, 1)

    def forward(self, x, picks):
        weights = self.router(x)
        return self.experts(x, picks + (weights > 99), weights).square().mean()


def test_an_expert_that_does_not_exist():
    model = Routed()
    step = step_after("experts", model, batch(0, 3))
    assert_same_meaning(step, model, batch(0, 4, 3))  # the id after the last stands for no expert
    with pytest.raises(BatchError, match=rf"outside 0 to 3 as an expert .*{LINE}"):
        Evaluation(step, model, batch(0, 5))


def test_an_index_from_the_batch_is_checked_on_the_host_also_inside_a_block():
    step = step_after("batch_checks", Picking(gathering, on_device=False), batch(0, 1))
    assert [(check.keys, check.low, check.high) for check in step.checks] == [(("picks",), 0, 4)]
    assert not calls(step, ops.checked)


def test_rotary_positions_are_checked_on_the_host():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "rotary_dim": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPTJForCausalLM(transformers.GPTJConfig(vocab_size=32, n_positions=8, **sizes))
    tokens = torch.ones(2, 6, dtype=torch.int64)
    step = step_after("batch_checks", model, {"input_ids": tokens, "labels": tokens})
    assert not calls(step, ops.checked)
    (check,) = (check for check in step.checks if not check.keys)
    assert check.high == 8 and "modeling_gptj.py" in check.what


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, p: h.argmax(1, keepdim=True),
        lambda h, p: h.topk(2).indices[:, 1:],
        lambda h, p: h.max(1, keepdim=True).indices,
        lambda h, p: p.clamp(0, 3),
        lambda h, p: 3 - p % 2 * 2,
        lambda h, p: torch.where(p > 0, (h[:, 1:] > 0).sum(1, keepdim=True), 0),
    ],
)
def test_an_index_that_is_always_in_range_is_not_checked(pick):
    step = step_after("batch_checks", Picking(lambda h, p: gathering(h, pick(h, p))), batch(0, 1))
    assert not step.checks and not calls(step, ops.checked)


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, p: h.argmax(1, keepdim=True) + 1,
        lambda h, p: p.clamp(max=3),
        lambda h, p: p.fmod(4),
        lambda h, p: (h > 0).sum(1, keepdim=True),
        lambda h, p: h[:, :1].clamp(0, 3).long(),  # NaN passes a clamp
    ],
)
def test_an_index_that_is_nearly_always_in_range_is_checked(pick):
    step = step_after("batch_checks", Picking(lambda h, p: gathering(h, pick(h, p))), batch(0, 1))
    assert calls(step, ops.checked)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_common_models_have_no_check_on_the_device(kind):
    assert not calls(step_after("batch_checks", causal_model(kind), token_batch(2, 8)), ops.checked)
