from functools import partial

import pytest
import torch
import transformers
from torch import nn

import ruda_compile as rc
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import BatchError
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.passes.memory import query_chunks
from ruda_compile.testing import assert_same_meaning, step_after
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager
from tests.kernels.gpu.pretend_device import pretend_gpu
from tests.models import VOCABULARY, causal_model, token_batch
from tests.passes.support import run

slow = pytest.mark.slow


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in (("CPU_ENTRIES", 1), ("GPU_ENTRIES", 1), ("FEWEST_QUERIES", 3)):
        monkeypatch.setattr(query_chunks, name, value)


def t5(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config).train()


class Pairs(nn.Module):
    """Sums `mix(scores, values, model)`, so the loss is linear in the values' weight."""

    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.key, self.value = (nn.Linear(4, 8, bias=False) for _ in range(3))
        self.table, self.mix = nn.Embedding(12, 2), mix

    def forward(self, x):
        layers = self.query, self.key, self.value
        query, key, value = (own(x).unflatten(2, (2, 4)).transpose(1, 2) for own in layers)
        return (self.mix(query @ key.mT, value, self) * query.detach()).sum((1, 2, 3)).mean()


def sequences(length):
    return {"x": torch.randn(3, length, 4, generator=torch.Generator().manual_seed(length))}


def learned_bias(scores, value, model):
    positions = torch.arange(scores.shape[3])
    bias = model.table((positions[:, None] - positions).abs()).permute(2, 0, 1)
    return (scores + bias).softmax(3) @ value


def normalised_both_ways(scores, value, _):
    weights = scores.softmax(3)
    return weights / weights.sum(2, keepdim=True) @ value


def shifted(scores, value, _):
    """As Transformer-XL has it."""
    length = scores.shape[3]
    by_distance = torch.cat([scores, -scores], 3).view(-1, 2, 2 * length, length)
    return by_distance[:, :, 1:].reshape(-1, 2, length, 2 * length - 1)[..., :length].softmax(3) @ value


def dropped(scores, value, _):
    return nn.functional.dropout(scores.softmax(3), 0.5) @ value


FORMULAS = {
    "a learned bias": learned_bias,
    "no softmax": lambda scores, value, _: scores.sigmoid().tril() @ value,
    "sums down the columns": lambda scores, value, _: scores.tanh().cumsum(2) @ value,
    "a relative shift": shifted,
    "both ways": normalised_both_ways,
}


def squared_values(step):
    lengths = Lengths(step)
    whole = (own for own in step.functions() if own.chunking is None)
    return [node for own in whole for node in own.graph.nodes if lengths.is_squared(node)]


@pytest.mark.parametrize("formula", FORMULAS)
def test_any_formula_runs_in_chunks(formula, small_chunks):
    model, batch = Pairs(FORMULAS[formula]), sequences(11)
    step = step_after("query_chunks", model, batch)
    assert not squared_values(step)
    assert_same_meaning(step, model, batch)


def test_scores_that_meet_their_own_transpose_stay_whole(small_chunks):
    model, batch = Pairs(lambda scores, value, _: (scores * scores.mT).softmax(3) @ value), sequences(11)
    step = step_after("query_chunks", model, batch)
    assert squared_values(step)
    assert_same_meaning(step, model, batch)


def test_the_pixels_of_an_image_are_no_pairs():
    class Pixels(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).sigmoid().square().mean()

    step = step_after("query_chunks", Pixels(3, 5, 1), {"x": torch.randn(2, 3, 9, 11)})
    assert not any(own.chunking for own in step.functions())


@pytest.mark.parametrize(
    "mesh", [rc.Mesh(1), rc.Mesh(1, context=2), rc.Mesh(1, context=3)], ids=["alone", "heads", "queries"]
)
def test_the_backward_drops_what_the_forward_dropped(mesh, small_chunks):
    model, batch = Pairs(dropped), sequences(11)
    job = InProcess(model, batch, mesh)
    assert not squared_values(job.plan.step)
    outcome = job.step([batch, *[[]] * (mesh.ranks - 1)])
    from_gradient = (outcome.gradients["value.weight"] * model.value.weight).sum()
    torch.testing.assert_close(from_gradient, outcome.loss.float(), rtol=1e-4, atol=0)


