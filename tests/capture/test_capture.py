"""Whatever a model does in eager, its program does too, or compiling says why not."""

import ast
import copy
import itertools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ruda_compile as rc
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.testing import assert_same_meaning, step_after
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch

CALLS = itertools.count(2)


class Layer(nn.Module):
    def __init__(self, index, code):
        super().__init__()
        self.index, self.code, self.linear = index, code, nn.Linear(6, 6)
        self.table = torch.arange(6.0) + index
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        return self.code(self, self.linear(x))


class Stack(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(index, code) for index in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean() + sum(getattr(layer, "side_loss", 0) for layer in self.layers)


def batch(rows, length):
    return {"x": torch.randn(rows, length, 6, generator=torch.Generator().manual_seed(length))}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def write_through_views(layer, x):
    result = x.new_empty(x.shape)
    result[..., :2].copy_(x[..., 4:])
    result[..., 2:] = x[..., :4].tanh()
    alias = result.transpose(0, 1)
    alias[..., 1] *= 2
    result += x
    return result + alias.transpose(0, 1)


def cut_gradients(layer, x):
    with torch.no_grad():
        gate = x.sigmoid()
        fresh = torch.zeros_like(x)
    fresh.data.copy_(x)
    return x * gate + x.detach() * x + fresh


def keep_side_loss(layer, x):
    layer.side_loss = x.abs().mean()
    return x


def update_buffer(layer, x):
    layer.average.mul_(0.5).add_(layer.linear.bias.detach())
    return x + layer.average


def cache_a_table(layer, x):
    if getattr(layer, "longest", 0) < x.shape[1]:
        layer.longest, layer.cached = x.shape[1], torch.arange(x.shape[1])[:, None] + layer.average
        layer.builds = getattr(layer, "builds", 0) + 1
    return x * layer.cached[: x.shape[1]]


def note_the_input(layer, x):
    layer.latest, layer.calls = x.tanh(), getattr(layer, "calls", 0) + 1
    return layer.latest


def write_under_a_mask(layer, x):
    x = x.clone()
    x[x[..., 0] > 0] = layer.linear.bias
    x[:, :, layer.table > 3] = layer.linear.weight[:1, 0]
    return x.index_put((x < 0,), layer.linear.bias[0], accumulate=True)


class Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, options):
        assert type(options) is dict and type(options["weights"]) is list
        ctx.weight = options["weights"][0]
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.weight * gradient, None


def in_blocks(layer, x):
    blocks = nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8))
    bias = nn.functional.embedding(torch.arange(8) % 6, layer.linear.weight).T[None, None]
    scores = blocks.transpose(2, 3) + bias
    return scores.softmax(-1).transpose(2, 3).flatten(1, 2)[:, : x.shape[1]]


BEHAVIOURS = {
    "a table that it caches": cache_a_table,
    "attributes that it only writes": note_the_input,
    "writes under a mask": write_under_a_mask,
    "containers for its own autograd function": lambda layer, x: Weighted.apply(x, {"weights": [3.0]}),
    "one block of many": in_blocks,
    "writes through views": write_through_views,
    "no_grad and detach": cut_gradients,
    "an attribute that differs by layer": lambda layer, x: x * (layer.index + 1),
    "a tensor attribute": lambda layer, x: x * layer.table + torch.tensor([1.0] * 6),
    "its own autograd function": lambda layer, x: Reverse.apply(x.tanh()),
    "checkpointing": lambda layer, x: checkpoint(
        layer.linear, checkpoint(torch.tanh, x, use_reentrant=True), use_reentrant=False
    ),
    "a loss left on a layer": keep_side_loss,
    "a buffer that the loss reads": update_buffer,
    "a branch on length 1": lambda layer, x: x.tanh() if x.shape[1] == 1 else x * 2,
    "a slice past length 1": lambda layer, x: x + x[:, :2].sum(1, keepdim=True),
    "a float made from the length": lambda layer, x: x * x.shape[1] ** -0.5,
    "an operator with no template": lambda layer, x: x.cumsum(1).sort(-1).values,
    "complex values, transposed": lambda layer, x: torch.fft.fft(torch.fft.fft(x).mT).mT.real / 9,
}


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_matches_eager_at_every_size(name):
    model = Stack(BEHAVIOURS[name])
    program = rc.compile(model, batch(2, 5))
    for sizes in [(3, 4), (1, 1), (6, 6)]:
        program.zero_grad()
        assert_matches_eager(program, program.step(batch(*sizes)), model, [batch(*sizes)])


