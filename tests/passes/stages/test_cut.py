import pytest
import torch
from torch import nn

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import UnsupportedError
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.testing import assert_same_on_mesh, calls, step_after
from tests.hf.lora_models import adapted
from tests.models import causal_model, feature_batch, token_batch


def stages_of(model, mesh):
    layout = step_after("stages", model, token_batch(2, 8), mesh).layout
    return [bucket.stage for bucket in layout.buckets], [chunk.stage for chunk in layout.chunks]


def test_a_large_head_takes_the_place_of_blocks():
    mesh = rc.Mesh(1, pipeline=2, schedule="1f1b")
    small, large = (
        causal_model("llama", num_hidden_layers=6, vocab_size=size, tie_word_embeddings=False)
        for size in (67, 1300)
    )
    assert stages_of(small, mesh)[0][1:7] == [0, 0, 0, 1, 1, 1]
    assert stages_of(large, mesh)[0][1:7] == [0, 0, 0, 0, 0, 1]


def test_the_cut_is_balanced_for_the_examples_length():
    model = causal_model("llama", num_hidden_layers=6, vocab_size=1300, tie_word_embeddings=False)
    mesh = rc.Mesh(1, pipeline=2, schedule="1f1b")
    short, long = (plan(model, token_batch(1, length), mesh=mesh).step.layout for length in (8, 50_000))
    assert [len(layout.buckets_on(0)) - 1 for layout in (short, long)] == [5, 3]


def test_a_tied_head_returns_to_its_embedding_and_interleaving_visits_stages_twice():
    tied = causal_model("llama", num_hidden_layers=12, tie_word_embeddings=True)
    assert stages_of(tied, rc.Mesh(1, pipeline=3, schedule="1f1b"))[1] == [0, 1, 2, 0]
    assert stages_of(tied, rc.Mesh(1, pipeline=3))[1] == [0, 1, 2, 1, 0]


def test_only_the_residual_crosses_a_cut():
    mesh = rc.Mesh(1, pipeline=2, schedule="1f1b")
    step = step_after(
        "stages",
        causal_model("llama", num_hidden_layers=4, tie_word_embeddings=False),
        token_batch(2, 8),
        mesh,
    )
    ((sent,),), (received,) = (arguments(node)[2] for node in calls(step, ops.send)), calls(step, ops.receive)
    assert received.meta["spec"] == (spec_of(sent),) and spec_of(sent).shape[-1] == 32


def test_interleaving_defers_the_weights_gradients():
    step = step_after("weight_gradients", causal_model("llama"), token_batch(2, 8), rc.Mesh(1, pipeline=2))
    (deferred,) = {call.target for call in step.backward.calls() if call.meta.get("deferred")}
    assert len(calls(deferred, ops.matmul)) == 4


class Tangled(nn.Module):
    """A skip over all stages, a layer that runs twice, and a penalty on every weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, y, backwards=False):
        hidden = skip = self.first(x)
        for layer in self.layers[::-1] if backwards else (*self.layers, self.layers[1]):
            hidden = layer(hidden).tanh()
        penalty = sum(own.square().sum() for own in self.parameters())
        return nn.functional.mse_loss(self.last(hidden * skip), y) + 0.01 * penalty


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_skips_shared_layers_and_penalties_are_exact(schedule):
    assert_same_on_mesh(Tangled(), feature_batch(7), rc.Mesh(2, pipeline=3, schedule=schedule))


def test_a_step_that_reads_the_weights_in_another_order_is_refused_with_its_line():
    job = InProcess(Tangled(), feature_batch(2), rc.Mesh(1, pipeline=4, schedule="1f1b"))
    with pytest.raises(UnsupportedError, match=r"reads them in another \(in layers.\d at .*test_cut.py"):
        job.step([feature_batch(2) | {"backwards": True}, [], [], []])


@pytest.mark.slow
def test_a_balancing_loss_and_lora_are_exact():
    mesh, batch = rc.Mesh(1, 2, pipeline=2), token_batch(6, 7, padding="right")
    assert_same_on_mesh(
        causal_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), batch, mesh
    )
    assert_same_on_mesh(adapted(causal_model("llama"), target_modules=["v_proj"]), batch, mesh)
