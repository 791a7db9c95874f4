import pytest
import torch
import transformers

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.ir.specs import spec_of
from ruda_compile.testing import assert_same_on_mesh, calls, step_after
from tests.models import causal_model, token_batch

TWO, slow = rc.Mesh(1, context=2), pytest.mark.slow


def test_attention_trades_positions_for_heads_and_nothing_large_is_gathered():
    step = step_after("context", causal_model("llama"), token_batch(2, 8), TWO)
    (attention,) = calls(step, ops.attention)
    assert [str(size) for size in spec_of(attention.args[0]).shape] == ["batch", "length", "2", "8"]
    assert attention.args[5], "it is still causal"
    assert all("batch" not in str(spec_of(node).numel) for node in calls(step, ops.all_gather_along))
    assert all(spec_of(node).numel == 1 for node in calls(step, ops.all_reduce))


@pytest.mark.parametrize(
    ("kind", "settings", "packed"),
    [
        ("llama", {}, True),
        pytest.param("llama", {}, False, marks=slow),
        pytest.param("mistral", {"sliding_window": 64}, False, marks=slow),
        pytest.param("deepseek_v3", {}, False, marks=slow),
    ],
)
def test_activations_shrink_with_the_ranks_and_grow_only_with_the_length(kind, settings, packed):
    def activations(ranks, length):
        batch = token_batch(1, length, padding="right")
        if packed:
            batch = {key: batch[key] for key in ("input_ids", "labels")}
            batch["cu_seqlens"] = torch.tensor([0, 100, length])
        model = causal_model(kind, max_position_embeddings=2**16, num_hidden_layers=6, **settings)
        planned = plan(model, batch, mesh=rc.Mesh(1, context=ranks), target="triton")
        return planned.report().bytes_at_peak["activations"]

    split = activations(4, 2**14)
    assert split <= 0.35 * activations(1, 2**14)
    assert activations(4, 2**15) <= 2.01 * split


@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_length_need_not_divide_or_reach_every_rank(length):
    model = causal_model("llama", num_hidden_layers=1)
    batch = token_batch(3, length + 1, padding="left")
    assert_same_on_mesh(model, batch, rc.Mesh(1, context=3))


def test_packed_documents_stay_apart():
    model, whole = causal_model("llama"), token_batch(3, 5)
    packed = {key: whole[key].view(1, -1) for key in ("input_ids", "labels")}
    packed["cu_seqlens"] = torch.arange(4) * 5
    outcome = InProcess(model, packed, TWO).step([[], packed])
    assert compare(outcome, eager_outcome(model, whole)).matches()


@slow
def test_more_ranks_than_heads_and_a_bidirectional_model_are_exact():
    batch = token_batch(3, 9, padding="right")
    assert_same_on_mesh(causal_model("llama"), batch, rc.Mesh(1, context=5))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=67, **sizes)).eval()
    assert_same_on_mesh(bert, batch, TWO)