def count_calls(layer, x):
    layer.index += 1
    return x * layer.index


def count_in_a_new_attribute(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    return x * layer.calls


def count_in_a_tensor(layer, x):
    layer.table = layer.table + 1
    return x * layer.table


def count_in_a_list(layer, x):
    vars(layer).setdefault("seen", []).append("call")
    return x * len(layer.seen)


class Hiding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        return x + read()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def remember_the_first_batch(layer, x):
    if not hasattr(layer, "first"):
        layer.first = x.detach().mean()
    return x - layer.first


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (
            lambda layer, x: x if x.sum() > 0 else -x,
            CaptureError,
            r"test_capture\.py:\d+: .*depends on a tensor's values",
        ),
        (lambda layer, x: x[x > 0].cumsum(0).sum() + x, CaptureError, "torch.where or a mask"),
        (lambda layer, x: torch.from_numpy(x.detach().numpy()), CaptureError, "cannot be traced"),
        (count_calls, CaptureError, "changes its attribute layers.0.index"),
        (count_in_a_new_attribute, CaptureError, "changes its attribute layers.0.calls"),
        (count_in_a_tensor, CaptureError, "changes its attribute layers.0.table"),
        (count_in_a_list, CaptureError, "changes its attribute layers.0.seen"),
        (remember_the_first_batch, CaptureError, "changes its attribute layers.0.first"),
        (
            lambda layer, x: Hiding.apply(x, lambda: layer.linear.bias),
            CaptureError,
            r"reaches .*linear\.bias",
        ),
        (lambda layer, x: Hiding.apply(x, lambda: layer.average), CaptureError, r"reaches .*\.average"),
        (lambda layer, x: x * next(CALLS), CaptureError, "such as a global counter"),
        (lambda layer, x: x * torch.tensor([next(CALLS)] * 6), CaptureError, "such as a global counter"),
        (lambda layer, x: torch.autograd.grad(x.sum(), x)[0], UnsupportedError, "takes a gradient itself"),
        (lambda layer, x: x * random.random(), CaptureError, "Draw with torch.rand"),
        (lambda layer, x: x * numpy.random.rand(), CaptureError, "Draw with torch.rand"),
        (lambda layer, x: (x.register_hook(print), x)[1], UnsupportedError, "hooks"),
        (lambda layer, x: x + layer.table.add_(1), UnsupportedError, "Register it as a buffer"),
        (lambda layer, x: x + layer.linear.bias.data.mul_(2), UnsupportedError, "hidden from autograd"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_way_out(code, error, message):
    with pytest.raises(error, match=message):
        rc.compile(Stack(code), batch(2, 5))


def test_a_branch_that_no_number_of_rows_would_change_is_accepted():
    model = Stack(lambda layer, x: x if x.shape[0] > 0 and x.shape[1] > 2 else -x)
    program = rc.compile(model, batch(2, 5))
    assert_matches_eager(program, program.step(batch(2, 5)), model, [batch(2, 5)])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_function_is_traced_as_its_source():
    @torch.jit.script
    def shrunk(x: torch.Tensor):
        return x / x.size(-1)

    model = Stack(lambda layer, x: shrunk(x))
    program = rc.compile(model, batch(2, 5))
    assert_matches_eager(program, program.step(batch(3, 4)), model, [batch(3, 4)])


def test_a_model_that_has_run_in_eager_compiles():
    model = Stack(note_the_input)
    model(**batch(3, 4))
    program = rc.compile(model, batch(2, 5))
    assert_matches_eager(program, program.step(batch(2, 5)), Stack(note_the_input), [batch(2, 5)])


def test_exponential_draws_have_their_mean():
    class Noisy(nn.Linear):
        def forward(self, x):
            return (torch.empty_like(x).exponential_(4) + 0 * super().forward(x)).mean()

    torch.manual_seed(0)
    example = {"x": torch.zeros(20000, 1)}
    assert float(rc.compile(Noisy(1, 1), example).step(example).global_mean()) == pytest.approx(
        0.25, rel=0.03
    )


def test_transformers_models_are_traced_once(monkeypatch):
    monkeypatch.setattr("ruda_compile.capture.repetition._repeats", None)
    assert blocks_of(causal_model("mixtral", output_router_logits=True), token_batch(2, 8))


def blocks_of(model, example):
    step = plan(model, example, mesh=rc.Mesh(1)).step_after("capture")
    return [call.target for call in step.forward.calls()]


def test_a_block_is_traced_once_unless_it_reads_an_attribute_that_differs():
    # The first layer always differs, in that its input needs no gradient.
    assert len(set(blocks_of(Stack(lambda layer, x: x.tanh()), batch(2, 5))[1:])) == 1
    assert len(set(blocks_of(Stack(lambda layer, x: x * layer.index), batch(2, 5))[1:])) == 2
    deep = blocks_of(causal_model("deepseek_v3", num_hidden_layers=6), token_batch(2, 8))
    assert (len(deep), len(set(deep))) == (6, 2)


SWITCH = {"factor": 1.0}


def switch_attribute(model, factor):
    for layer in model.layers:
        layer.index = factor


def switch_global(model, factor):
    SWITCH["factor"] = factor


def switch_tensor(model, factor):
    for layer in model.layers:
        layer.table = model.tables[factor]


@pytest.mark.parametrize("switch", [switch_attribute, switch_global, switch_tensor])
def test_a_block_is_traced_again_if_what_it_read_changes_between_two_calls(switch):
    class Twice(Stack):
        def forward(self, x):
            switch(self, 3.0)
            other = super().forward(x)
            switch(self, 1.0)
            return super().forward(x) + other / 9

    model, example = (
        Twice(lambda layer, x: x.tanh() * layer.index * SWITCH["factor"] + layer.table),
        batch(2, 5),
    )
    model.tables = {factor: torch.full((6,), factor) for factor in (1.0, 3.0)}
    switch_attribute(model, 1.0), switch_tensor(model, 1.0)
    assert_same_meaning(step_after("loss", model, example), model, example)


def test_the_model_is_not_changed():
    model = causal_model("gpt2").to(torch.bfloat16)
    before, attributes = copy.deepcopy(model.state_dict()), [set(vars(part)) for part in model.modules()]
    program = rc.compile(model, token_batch(2, 8))
    program.step(token_batch(2, 8))
    rc.AdamW(program).step()
    program.eval()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [set(vars(part)) for part in model.modules()] == attributes
    assert model.training and model.config.use_cache and model.lm_head.weight.grad is None
    assert {shard.dtype for shard in program.parameters()} == {torch.float32}


def test_module_names_stay_text_in_the_generated_program(tmp_path):
    name = f"x', \"y\nopen({str(tmp_path / 'ran')!r}, 'w')#, " * 3

    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name.replace(".", "_"): nn.Linear(6, 6), "step": nn.Linear(6, 6)})

        def forward(self, **batch):
            first, second = self.parts.values()
            return second(first(batch["class"])).mean()

    model, example = Named(), {"class": torch.randn(3, 6)}
    program = rc.compile(model, example)
    assert_matches_eager(program, program.step(example), model, [example])
    assert not list(tmp_path.iterdir())


