"""A packed batch gives what its documents give, each run alone."""

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.batches.packed import Packed
from tests.models import causal_model
from tests.objectives.support import (
    assert_matches,
    boundaries,
    on_meshes,
    own_share,
    random_tokens,
    run_on,
    seq2seq_model,
)

LENGTHS = [[5, 0, 1, 9, 3], [7], [2, 2, 0], []]
OPTIONS = {"mistral": {"sliding_window": 4}, "bloom": {"n_head": 4}}


def documents_of(lengths):
    return [random_tokens(length, seed=length + 20 * at) for at, length in enumerate(lengths)]


def packed(documents, key="cu_seqlens"):
    tokens = torch.cat([random_tokens(0, 0), *documents], 1)
    positions = torch.cat([torch.arange(0), *(torch.arange(part.shape[1]) for part in documents)])[None]
    return {
        "input_ids": tokens,
        "labels": tokens,
        key: boundaries(documents) if key == "cu_seqlens" else positions,
    }


def each_alone(model, documents):
    counted = [(document, document.shape[1] - 1) for document in documents if document.shape[1] > 1]
    count = sum(count for _, count in counted)
    return sum(model(document, labels=document).loss * count for document, count in counted) / count, count


def train_on_packed_rows(kind, stays_packed, mesh):
    model, rows = causal_model(kind, **OPTIONS.get(kind, {})), list(map(documents_of, LENGTHS))
    program = rc.compile(model, packed(rows[-dist.get_rank()]), mesh=rc.Mesh(*mesh))
    for key in ("cu_seqlens", "position_ids"):
        expected, count = each_alone(model, [document for row in rows for document in row])
        loss = program.step([packed(row, key) for row in own_share(rows)] or packed([], key))
        assert loss.global_count == count
        assert_matches(program, loss, model, expected)
    assert ("document_starts" in program.source()["program.py"]) == (stays_packed == "whole")

    own = packed(rows[0] if dist.get_rank() == 0 else [])
    loss = program(own)
    loss.mean().backward()
    assert_matches(program, loss, model, each_alone(model, rows[0])[0])
    logits = program.infer({key: own[key] for key in ("input_ids", "cu_seqlens")}).logits
    if dist.get_rank() == 0:
        torch.testing.assert_close(
            logits,
            torch.cat([model(part).logits for part in rows[0] if part.numel()], 1),
            rtol=1e-4,
            atol=1e-4,
        )
    else:
        assert logits.numel() == 0

    own["cu_seqlens"] = own["cu_seqlens"].flip(0)
    with pytest.raises(rc.RudaError, match=r"rank 0: cu_seqlens is \[18, 15"):
        program.step(own)


@pytest.mark.parametrize(
    ("kind", "form", "mesh"),
    on_meshes(
        ("llama", "whole", (3, 1), True),
        ("bloom", "apart", (2, 1), False),
        ("qwen3_moe", "whole", (2, 2), False),
        ("mistral", "whole", (2, 1), False),
        ("gpt2", "whole", (2, 1), False),
    ),
)
def test_documents_neither_see_nor_predict_each_other(ranks, kind, form, mesh):
    run_on(ranks, train_on_packed_rows, kind, form, mesh)


def train_on_pairs(kind, mesh):
    model = seq2seq_model(kind)
    rows = [(documents_of([4, 7, 2]), documents_of([3, 0, 6])), (documents_of([5]), documents_of([5]))]
    batches = [
        {
            "input_ids": torch.cat(sources, 1),
            "cu_seqlens": boundaries(sources),
            "labels": torch.cat(targets, 1),
            "decoder_cu_seqlens": boundaries(targets),
        }
        for sources, targets in rows
    ]
    pairs = [pair for row in rows for pair in zip(*row, strict=True) if pair[1].numel()]
    for objective in (None, rc.Seq2SeqLM(label_smoothing=0.1)):
        program = rc.compile(model, batches[0], mesh=rc.Mesh(*mesh), objective=objective)
        logits = torch.cat([model(source, labels=target).logits[0] for source, target in pairs])
        labels = torch.cat([target[0] for _, target in pairs])
        expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1 if objective else 0)
        loss = program.step(own_share(batches))
        assert loss.global_count == 14
        assert_matches(program, loss, model, expected)


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("t5", (2, 1), True), ("bart", (3, 1), False)))
def test_a_target_sees_only_its_own_source(ranks, kind, mesh):
    run_on(ranks, train_on_pairs, kind, mesh)


def test_padding_does_not_restart_positions():
    tokens, mask = torch.ones(2, 6, dtype=torch.int64), torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    positions = torch.tensor([[1, 1, 0, 1, 2, 3], [0, 1, 2, 3, 0, 0]])
    batch = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
    assert Packed.of(batch) is None
    positions[1] = torch.tensor([0, 1, 0, 1, 0, 0])
    assert Packed.of(batch).source.bounds.tolist() == [0, 6, 8, 12]


def test_one_long_document_does_not_pad_the_short_ones():
    layout = Packed.of(packed(documents_of([10, 900, 11, 0, 12, 880])))
    assert [group.tolist() for group in layout.groups(padded=True, with_empty=False)] == [[1, 5], [4, 2, 0]]
    assert len(layout.groups(padded=False, with_empty=False)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 3, 7])}, "from 0 to the 8 tokens"),
        ({"cu_seqlens": torch.tensor([1, 4, 8])}, "from 0 to the 8 tokens"),
        ({"cu_seqlens": torch.tensor([0.0, 4, 8])}, "int32 or int64"),
        ({"cu_seqlens": torch.tensor([0, 3, 8])}, "from one sequence into the next"),
        ({"labels": torch.zeros(3)}, "each of its 2 documents"),
        (
            {"labels": torch.zeros(1, 5), "decoder_cu_seqlens": torch.tensor([0, 5])},
            "2 source documents but 1 target",
        ),
        ({"decoder_input_ids": torch.zeros(1, 5)}, "need both layouts"),
    ],
)
def test_bad_boundaries_are_refused(change, message):
    with pytest.raises(rc.RudaError, match=message):
        Packed.of({"input_ids": torch.zeros(2, 4), "cu_seqlens": torch.tensor([0, 4, 8]), **change})
