"""A memory budget changes what is kept and sent, never the answer."""

import re
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.errors import BudgetError
from ruda_compile.runtime.budget import Budget
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch


def count_collectives(program):
    counts = Counter()
    transport = program._shards.ranks.groups["all"]

    def counted(kind, start, tensors):
        # The loss's all-reduce travels as a gather of float64 sums.
        counts[kind] += tensors[0].dtype != torch.float64
        return start(tensors)

    for kind in ("all_gather", "reduce_scatter"):
        setattr(transport, kind, partial(counted, kind, getattr(transport, kind)))
    return counts


def tight_budget():
    model, rank = causal_model("qwen3_moe"), dist.get_rank()
    with torch.no_grad():
        model.model.layers[0].mlp.gate.weight.zero_()
    batches = [token_batch(1, 8), token_batch(8, 60, seed=1)]
    with pytest.raises(BudgetError, match="memory_budget is 1000") as refusal:
        rc.compile(model, batches[rank], mesh=rc.Mesh(1, 2), memory_budget=1000).step(batches[rank])
    smallest = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])

    program = rc.compile(model, batches[1], mesh=rc.Mesh(1, 2), memory_budget=smallest)
    roomy = program.report()
    assert_matches_eager(program, program.step(batches[rank]), model, batches)
    assert program.report().flops > roomy.flops
    assert program.report().peak_bytes_per_rank <= smallest < roomy.peak_bytes_per_rank
    program._coordinator.budget = Budget(program._coordinator.budget.bytes - 1)
    program.zero_grad()
    with pytest.raises(BudgetError, match=f"would do is {smallest} bytes"):
        program.step(batches[rank])
    return smallest


@pytest.mark.slow
def test_the_smallest_budget_is_named_alike_on_every_rank_and_then_suffices(ranks):
    first, second = ranks.run(2, tight_budget)
    assert first == second


def traffic(budget):
    model, rank = causal_model("llama"), dist.get_rank()
    windows = [[token_batch(2, 8, seed) for seed in range(3)], [token_batch(1, 5, seed=9)]]
    program = rc.compile(model, token_batch(2, 8), memory_budget=budget)
    counts = count_collectives(program)
    loss = program.step(windows[rank])
    counted = dict(counts)
    assert_matches_eager(program, loss, model, [*windows[0], *windows[1]])
    predicted = program.report().collectives
    return counted, {entry.kind: entry.count for entry in predicted if entry.kind != "all_reduce"}


def test_with_room_each_bucket_is_gathered_and_reduced_once_a_window(ranks):
    counted, predicted = ranks.run(2, traffic, None)[1]
    assert (
        counted
        == {kind: 3 * count for kind, count in predicted.items()}
        == {"all_gather": 21, "reduce_scatter": 12}
    )
    counted, predicted = ranks.run(2, traffic, 2**30)[1]
    assert counted == predicted == {"all_gather": 4, "reduce_scatter": 4}


def embedding_by_rows():
    model, rank = (
        causal_model("llama", vocab_size=200, tie_word_embeddings=False, pad_token_id=150),
        dist.get_rank(),
    )
    program = rc.compile(model, token_batch(2, 8))
    counts, reductions = count_collectives(program), []
    for shapes in ([(2, 9), (0, 4)], [(1, 5), (3, 7)], [(1, 5), (4, 30)]):
        batches = [token_batch(*shape, seed=at, vocabulary=200) for at, shape in enumerate(shapes)]
        batches[0]["input_ids"][0, 1] = 150
        program.zero_grad()
        counts.clear()
        loss = program.step([batches[rank]] * 2)
        reductions.append(counts["reduce_scatter"])
        assert_matches_eager(program, loss, model, batches * 2)
    return reductions


def test_an_embeddings_gradient_travels_as_rows_unless_the_table_is_smaller(ranks):
    assert ranks.run(2, embedding_by_rows) == [[8, 8, 10]] * 2