def test_a_changed_model_never_gets_the_kernels_of_the_old_one():
    class Scaled(nn.Module):
        factor = 2.0

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.arange(6.0))

        def forward(self, x):
            return (x * self.weight * self.factor).sin().mean()

    model, example = Scaled(), {"x": torch.randn(3, 6)}
    for Scaled.factor in (2.0, 2.001):
        program = rc.compile(model, example)
        assert_matches_eager(program, program.step(example), model, [example])


@pytest.mark.parametrize("target", ["cpu", "triton", "cuda"])
def test_names_reach_no_targets_code(target):
    name = 'a*/ "\'\'\'"""\nplanted()\\\r\u2028planted() {{ 7 * 191 }}'

    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name: nn.Sequential(nn.Linear(6, 6), nn.SiLU())})

        def forward(self, **batch):
            return self.parts[name](batch[name]).mean()

    Named.__name__ = Named.__qualname__ = name
    for file, text in (
        plan(Named(), {name: torch.randn(3, 6)}, mesh=rc.Mesh(2), target=target).source().items()
    ):
        if file.endswith(".py"):
            assert "planted" not in {
                node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)
            }
        else:
            assert "planted(" not in file + text


class Skipping(Regressor):
    def __init__(self, chance):
        super().__init__()
        self.chance = chance

    def forward(self, x, y):
        skipped = torch.rand([]) < self.chance
        return super().forward(x if skipped else x * torch.arange(3).sum().item(), y)


def test_a_branch_on_a_constant_is_followed_and_one_on_chance_is_drawn_each_step():
    model, batch = Skipping(0.0), feature_batch(3)
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])
    program = rc.compile(model := Skipping(0.5), batch)
    torch.manual_seed(0)
    ours = {round(program.step(batch).global_mean().item(), 4) for _ in range(20)}
    assert ours == {round(model(**batch).item(), 4) for _ in range(20)} and len(ours) == 2