def test_chunks_draw_what_the_whole_would(small_chunks):
    model, batch, losses = Pairs(dropped), sequences(11), []
    for name in ("autodiff", "query_chunks"):
        step = step_after(name, model, batch)
        torch.manual_seed(1)
        losses.append(run(step, model, batch)[1])
    torch.testing.assert_close(*losses)


def test_an_index_out_of_range_in_one_chunk_is_reported(small_chunks):
    def by_scores(scores, value, model):
        return model.table(scores.abs().long()).sum(4) @ value

    batch = sequences(11)
    job = InProcess(Pairs(by_scores), batch, rc.Mesh(1))
    assert not squared_values(job.plan.step)
    job.step([batch])
    batch["x"][1, 7] *= 100
    with pytest.raises(BatchError, match="outside 0 to 11"):
        job.step([batch])


@slow
def test_a_position_bias_is_made_in_each_block_and_memory_is_linear():
    model = t5(dropout=0.1)
    planned = plan(model, token_batch(1, 9), mesh=rc.Mesh(1, context=2), target="cpu")
    assert not squared_values(planned.step)
    short, long = (
        planned.memory.fullest({**planned.sizes, "length": length}, False)[-1] for length in (2**15, 2**16)
    )
    assert 1.9 * short < long < 2.01 * short


def test_each_block_makes_its_own_bias_from_its_own_constant(small_chunks):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.out = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, bias):
            return self.out((self.query(x) @ x.mT + bias).softmax(2) @ x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            positions = torch.arange(x.shape[1])
            for number, block in enumerate(self.blocks):
                x = block(x, (positions[:, None] - positions).abs() * torch.tensor([-0.5 * number]))
            return x.square().mean()

    model, batch = Model(), sequences(11)
    step = step_after("query_chunks", model, batch)
    assert any(call.target.backward for call in step.forward.calls()) and not squared_values(step)
    assert_same_meaning(step, model, batch)


def test_the_flops_of_all_chunks_count(small_chunks, monkeypatch):
    in_chunks = plan(Pairs(learned_bias), sequences(12), mesh=rc.Mesh(1), target="cpu").report().flops
    monkeypatch.setattr(query_chunks, "FEWEST_QUERIES", 12)
    assert in_chunks == plan(Pairs(learned_bias), sequences(12), mesh=rc.Mesh(1), target="cpu").report().flops


MODELS = {"t5": t5, "bloom": partial(causal_model, "bloom")}
MESHES = [rc.Mesh(1, tensor=2, context=3), rc.Mesh(1, pipeline=2, context=2, schedule="interleaved")]


@slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("mesh", MESHES, ids=["tensor", "pipeline"])
def test_chunks_are_exact_on_a_mesh(kind, mesh, small_chunks):
    model, batch = MODELS[kind](), token_batch(3, 17, padding="right")
    job = InProcess(model, batch, mesh)
    assert not squared_values(job.plan.step)
    outcome = job.step([batch, *[[]] * (mesh.ranks - 1)])
    assert compare(outcome, eager_outcome(model, batch)).matches()


@slow
def test_the_kernels_run_on_chunks(small_chunks):
    model, batch = Pairs(learned_bias), sequences(11)
    program = rc.compile(model, sequences(5))
    assert_matches_eager(program, program.step(batch), model, [batch])
    assert_as_close_as_eager_bf16(rc.compile(model, batch, precision="bf16"), model, batch)


@slow
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this is for machines without a GPU")
def test_chunks_stay_on_the_device(small_chunks):
    model, batch = Pairs(FORMULAS["no softmax"]), sequences(7)
    with pretend_gpu():
        program = rc.compile(model, batch)
        assert_matches_eager(program, program.step(batch), model, [batch])


@slow
def test_dropout_with_one_key_head_for_each_rank():
    model, mesh = causal_model("llama", attention_dropout=0.1), rc.Mesh(1, tensor=2, context=2)
    assert not squared_values(plan(model, token_batch(2, 9), mesh=mesh, target="triton").step)
