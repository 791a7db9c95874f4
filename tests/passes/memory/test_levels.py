import pytest
import torch

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.specs import is_tensor, spec_of
from ruda_compile.program import api
from ruda_compile.runtime import coordinator
from ruda_compile.testing import assert_same_meaning, calls
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch

slow = pytest.mark.slow
WIDE = {"intermediate_size": 512, "num_hidden_layers": 8, "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=slow) for kind in ("gpt2", "qwen3_moe", "deepseek_v3"))]
)
def test_pieces_and_offloading_keep_the_answer(kind):
    model, batch = causal_model(kind), token_batch(2, 11, padding="right")
    planned = plan(model, batch, mesh=rc.Mesh(1))
    step = planned.at_level(7).step_after("offload")
    assert len(calls(step, ops.matmul)) > 3 * len(calls(planned.step, ops.matmul))
    assert len(calls(step, ops.to_host)) == len(calls(step, ops.from_host)) > 0
    assert_same_meaning(step, model, batch)


@slow
def test_each_last_resort_saves_memory():
    planned = plan(causal_model("llama", **WIDE), token_batch(1, 4096), mesh=rc.Mesh(1), target="triton")
    whole, pieces, offloaded, last = (
        planned.at_level(level).report().bytes_at_peak for level in range(5, len(LEVELS))
    )
    assert pieces["activations"] < 0.4 * whole["activations"]
    assert offloaded["activations"] < 0.8 * pieces["activations"]
    assert last["optimizer"] < 0.1 * offloaded["optimizer"]


@slow
@pytest.mark.parametrize("mesh", [rc.Mesh(1, context=2, pipeline=2), rc.Mesh(2, tensor=2)], ids=["cp", "dt"])
def test_pieces_compose_with_the_mesh(mesh, monkeypatch):
    model, batch = causal_model("llama"), token_batch(1, 21)
    monkeypatch.setattr(coordinator, "fit_budget", lambda *_: (7, 0, 1))
    outcome = InProcess(model, batch, mesh).step([batch] * 4, memory_budget=1)
    assert compare(outcome, eager_outcome(model, batch)).matches()


@pytest.mark.parametrize(
    "axes",
    [{}, pytest.param({"tensor": 2}, marks=slow), pytest.param({"pipeline": 2, "context": 2}, marks=slow)],
)
def test_checkpointed_experts_get_their_tokens_again_even_on_a_rank_that_only_serves(axes):
    model, batch, mesh = causal_model("qwen3_moe"), token_batch(2, 9), rc.Mesh(1, 2, **axes)
    model.gradient_checkpointing_enable()
    job = InProcess(model, batch, mesh)
    (layer, *_) = {node.graph for node in calls(job.plan.step, ops.all_to_all_counts)}
    kept = [spec_of(node).shape for node in layer.output_node().args[0][-1].args if is_tensor(node)]
    assert {str(shape[0]) for shape in kept if shape[1:] == (model.config.hidden_size,)} == {"tokens"}
    assert compare(job.step([batch] + [[]] * (mesh.ranks - 1)), eager_outcome(model, batch)).matches()


def test_with_no_flags_a_step_fits_its_device_and_a_small_one_saves_nothing(monkeypatch):
    model, long, short = causal_model("llama", **WIDE), token_batch(1, 700), token_batch(1, 8)
    planned = plan(model, long, mesh=rc.Mesh(1))
    room = planned.at_level(6).memory.peak(planned.sizes, accumulating=True)
    cluster = api.this_cluster(torch.device("cpu"), 1)
    monkeypatch.setattr(api, "this_cluster", lambda *_: type(cluster)(memory=room, usable_share=1))
    program = rc.compile(model, short)
    for batch, level in ((long, 6), (short, 0)):
        assert_matches_eager(program, program.step(batch), model, [batch])
        assert program._coordinator.level == level
        program.zero_grad()
