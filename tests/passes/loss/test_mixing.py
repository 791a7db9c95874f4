"""Losses whose samples affect each other equal those of one process, on any mesh and over micro-batches."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional as F

import ruda_compile as rc
from examples import embeddings
from ruda_compile.errors import BatchError
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.ops.step_samples import among_step, sum_over_ranks
from ruda_compile.testing import assert_same_meaning, calls, step_after
from tests.eager import assert_matches_eager, assert_same_gradients, eager_step


def ranking(first, second):
    scores = first @ second.T * 5
    return F.cross_entropy(scores, torch.arange(scores.shape[0]))


def simclr(first, second):
    both, count = torch.cat([first, second]), first.shape[0]
    scores = (both @ both.T).masked_fill(torch.eye(2 * count, dtype=torch.bool), -torch.inf)
    return F.cross_entropy(scores, torch.cat([torch.arange(count) + count, torch.arange(count)]))


def barlow_twins(first, second):
    first, second = ((own - own.mean(0)) / own.std(0) for own in (first, second))
    return (first.T @ second / first.shape[0] - torch.eye(8)).square().sum()


def siglip(first, second):
    signs = 2 * torch.eye(first.shape[0]) - 1
    return -F.logsigmoid(signs * (first @ second.T)).sum() / first.shape[0]


LOSSES = {
    "ranking": ranking,
    "symmetric": lambda first, second: ranking(first, second) + ranking(second, first),
    "simclr": simclr,
    "barlow twins": barlow_twins,
    "siglip": siglip,
    "hardest negative": lambda first, second: (first @ second.roll(1, 0).T).amax(1).mean(),
    "beside a plain term": lambda first, second: ranking(first, second) + (first - second).square().mean(),
    "times a plain term": lambda first, second: ranking(first, second) * (first - second).square().mean(),
}


class Embedder(nn.Module):
    def __init__(self, loss=ranking, head=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=40, initializer_range=0.3, **sizes)
        self.body, self.head, self.loss_of = transformers.LlamaModel(config), head(), loss

    def forward(self, input_ids, labels):
        states = self.body(input_ids, use_cache=False).last_hidden_state
        pooled = self.head(rc.pool(states, labels >= 0, "mean")[0])
        return self.loss_of(*(F.normalize(half) for half in pooled.chunk(2, 1)))


def with_batch_norm():
    # BatchNorm cancels a scale or a bias just before it, whose gradient would be all rounding.
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 16))


def texts(rows, length=5):
    tokens = torch.randint(1, 40, (rows, length), generator=torch.Generator().manual_seed(rows + length))
    return {"input_ids": tokens, "labels": tokens}


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[3], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def images(rows):
    generator = torch.Generator().manual_seed(rows)
    return {
        "pixel_values": torch.randn(rows, 3, 16, 16, generator=generator),
        "labels": torch.arange(rows) % 2,
    }


def assert_exact(model, mesh, shares, **options):
    """With no warning, so the ranks have split the work."""
    batches = [batch for own in shares for batch in own]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The samples cannot be split")
        job = InProcess(model, batches[0], mesh, **options)
        outcome = job.step(shares)
    loss, gradients = eager_step(copy.deepcopy(model), batches)
    torch.testing.assert_close(outcome.loss, loss)
    assert_same_gradients(outcome.gradients, gradients)
    return job.plan.step


def quick_only(first, values):
    return [*values[:first], *(pytest.param(value, marks=pytest.mark.slow) for value in values[first:])]


@pytest.mark.parametrize("name", quick_only(3, list(LOSSES)))
def test_only_the_embeddings_are_gathered_and_micro_batches_stay_apart(name):
    step = assert_exact(Embedder(LOSSES[name]), rc.Mesh(3), [[texts(3, 4), texts(1, 7)], [], [texts(2, 3)]])
    assert (step.gathered, step.common_sizes, step.join) == (["batch"], [], None)


MESHES = [rc.Mesh(2, **{axis: 2}) for axis in ("tensor", "replicas", "context", "pipeline")]


@pytest.mark.parametrize("mesh", quick_only(1, MESHES), ids=repr)
def test_in_batch_negatives_on_each_axis(mesh):
    assert_exact(Embedder(), mesh, [[texts(3, 4)], [], [texts(1, 6), texts(2)], [texts(4)]])


@pytest.mark.parametrize("mesh", quick_only(0, MESHES), ids=repr)
def test_batch_norm_in_blocks_on_each_axis(mesh):
    step = assert_exact(resnet(), mesh, [[images(3)], [], [images(1), images(2)], [images(4)]])
    assert not step.gathered


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [rc.Mesh(2, tensor=2), rc.Mesh(1, tensor=2, pipeline=2)], ids=repr)
def test_batch_norm_before_in_batch_negatives(mesh):
    assert_exact(Embedder(simclr, with_batch_norm), mesh, [[texts(3)], [], [texts(1), texts(2)], [texts(4)]])


@pytest.mark.parametrize("head", [nn.Identity, with_batch_norm])
def test_the_pass_alone(head):
    model, batch = Embedder(ranking, head), texts(3)
    step = step_after("mixing", model, batch)
    assert len(calls(step, among_step)) == 2
    assert len(calls(step, sum_over_ranks)) == (2 if head is with_batch_norm else 0)
    assert_same_meaning(step, model, batch)


def test_a_loss_that_keeps_samples_apart_is_left_alone():
    step = step_after("loss", Embedder(F.mse_loss), texts(3))
    assert not (step.gathered or step.join or step.sum_lengths)


class Pooled(nn.Module):
    """Its blocks see only a statistic of the samples."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(3, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, pixel_values, labels):
        state = self.first(pixel_values.mean((2, 3))).mean(0)
        for block in self.blocks:
            state = block(state)
        return state.square().sum()


