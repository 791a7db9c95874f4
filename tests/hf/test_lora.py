"""Unchanged peft models give the gradients that peft gives in one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.specs import spec_of
from tests.eager import assert_matches_eager, assert_same_gradients, eager_step
from tests.hf.lora_models import EXPERTS, adapted
from tests.models import Regressor, causal_model, feature_batch, joined, token_batch
from tests.nn.compressed.models import deepseek, reference
from tests.nn.encoder_decoder.support import translator
from tests.nn.experts.models import GROUPED, Stack, own_share, rows
from tests.objectives.support import on_meshes, random_tokens, run_on, seq2seq_model
from tests.passes.support import calls, step_after

_GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "rope_parameters": None}
MODELS = {
    "llama": lambda: adapted(
        causal_model("llama", tie_word_embeddings=False),
        target_modules=["q_proj", "v_proj", "down_proj", "lm_head", "embed_tokens"],
        modules_to_save=["norm"],
        use_rslora=True,
    ),
    "dora": lambda: adapted(causal_model("gpt2"), use_dora=True, fan_in_fan_out=True),
    "moe": lambda: adapted(causal_model("qwen3_moe"), target_modules="all-linear"),
    "frozen experts": lambda: adapted(causal_model("mixtral"), target_modules=["q_proj"]),
    "transposed experts": lambda: adapted(
        causal_model("gpt_oss", **_GPT_OSS), target_modules=[], target_parameters=EXPERTS
    ),
    "routed": lambda: adapted(Stack(GROUPED), target_modules=["router"], target_parameters=EXPERTS[1:]),
    "compressed": lambda: adapted(
        reference(), target_modules="all-linear", target_parameters=["output_down.weight", *EXPERTS]
    ),
    "deepseek_v4": lambda: adapted(
        deepseek(),
        target_modules="all-linear",
        exclude_modules=["o_a_proj"],
        target_parameters=["o_a_proj.weight", *EXPERTS],
    ),
    "translator": lambda: adapted(translator(tie_head=False), target_modules="all-linear"),
    "t5": lambda: adapted(seq2seq_model("t5"), target_modules="all-linear", task_type="SEQ_2_SEQ_LM"),
}


def batch_for(kind, seed):
    if kind in ("t5", "translator"):
        return {"input_ids": random_tokens(6, seed) % 17, "labels": random_tokens(6, seed + 50) % 17}
    if kind in ("compressed", "deepseek_v4"):
        return token_batch(2, 18, seed)
    return rows(1 + seed % 3, seed) if kind == "routed" else token_batch(1 + seed % 3, 5 + seed % 4, seed)


def train_beside_peft(kind, mesh):
    model = MODELS[kind]()
    model(**batch_for(kind, 1))  # peft's first call reorders the parameters of an adapted expert layer
    program = rc.compile(model, batch_for(kind, 1), mesh=rc.Mesh(*mesh))
    optimizers = [rc.AdamW(program, eps=1e-4), torch.optim.AdamW(model.parameters(), eps=1e-4)]
    for step, empty in enumerate((None, 1)):
        batches = [batch_for(kind, 10 * step + at) for at in range(5)]
        assert_matches_eager(program, program.step(own_share(batches, empty)), model, batches)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)
    stepped = [name for name, value in model.named_parameters() if value in optimizers[1].state]
    assert set(optimizers[0].state) == set(map(program.get_parameter, stepped))


@pytest.mark.parametrize(
    ("kind", "mesh"),
    on_meshes(
        ("llama", (2, 1), True),
        ("translator", (2, 1), False),
        ("compressed", (1, 2), False),
        ("deepseek_v4", (1, 2), False),
        ("frozen experts", (1, 2), False),
        ("transposed experts", (1, 2), False),
        ("routed", (1, 3), False),
        ("moe", (2, 2), False),
    ),
)
def test_steps_match_peft(ranks, kind, mesh):
    run_on(ranks, train_beside_peft, kind, mesh)


def test_only_adapters_are_reduced_and_no_expert_is_merged_with_its_update():
    model = MODELS["moe"]()
    step = step_after("shard", model, token_batch(2, 8), rc.Mesh(2, 2))
    reduced = {name for node in calls(step, ops.reduce_scatter) for name in node.args[1]}
    assert reduced == {name for name, _ in model.named_parameters() if "lora_" in name}
    assert any("experts" in name for name in reduced) and any("mlp.gate." in name for name in reduced)
    assert all(min(spec_of(node).shape[1:]) <= 6 for node in calls(step, ops.grouped_outer))


def distance_to_base(model, batch):
    with torch.no_grad(), model.disable_adapter():
        base = model(batch["x"])[-1].output
    return functional.mse_loss(model(batch["x"])[-1].output, base)


def compare_with_the_base():
    model, batches = MODELS["routed"](), [rows(3, 1), rows(2, 2)]
    program = rc.compile(model, rows(2), mesh=rc.Mesh(1, 2), objective=distance_to_base)
    loss = program.step(batches if dist.get_rank() else [])
    (expected := distance_to_base(model, joined(batches))).backward()
    torch.testing.assert_close(loss.global_mean(), expected.detach())
    assert_same_gradients(
        program.full_gradients(), {name: own.grad for name, own in model.named_parameters()}
    )


def test_a_rank_with_no_samples_serves_calls_with_and_without_the_adapter(ranks):
    ranks.run(2, compare_with_the_base)


def test_float32_adapters_train_on_a_bf16_base():
    model, batch = (
        adapted(causal_model("qwen3_moe").bfloat16(), target_modules="all-linear"),
        token_batch(3, 9),
    )
    program = rc.compile(model, batch, precision="bf16")
    for shard in program.parameters():
        assert shard.dtype == (torch.float32 if shard.requires_grad else torch.bfloat16)
    program.step(batch)
    exact = eager_step(model.float(), [batch])[1]
    pairs = [(ours, exact[name]) for name, ours in program.full_gradients().items() if ours is not None]
    error = sum((ours - theirs).square().sum() for ours, theirs in pairs)
    assert math.sqrt(error / sum(theirs.square().sum() for _, theirs in pairs)) < 0.1


def test_dropout_touches_only_the_adapters_path():
    model, batch = adapted(Regressor(), target_modules=["body.0"], lora_dropout=0.5), feature_batch(9)
    program = rc.compile(model, batch)
    assert program.step(batch).global_mean() != program.step(batch).global_mean()
    program.get_parameter("base_model.model.body.0.lora_B.default.weight").data.zero_()
    with model.disable_adapter():
        torch.testing.assert_close(program.step(batch).global_mean(), model(**batch))


def test_an_adapter_on_the_biases_of_experts_is_refused():
    model = causal_model("gpt_oss", **_GPT_OSS)
    model = adapted(model, target_modules=[], target_parameters=["experts.down_proj_bias"])
    with pytest.raises(UnsupportedError, match="down_proj_bias cannot take an adapter"):
        rc.compile(model, token_batch(2, 8))
