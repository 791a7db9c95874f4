"""Where tensors live and when the host waits, with a GPU's separate memory emulated on the CPU."""

import re

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.distributed.transport import Collectives
from ruda_compile.errors import BudgetError
from tests.eager import assert_matches_eager
from tests.kernels.gpu.pretend_device import GPU, PlacementError, pretend_gpu
from tests.models import Regressor, causal_model, feature_batch, token_batch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="test_steps.py uses the GPU itself")


def test_the_emulation_finds_a_tensor_in_the_wrong_place_and_a_wait():
    with pretend_gpu() as gpu:
        program = rc.compile(Regressor(), feature_batch(3))
        assert {shard.device for shard in program.parameters()} == {GPU}
        gpu.waits.clear()
        program.full_state_dict()
        assert len(gpu.waits) >= len(list(program.parameters()))
        with pytest.raises(PlacementError, match="on the host"):
            program._shards.kernels.rescale(torch.zeros(1), torch.ones(()))


def waits_of_a_window(kind):
    rank, model = dist.get_rank(), causal_model(kind)
    batches = [token_batch(2 + at % 2, 7, at, [None, "right"][at % 2]) for at in range(4)]
    with pretend_gpu() as gpu:
        program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(expert=1 if kind == "llama" else 2))
        groups = program._shards.ranks.groups
        groups.update(
            {name: Collectives(own.group, own.kernels) for name, own in groups.items() if own.size > 1}
        )
        optimizer = rc.AdamW(program, lr=0.0, max_grad_norm=1.0)
        gpu.waits.clear()
        loss = program.step(batches[rank::2])
        program.clip_grad_norm_(1e9)
        optimizer.step()
        waits = list(gpu.waits)
        assert_matches_eager(program, loss, model, batches)
    return waits


@pytest.mark.parametrize(("kind", "expert_layers"), [("llama", 0), ("qwen3_moe", 2)])
def test_a_step_waits_only_for_the_counts_of_an_expert_layer(ranks, kind, expert_layers):
    for waits in ranks.run(2, waits_of_a_window, kind):
        assert len(waits) == 2 * expert_layers, waits
        assert all("all_to_all.py" in line for line in waits)


def on_the_other_axes(mesh):
    model, batches = causal_model("llama"), [token_batch(2, 7, at, [None, "right"][at]) for at in range(2)]
    with pretend_gpu():
        program = rc.compile(model, token_batch(2, 8), mesh=mesh)
        assert_matches_eager(program, program.step(batches[dist.get_rank()]), model, batches)
        rc.AdamW(program).step()
        program.generate(batches[0]["input_ids"], max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "replicas", "context", "pipeline"])
def test_every_axis_keeps_its_tensors_in_their_places(ranks, axis):
    ranks.run(2, on_the_other_axes, rc.Mesh(**{axis: 2}))


@pytest.mark.slow
def test_as_a_last_resort_activations_and_moments_lie_on_the_host(tmp_path):
    model, batch = causal_model("llama", num_hidden_layers=3), token_batch(2, 8)
    theirs = torch.optim.AdamW(model.parameters(), eps=1e-4)
    with pretend_gpu():
        with pytest.raises(BudgetError) as refusal:
            rc.compile(model, batch, memory_budget=1).step(batch)
        smallest = int(re.search(r"would do is (\d+)", str(refusal.value))[1])
        for step in range(2):
            program = rc.compile(model, batch, memory_budget=smallest + 1000)
            ours = rc.AdamW(program, eps=1e-4)
            if step:
                program.load(tmp_path, ours)
            assert_matches_eager(program, program.step(batch), model, [batch])
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            assert all(own["exp_avg"].to_local().is_cpu for own in ours.state.values())
            assert "to_host" in "".join(program.source().values())
            program.save(tmp_path, ours)
        torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)


def train_store_and_generate(folder):
    rank, model = dist.get_rank(), causal_model("llama")
    batches = [token_batch(2, 8, at) for at in range(2)]
    with pretend_gpu():
        first, second = (rc.compile(model, batches[rank]) for _ in range(2))
        optimizer = rc.AdamW(first, lr=0.01)
        first(batches[rank]).mean().backward()
        optimizer.step()
        first.save(folder / "run", optimizer)
        second.load(folder / "run", rc.AdamW(second))
        second.save_pretrained(folder / "model")
        trained = type(model).from_pretrained(folder / "model")
        torch.testing.assert_close(first.full_state_dict(), dict(trained.state_dict()), rtol=0, atol=0)
        assert_matches_eager(second, second.step(batches[rank]), trained, batches)
        prompt = {key: batches[rank][key] for key in ("input_ids", "attention_mask")}
        tokens = second.eval().generate(**prompt, max_new_tokens=3)
        assert torch.equal(tokens, trained.generate(**prompt, max_new_tokens=3))


def test_training_storage_and_generation_keep_each_tensor_on_its_side(ranks, tmp_path):
    ranks.run(2, train_store_and_generate, tmp_path)
