"""DeepSeek-V4 and the reference model on ranks, against one process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import ruda_compile as rc
from ruda_compile.nn import balancing_loss
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager
from tests.kernels.gpu.test_steps import gpu_or_stand_in
from tests.models import joined, token_batch
from tests.nn.compressed.models import HEAVY, SLIDING, SPARSE, deepseek, reference
from tests.objectives.support import assert_matches, boundaries, on_meshes, own_share, random_tokens, run_on

MODELS = {"deepseek": deepseek, "reference": reference}


def lengths_around_the_blocks(kind, lengths, mesh):
    model, rank, world = MODELS[kind](), dist.get_rank(), dist.get_world_size()
    program = rc.compile(model, token_batch(2, lengths[0][rank % 2]), mesh=rc.Mesh(*mesh))
    for step, pair in enumerate(lengths):
        batches = [token_batch(2 + at % 2, pair[at % 2], 9 * step + at, "right") for at in range(world)]
        assert_matches_eager(program, program.step(batches[rank]), model, batches)
        program.zero_grad()
    assert "kernels.sinkhorn_backward(" in program.source()["program.py"]
    return sum(name.startswith("program") for name in program.source())


@pytest.mark.parametrize(
    ("kind", "lengths", "mesh"),
    [
        ("reference", [(21, 3), (3, 16), (3, 2), (8, 7), (4, 9), (5, 4)], (1, 2)),
        pytest.param("deepseek", [(21, 3), (16, 2)], (1, 2), marks=pytest.mark.slow),
        pytest.param("deepseek", [(8, 7), (9, 4)], (2, 2), marks=pytest.mark.slow),
    ],
    ids=["reference-1x2", "deepseek-1x2", "deepseek-2x2"],
)
def test_ranks_on_different_sides_of_a_block(ranks, kind, lengths, mesh):
    """Each step has one length on the even ranks and one on the odd. Blocks are 4 and 8 tokens long."""
    programs = run_on(ranks, lengths_around_the_blocks, kind, lengths, mesh)
    assert kind == "deepseek" or set(programs) == {1}


def packed_and_weighted(kind, mesh):
    model = MODELS[kind]()
    rows = [[random_tokens(length, length) for length in row] for row in ([17, 3, 0, 8], [1, 19], [5, 18, 4])]
    batches = []
    for row in rows:
        tokens = torch.cat(row, 1)
        batches.append({"input_ids": tokens, "labels": tokens, "cu_seqlens": boundaries(row)})
        batches[-1]["loss_weights"] = tokens % 4 / 4
    program = rc.compile(model, batches[0], mesh=rc.Mesh(*mesh))
    values, weights = [], []
    for tokens in (document for row in rows for document in row if document.numel()):
        values.append(functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none"))
        weights.append(tokens[0, 1:] % 4 / 4)
    expected = torch.cat(values) @ torch.cat(weights) / torch.cat(weights).sum()
    assert_matches(program, program.step(batches[dist.get_rank() :: 2]), model, expected)


@pytest.mark.parametrize(
    ("kind", "mesh"), on_meshes(("reference", (2, 1), False), ("deepseek", (2, 1), False))
)
def test_packed_documents_with_loss_weights(ranks, kind, mesh):
    run_on(ranks, packed_and_weighted, kind, mesh)


def with_indexer_loss(model, batch):
    output = model(**batch, output_indexer_loss=True, output_routing=True)
    balancing = balancing_loss(*output.routing[-1], batch["attention_mask"])
    return {"tokens": output.loss, "indexer": 0.5 * output.indexer_loss, "balancing": 0.1 * balancing}


def confidence(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    counted = batch["labels"] != -100
    return {"own": rc.LossTerms(torch.where(counted, logits.logsumexp(-1).square(), 0), None, counted).mean()}


def own_objective(kind, layouts):
    if kind == "deepseek":
        model, objective, prefix = deepseek((SPARSE, HEAVY, SLIDING)), confidence, "model.layers"
    else:
        model, objective, prefix = reference([SPARSE, HEAVY] * 2, dense=(1,)), with_indexer_loss, "layers"
    layers = {f"{prefix}.{number}": rc.ExpertLayout(*layout) for number, layout in layouts.items()}
    shapes = [(2, 21, "left"), (3, 3 if kind == "reference" else 16, None), (1, 17, None), (2, 26, "right")]
    batches = [token_batch(rows, length, length, padding) for rows, length, padding in shapes]
    program = rc.compile(model, batches[0], mesh=rc.Mesh(2, 2, layers), objective=objective)
    expected = sum(objective(model, joined(batches)).values())
    assert_matches(program, program.step(own_share(batches)), model, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_own_objectives_with_expert_degrees_1_2_and_4(ranks, kind):
    """The other expert layer has the mesh's degree. Each indexer's loss has its own global count."""
    ranks.run(4, own_objective, kind, {0: (1,), 2: (4, [0, 1, 1, 4, 6])})


@pytest.mark.slow
def test_warm_up_trains_the_indexers_alone_on_every_entry():
    def objective(model, batch):
        return model(**batch, indexer_warmup=True, output_indexer_loss=True).indexer_loss

    model, batches = reference([SPARSE], dense=(0,)), [token_batch(2, 27), token_batch(3, 3)]
    program = rc.compile(model, batches[0], objective=objective)
    loss = program.step(batches)
    assert (len(loss.terms), loss.global_count) == (1, 2 * (27 - 3))
    assert_matches(program, loss, model, objective(model, joined(batches)))


@pytest.mark.slow
def test_generation_on_the_shards_matches_eager():
    model, batch = reference().eval(), token_batch(2, 3, padding="left")
    program = rc.compile(model, batch).eval()
    prompt = {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "max_new_tokens": 14,
    }
    assert torch.equal(program.generate(**prompt), model.generate(**prompt))


@pytest.mark.slow
def test_a_bf16_step_on_the_triton_target():
    model, batch = reference([SPARSE], dense=(0,), topk=4), token_batch(1, 13)
    with gpu_or_stand_in():
        program = rc.compile(model, batch, target="triton", precision="bf16")
        assert_as_close_as_eager_bf16(program, model, batch)
    assert not program.report().aten_operators
