"""The report against what real ranks do."""

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.compiler.compiler import plan
from ruda_compile.inspection.measuring import TensorMemory, counted_communication
from tests.models import causal_model, token_batch

WIDE = {"vocab_size": 1024, "hidden_size": 64}
MODELS = {
    "llama": {**WIDE, "intermediate_size": 160},
    "gpt2": {"vocab_size": 1023, "n_embd": 64},
    "qwen3_moe": {**WIDE, "moe_intermediate_size": 64, "tie_word_embeddings": False},
    "deepseek_v3": {**WIDE, "moe_intermediate_size": 48},
}


def predicted_and_measured(kind, expert, precision, shapes):
    """For each shape of batch: the report made with no ranks, the collectives counted, and the peak."""
    model, mesh = causal_model(kind, **MODELS[kind]), rc.Mesh(dist.get_world_size() // expert, expert)
    batches = [token_batch(*shape, seed=dist.get_rank(), vocabulary=1000) for shape in shapes]
    # The report assumes that every token has a label; the CPU's head skips those that have none.
    batches = [batch | {"labels": batch["input_ids"].clone()} for batch in batches]
    program = rc.compile(model, batches[0], mesh=mesh, precision=precision)
    optimizer, results = rc.AdamW(program), []
    for batch in batches:
        program.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        state = [
            value for own in optimizer.state.values() for value in own.values() if torch.is_tensor(value)
        ]
        with TensorMemory([*program.parameters(), *state]) as memory:
            with counted_communication(program) as counted:
                program.step(batch)
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            report = plan(model, batch, mesh=mesh, precision=precision).report(routing=counted.routing)
            assert report.parameter_bytes_per_rank == sum(
                shard.to_local().nbytes for shard in program.parameters()
            )
            results.append((report, counted.collectives, memory.peak))
    return results


@pytest.mark.parametrize(
    ("kind", "world", "expert", "precision"),
    [
        pytest.param("llama", 2, 1, "fp32", marks=pytest.mark.slow),
        ("qwen3_moe", 2, 2, "fp32"),
        pytest.param("gpt2", 3, 1, "fp32", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", 4, 2, "bf16", marks=pytest.mark.slow),
    ],
)
def test_collectives_are_exact_and_the_peak_is_within_a_tenth(ranks, kind, world, expert, precision):
    # Parameters make up the first peak, and activations the second.
    results = ranks.run(world, predicted_and_measured, kind, expert, precision, [(2, 8), (16, 64)])[0]
    for report, collectives, peak in results:
        print(f"\n{kind}: predicted {report.peak_bytes_per_rank}, measured {peak}")
        assert report.collectives == collectives
        assert report.peak_bytes_per_rank == pytest.approx(peak, rel=0.1)


def test_tensor_memory_follows_storages_and_not_views():
    kept = torch.zeros(100)
    with TensorMemory([kept]) as memory:
        view = torch.zeros(1000)[:1]
        torch.zeros(10)
        assert memory.held == 4400
        del view
    assert (memory.held, memory.peak) == (400, 4440)
