"""Layers that keep rows apart are exact over micro-batches. Those that mix them are found, and exact too."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from tests.eager import assert_matches_eager, assert_same_gradients, eager_step


class Around(nn.Module):
    """`code(layer, hidden, tokens)` gives new hidden states, [rows, length, 6]."""

    def __init__(self, make_layer, code):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layer, self.code = nn.Linear(6, 6), make_layer(), code

    def forward(self, x, tokens):
        hidden = self.code(self.layer, self.first(x), tokens)
        return F.cross_entropy(hidden.flatten(0, 1), tokens.flatten())


def batch(rows):
    generator = torch.Generator().manual_seed(rows)
    return {
        "x": torch.randn(rows, 4, 6, generator=generator),
        "tokens": torch.randint(6, (rows, 4), generator=generator),
    }


def transformer():
    return nn.Transformer(6, 2, 1, 1, 8, dropout=0.0, batch_first=True)


def translate(layer, h, tokens):
    causal = nn.Transformer.generate_square_subsequent_mask(h.shape[1])
    padding = (tokens > 3) & (torch.arange(h.shape[1]) > 0)
    return layer(h, h.tanh(), tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)


def by_head(repeat):
    def code(layer, h, tokens):
        heads = h.unflatten(2, (2, 3)).transpose(1, 2).flatten(0, 1)
        return (heads * repeat(tokens)[..., None]).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)

    return code


def in_channels(layer, h, tokens):
    return layer(h.mT).mT


def time_first(layer, h, tokens):
    h = h.transpose(0, 1)
    return layer(h, h, h, need_weights=False)[0].transpose(0, 1)


def own(forward=torch.mul, for_rows=lambda g, h, w: g * w, for_weight=lambda g, h, w: (g * h).sum((0, 1))):
    """Scales the features, with a backward written by hand."""

    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, weight):
            ctx.save_for_backward(h, weight)
            return forward(h, weight)

        @staticmethod
        def backward(ctx, gradient):
            return for_rows(gradient, *ctx.saved_tensors), for_weight(gradient, *ctx.saved_tensors)

    return lambda layer, h, tokens: Scaling.apply(h, layer.bias)


def linear():
    return nn.Linear(6, 6)


def diagonal(g, h, w):
    return (g.flatten(0, 1).T @ h.flatten(0, 1) * torch.eye(6)).sum(0).float() / 2 + g.sum(0).sum(0) * w


def token_numbers(h):
    return torch.arange(h.shape[0] * h.shape[1])


def without_the_first_tokens(layer, h, tokens):
    flat = h.flatten(0, 1).clone()
    flat[:2] = 0
    return flat.view_as(h)


def numbers(h):
    return torch.arange(h.shape[0])


def starts(h):
    return numbers(h) * h.shape[1]


def partner(tokens):
    return tokens[:, 0] % 2


def flat(h):
    return h.flatten(0, 1)


def times(pick):
    """`pick(h, tokens)` gives [rows, 6]."""
    return lambda _, h, tokens: h * pick(h, tokens)[:, None]


def overwrite(columns):
    def code(layer, h, tokens):
        out = h.clone()
        out[..., columns] = h[..., columns].tanh()
        return out

    return code


APART = {
    "a write to some columns": (nn.Identity, overwrite(slice(1, 6, 3))),
    "a write to no column": (nn.Identity, overwrite(slice(2, 0, 3))),
    "positions from token numbers": (
        nn.Identity,
        lambda _, h, tokens: h * (token_numbers(h) % h.shape[1]).view(h.shape[0], -1, 1),
    ),
    "a table for each row": (
        linear,
        lambda layer, h, tokens: h + layer.bias.repeat(h.shape[0]).view(-1, 1, 6),
    ),
    "an autograd function": (linear, own()),
    "one that clips each gradient": (linear, own(for_rows=lambda g, h, w: g.clamp(-0.01, 0.01))),
    "one that norms each sample's gradient": (linear, own(for_rows=lambda g, h, w: F.normalize(g, dim=2))),
    "one with a product over rows": (linear, own(for_weight=diagonal)),
    "nn.Transformer": (transformer, translate),
    "attention with the length first": (lambda: nn.MultiheadAttention(6, 2), time_first),
    "a group norm on a transposed input": (lambda: nn.GroupNorm(2, 6), in_channels),
    # Without the tanh, the norm would cancel the first bias, whose gradient would be rounding noise.
    "an instance norm": (lambda: nn.Sequential(nn.Tanh(), nn.InstanceNorm1d(6, affine=True)), in_channels),
    "heads merged with rows": (nn.Identity, by_head(lambda tokens: tokens.repeat_interleave(2, 0))),
    "two passes joined": (nn.Tanh, lambda layer, h, tokens: sum(layer(torch.cat([h, h * 2])).chunk(2))),
    "two passes interleaved": (
        nn.Tanh,
        lambda layer, h, tokens: layer(torch.stack([h, h * 2], 1).flatten(0, 1))[1::2],
    ),
    "a token of each row": (
        nn.Identity,
        lambda layer, h, tokens: h * h[torch.arange(h.shape[0]), tokens[:, 0] % 4, None],
    ),
    "a token by its flat offset": (nn.Identity, times(lambda h, t: flat(h)[starts(h) + t[:, 0] % 4])),
    "the last token by index_select": (
        nn.Identity,
        times(lambda h, t: flat(h).index_select(0, starts(h) + h.shape[1] - 1)),
    ),
    "entries by take": (nn.Identity, times(lambda h, t: h.take(starts(h)[:, None] * 6 + torch.arange(6)))),
    "an entry of each token, length first": (
        nn.Identity,
        lambda _, h, t: (
            h
            * flat(h.transpose(0, 1))[token_numbers(h), t.T.flatten()].view(-1, t.shape[0], 1).transpose(0, 1)
        ),
    ),
    "each token's row": (nn.Identity, lambda _, h, t: h * h[:, 0][token_numbers(h) // h.shape[1]].view_as(h)),
    "a write to a token of each row": (
        nn.Identity,
        lambda _, h, t: h.index_put((numbers(h), t[:, 0] % 4), h[:, 0].tanh()),
    ),
    "an addition at flat offsets": (
        nn.Identity,
        lambda _, h, t: h + torch.zeros_like(flat(h)).index_add(0, starts(h) + 1, h[:, 0]).view_as(h),
    ),
    "a table that is the same for all rows": (
        nn.Identity,
        times(lambda h, t: torch.ones_like(h)[numbers(h), t[:, 0] % 4]),
    ),
    "a set of tokens": (nn.Identity, lambda _, h, tokens: h * torch.isin(tokens, torch.arange(3))[..., None]),
}

MIXING = [
    ("another sample", lambda _, h, t: h[partner(t)]),
    ("another sample", lambda _, h, t: h[torch.arange(h.shape[0] - 1, -1, -1)]),
    ("another sample", lambda _, h, t: h[numbers(h) - 1]),
    ("another sample", lambda _, h, t: h[numbers(h) // 2 * 2]),
    ("another sample", lambda _, h, t: h[numbers(h) + partner(t)]),
    ("another sample", lambda _, h, t: h[torch.zeros_like(t[:, 0])]),
    ("another sample", lambda _, h, t: h.index_select(0, partner(t))),
    ("another sample", lambda _, h, t: h.gather(0, partner(t)[:, None, None].expand_as(h))),
    ("another sample", lambda _, h, t: h * h[:, 0].gather(1, t[None, :, 0]).T[..., None]),
    ("another sample", lambda _, h, t: h * h.take(t)[..., None]),
    ("another sample", lambda _, h, t: F.embedding(t, flat(h))),
    ("another sample", lambda _, h, t: h * flat(h)[numbers(h), None]),
    ("another sample", lambda _, h, t: h * flat(h)[numbers(h) * 4, None]),
    ("another sample", lambda _, h, t: h * flat(h.transpose(0, 1))[starts(h), None]),
    ("another sample", lambda _, h, t: torch.zeros_like(h).index_add(0, partner(t), h)),
    ("another sample", lambda _, h, t: torch.zeros_like(h).index_put((partner(t),), h, accumulate=True)),
    ("another sample", lambda _, h, t: h.scatter(0, partner(t)[:, None, None].expand_as(h), h * 2)),
    ("another sample", lambda _, h, t: h.index_fill(2, t[:, 0], 0)),
    ("place on this rank", lambda _, h, t: h * h[numbers(h), numbers(h) % 4, None]),
    ("place on this rank", lambda _, h, tokens: h * torch.arange(h.shape[0])[:, None, None]),
    ("place on this rank", lambda _, h, tokens: h + torch.eye(6)[torch.arange(h.shape[0]) % 6, None]),
    ("batch size", lambda _, h, tokens: h * torch.full_like(h, h.shape[0])),
    ("place on this rank", lambda _, h, tokens: h * token_numbers(h).view(h.shape[0], -1, 1)),
    ("place on this rank", lambda _, h, tokens: h * torch.eye(h.shape[0], 6)[:, None]),
    ("place on this rank", lambda layer, h, tokens: h * layer.weight.repeat(400, 1)[: h.shape[0], None]),
    (
        "deals each sample's",
        lambda layer, h, tokens: h + layer.bias.repeat(h.shape[0]).view(6, -1).T[:, None],
    ),
    ("some samples", without_the_first_tokens),
    ("batch size", lambda _, h, tokens: torch.add(h, h, alpha=h.shape[0])),
    ("batch size", lambda _, h, tokens: h.roll(h.shape[0], 2)),
    ("across samples", lambda _, h, tokens: h.renorm(2, 2, 0.5)),
    (
        "across samples",
        lambda _, h, tokens: h * torch.searchsorted(tokens[:, 0], tokens[:, 1])[:, None, None],
    ),
    ("back into its samples", lambda _, h, tokens: h * h.shape[0] ** -0.5),
    ("lines up entries", lambda _, h, tokens: h.transpose(0, 1).flatten(0, 1)[None]),
    ("lines up entries", by_head(lambda tokens: tokens.repeat(2, 1))),
    ("deals each sample's", lambda _, h, tokens: h.reshape(h.shape[1], -1, 6).transpose(0, 1)),
    ("deals each sample's", lambda _, h, tokens: h.repeat(2, 1, 1).unflatten(0, (-1, 2)).prod(1)),
    ("deals each sample's", lambda _, h, tokens: torch.cat([h, h * 2])[::2]),
    ("deals each sample's", lambda _, h, tokens: torch.stack([h, h * 2], 1).flatten(0, 1).chunk(2)[0]),
    (
        "across samples",
        lambda _, h, tokens: F.conv1d(h.permute(1, 2, 0), torch.eye(6, 18).view(6, 6, 3), padding=1).mT,
    ),
    ("across samples", lambda _, h, tokens: F.avg_pool1d(h.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1)),
    ("across samples", lambda _, h, tokens: F.layer_norm(h, h.shape)),
    ("across samples", lambda _, h, tokens: F.pad(h, (0, 0, 0, 0, 1, -1))),
    ("across samples", lambda _, h, tokens: h * h[..., 0].tril()[..., None]),
    (
        "across samples",
        lambda _, h, tokens: F.scaled_dot_product_attention(*[h.transpose(0, 1)[None]] * 3)[0],
    ),
    ("all the others", lambda _, h, tokens: h * torch.isin(tokens, tokens[:, 0])[..., None]),
    ("how often", lambda _, h, tokens: h + F.embedding(tokens, torch.eye(6), scale_grad_by_freq=True)),
]

UNSPLIT = [
    ("back into its samples", own(forward=lambda h, w: h / h.abs().max())),
    ("across samples", own(forward=lambda h, w: h.flip(0))),
    ("back into its samples", own(for_rows=lambda g, h, w: g / g.norm())),
    ("batch size", own(for_rows=lambda g, h, w: g / g.shape[0])),
    ("batch size", own(for_rows=lambda g, h, w: g / len(g))),
    ("not their sum", own(for_weight=lambda g, h, w: g.mean((0, 1)))),
    ("not their sum", own(for_weight=lambda g, h, w: g.sum((0, 1)).clamp(-1, 1))),
    ("not their sum", own(for_weight=lambda g, h, w: g.sum((0, 1)) + w)),
    ("batch size", own(for_weight=lambda g, h, w: g.sum((0, 1)) * h.numel() ** -0.5)),
]


@pytest.mark.parametrize("name", APART)
def test_micro_batches_match_the_whole(name):
    model, window = Around(*APART[name]), [batch(1), batch(4), batch(2)]
    program = rc.compile(model, batch(3))
    assert_matches_eager(program, program.step(window), model, window)
    assert not any(name in program.source()["program.py"] for name in ("step_batch", "sum_over_ranks"))


def assert_exact_on_three_ranks(model):
    shares = [[batch(2), batch(3)], [], [batch(2)]]
    outcome = InProcess(model, batch(3), rc.Mesh(3)).step(shares)
    loss, gradients = eager_step(model, [*shares[0], *shares[2]])
    torch.testing.assert_close(outcome.loss, loss)
    assert_same_gradients(outcome.gradients, gradients)


@pytest.mark.parametrize(("cause", "code"), MIXING, ids=[cause for cause, _ in MIXING])
def test_mixing_is_exact(cause, code):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The samples cannot be split")
        assert_exact_on_three_ranks(Around(linear, code))


@pytest.mark.parametrize(("cause", "code"), UNSPLIT, ids=[cause for cause, _ in UNSPLIT])
def test_an_autograd_function_that_mixes_runs_unsplit_and_says_why(cause, code):
    with pytest.warns(UserWarning, match=rf"test_sample_mixing\.py:\d+ .*{cause}"):
        assert_exact_on_three_ranks(Around(linear, code))


def test_a_sparse_embedding_gets_a_dense_gradient():
    model = Around(lambda: nn.Embedding(6, 6, sparse=True), lambda layer, h, tokens: h + layer(tokens))
    program = rc.compile(model, batch(3))
    model.layer.sparse = False
    assert_matches_eager(program, program.step(batch(2)), model, [batch(2)])


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, h):
        centred = h - self.centre.clone()
        self.centre.lerp_(h.detach().mean((0, 1)), 0.1)
        return centred


def test_a_running_mean_that_the_loss_reads_is_that_of_the_whole_step():
    model, window = Around(Centring, lambda layer, h, tokens: layer(h)), [batch(1), batch(4)]
    program = rc.compile(model, batch(3))
    for _ in range(2):
        program.zero_grad()
        assert_matches_eager(program, program.step(window), model, window)
    torch.testing.assert_close(program.get_buffer("layer.centre"), model.layer.centre)


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, h):
        self.steps += 1
        return self.linear(h) * self.steps


def steps_with_a_counter():
    model = Around(Warming, lambda layer, h, tokens: layer(h))
    program = rc.compile(model, batch(3))
    for windows in ([[], [batch(1), batch(2)]], [[batch(4), batch(2)], [batch(3)]]):
        program.zero_grad()
        assert_matches_eager(program, program.step(windows[dist.get_rank()]), model, windows[0] + windows[1])
    return float(program.get_buffer("layer.steps"))


def test_a_buffer_that_the_loss_reads_changes_once_a_window_on_every_rank(ranks):
    assert ranks.run(2, steps_with_a_counter) == [2, 2]


@pytest.mark.filterwarnings("error")
def test_an_entry_with_a_value_for_each_position_has_no_samples():
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(9, 4), nn.Linear(4, 4)

        def forward(self, x, positions):
            return self.layer(x + self.table(positions)).square().mean()

    model, batch = Positioned(), {"x": torch.randn(3, 5, 4), "positions": torch.arange(2, 7)}
    ours = InProcess(model, batch, rc.Mesh(2)).step([batch | {"x": own} for own in batch["x"].split(2)])
    assert compare(ours, eager_outcome(model, batch)).matches()