def test_a_statistic_that_goes_through_blocks():
    assert_exact(Pooled(), rc.Mesh(2), [[images(3)], [images(1), images(2)]])


def test_by_round_the_negatives_are_those_that_run_at_the_same_time():
    model, shares = Embedder(), [[texts(3), texts(1)], [texts(2), texts(4)]]
    outcome = InProcess(model, texts(2), rc.Mesh(2), statistics="round").step(shares)
    rounds = [eager_step(model, list(batches))[0] for batches in zip(*shares, strict=True)]
    torch.testing.assert_close(outcome.loss, sum(rounds) / 2)


def test_a_gradient_formula_that_fixes_the_number_of_samples_runs_unsplit():
    model = Embedder(lambda first, second: first.var(0, correction=0.5).sum())
    job, shares = InProcess(model, texts(2), rc.Mesh(2)), [texts(2), texts(3)]
    with pytest.warns(UserWarning, match="number of samples"):
        outcome = job.step(shares)
    assert_same_gradients(outcome.gradients, eager_step(model, shares)[1])


def test_a_rank_may_have_fewer_samples_than_the_negatives_that_are_chosen():
    model = Embedder(lambda first, second: (first @ second.T).topk(3).values.mean())
    job, shares = InProcess(model, texts(4), rc.Mesh(2)), [texts(4), texts(1)]
    with pytest.warns(UserWarning, match="does not run alone"):
        outcome = job.step(shares)
    assert_same_gradients(outcome.gradients, eager_step(model, shares)[1])


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: x / x.std(),
        lambda x: x * sum(torch.var_mean(x, 0, correction=0)),
    ],
)
def test_variances(scale):
    model = Embedder(lambda first, second: (scale(first) @ torch.eye(8) * second).mean())
    assert_exact(model, rc.Mesh(2), [[texts(1)], [texts(3), texts(2)]])


class WithNegatives(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), norm(4), nn.Linear(4, 4))

    def forward(self, x, negatives):
        return (self.layers(x) @ negatives.T).logsumexp(1).mean()


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_rows_of_their_own_are_gathered_but_one_table_on_all_ranks_is_ambiguous(norm):
    model, (x, negatives) = WithNegatives(norm), torch.randn(2, 9, 4)
    first, second = {"x": x[:2], "negatives": negatives[:5]}, {"x": x[2:5], "negatives": negatives[5:]}
    assert_exact(model, rc.Mesh(2), [[first], [second]])
    with pytest.raises(BatchError, match="negatives is the same in every micro-batch"):
        InProcess(model, first, rc.Mesh(1)).step([[first, first | {"x": x[2:5]}]])


def test_micro_batches_that_cannot_be_joined_are_refused_with_the_cause():
    job = InProcess(Embedder(ranking, with_batch_norm), texts(3), rc.Mesh(1))
    with pytest.raises(BatchError, match=r"run as one, since .*head\.1 .*input_ids is \[4\].* and \[6\]"):
        job.step([[texts(2, 4), texts(2, 6)]])


def steps_on_ranks(make_model, make_batch):
    model = make_model()
    program, rank = rc.compile(model, make_batch(3)), dist.get_rank()
    for shares in ([[], [make_batch(1), make_batch(4)]], [[make_batch(3), make_batch(2)], [make_batch(4)]]):
        program.zero_grad()
        assert_matches_eager(program, program.step(shares[rank]), model, shares[0] + shares[1])
    program.zero_grad()
    (loss := program(shares[rank][:1])).loss.backward()
    assert_matches_eager(program, loss, model, [own[0] for own in shares])
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(program.get_buffer(name), buffer)


@pytest.mark.slow
def test_in_batch_negatives_on_real_ranks(ranks):
    ranks.run(2, steps_on_ranks, Embedder, texts)


def test_batch_norm_and_its_running_statistics_on_real_ranks(ranks):
    ranks.run(2, steps_on_ranks, resnet, images)


class Queue(nn.Module):
    """Keeps the latest keys as negatives, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(6, 8))

    def forward(self, first, second):
        scores = torch.cat([(first * second).sum(1, keepdim=True), first @ self.keys.clone().T], 1)
        self.keys.copy_(torch.cat([second.detach(), self.keys])[:6])
        return -scores.log_softmax(1)[:, 0].mean()


def with_a_queue():
    torch.manual_seed(0)
    return Embedder(Queue())


@pytest.mark.slow
def test_a_buffer_that_collects_samples_on_real_ranks(ranks):
    ranks.run(2, steps_on_ranks, with_a_queue, texts)


def example_losses(eager):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return list(embeddings.losses(name, 4, *(() if eager else (dist.get_rank(), 2)), eager=eager))


@pytest.mark.slow
def test_the_example_has_the_losses_of_one_process(ranks):
    expected = example_losses(eager=True)
    assert expected[-1] < 0.9 * expected[0]
    assert ranks.run(2, example_losses, False)[0] == pytest.approx(expected, abs=1e-4)
