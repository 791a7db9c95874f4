from functools import partial

import pytest
import torch
import transformers

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.ir.graph import ancestors, map_sizes
from ruda_compile.ir.parts import parts_of
from ruda_compile.ir.sizes import evaluate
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


def encoder(kind, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    tokens = dict.fromkeys(f"{name}_token_id" for name in ("bos", "eos", "cls", "sep")) | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=67, **tokens | sizes | settings)
    return transformers.AutoModelForMaskedLM.from_config(config).eval()


EXPERTS = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
KINDS = {
    "llama": partial(causal_model, "llama"),
    "one head": partial(causal_model, "llama", num_attention_heads=1, num_key_value_heads=1),
    "window": partial(causal_model, "mistral", sliding_window=3),
    "latent": partial(causal_model, "deepseek_v3"),
    "soft cap": partial(causal_model, "gemma2", head_dim=8, sliding_window=3, attn_implementation="eager"),
    "sinks": partial(causal_model, "gpt_oss", sliding_window=3, **EXPERTS),
    "chunks": partial(
        causal_model,
        "llama4_text",
        attention_chunk_size=3,
        intermediate_size_mlp=24,
        moe_layers=[],
        **EXPERTS,
    ),
    "bidirectional": partial(encoder, "bert"),
    "bidirectional window": partial(encoder, "modernbert", local_attention=4),
}


def activations(model, ranks, length, packed):
    batch = token_batch(1, length, padding="right")
    if packed:
        batch = {key: batch[key] for key in ("input_ids", "labels")}
        batch["cu_seqlens"] = torch.tensor([0, 100, length])
    planned = plan(model, batch, mesh=rc.Mesh(1, context=ranks), target="triton")
    return planned.report().bytes_at_peak["activations"]


@pytest.mark.parametrize(
    ("kind", "packed"),
    [("llama", True), *(pytest.param(kind, False, marks=slow) for kind in KINDS)],
)
def test_activations_shrink_with_the_ranks_and_grow_only_with_the_length(kind, packed):
    model = KINDS[kind](max_position_embeddings=2**16, num_hidden_layers=6)
    split = activations(model, 4, 2**14, packed)
    assert split <= 0.35 * activations(model, 1, 2**14, packed)
    assert activations(model, 4, 2**15, packed) <= 2.01 * split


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
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mesh", [TWO, rc.Mesh(1, context=5)], ids=["by heads", "by queries"])
def test_every_kind_of_attention_is_exact(kind, mesh):
    batch = token_batch(3, 41, padding="right" if "bidirectional" in kind else "left")
    assert_same_on_mesh(KINDS[kind](), batch, mesh)


@slow
def test_queries_are_split_within_a_tensor_ranks_heads():
    assert_same_on_mesh(
        causal_model("llama"), token_batch(3, 41, padding="left"), rc.Mesh(1, tensor=2, context=3)
    )


def test_with_too_few_heads_the_ranks_share_the_causal_work_evenly():
    ranks, length = 8, 4099
    step = step_after("context", causal_model("llama"), token_batch(1, 9), rc.Mesh(1, context=ranks))
    ((stops,),) = [node.args[8:] for node in calls(step, ops.attention)]
    (taken,) = [node for node in ancestors(stops) if node.target is ops.own_part]
    split, shape = map_sizes(taken.args[2:], lambda size: evaluate(size, lambda _: length))
    keys_seen = [
        int((part.positions(torch.arange(part.numel)) + 1).sum()) for part in parts_of(shape, split, ranks)
    ]
    assert sum(keys_seen) == length * (length + 1) // 2
    assert max(keys_seen) <= 1.1 * sum(keys_seen) / ranks
