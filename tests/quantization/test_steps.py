"""Steps on packed weights match eager PyTorch on the weights that they decode to."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.ir.specs import spec_of
from tests.eager import assert_same_gradients, eager_step
from tests.hf.lora_models import EXPERTS, adapted
from tests.hf.test_lora import MODELS, batch_for
from tests.kernels.gpu.test_steps import gpu_or_stand_in
from tests.models import causal_model, token_batch
from tests.nn.experts.models import GROUPED, Stack, own_share, rows
from tests.objectives.support import on_meshes, run_on
from tests.passes.support import calls, step_after
from tests.quantization.reference import dense_twin, write_awq

# Blocks of 6 cross the rows, and the router and the head are packed too.
OPTIONS = {"routed": {"block_size": 6, "layers": ["router", "experts", "head"]}}


def assert_matches(program, dense, batches, empty):
    loss = program.step(own_share(batches, empty) if dist.is_initialized() else batches)
    expected_loss, expected = eager_step(dense, batches)
    torch.testing.assert_close(loss.global_mean().cpu(), expected_loss, rtol=1e-5, atol=1e-6)
    present = (
        {name: own for name, own in found.items() if own is not None}
        for found in (program.full_gradients(), expected)
    )
    assert_same_gradients(*present)
    program.zero_grad()


def train_on_nf4(kind, target, mesh):
    dense, options = MODELS[kind](), OPTIONS.get(kind, {})
    packed = rc.quantize(copy.deepcopy(dense), **options)
    dense = dense_twin(dense, packed, options.get("block_size", 64))
    with gpu_or_stand_in():
        program = rc.compile(packed, batch_for(kind, 1), mesh=rc.Mesh(*mesh), target=target)
        assert_matches(program, dense, [batch_for(kind, at) for at in range(math.prod(mesh))], empty=1)
        torch.testing.assert_close(program.full_state_dict(), dict(packed.state_dict()), rtol=0, atol=0)
    assert kind != "moe" or not program.report().aten_operators


@pytest.mark.parametrize(
    ("kind", "target", "mesh"),
    on_meshes(
        ("moe", "cpu", (2, 2), False),
        ("routed", "cpu", (3, 1), True),
        ("dora", "cpu", (2, 1), False),
        ("t5", "cpu", (2, 1), False),
        ("transposed experts", "cpu", (1, 2), False),
        ("routed", "triton", (1, 2), False),
        ("routed", "cuda", (1, 2), False),
    ),
)
def test_nf4_steps_match_eager(ranks, kind, target, mesh):
    run_on(ranks, train_on_nf4, kind, target, mesh)


def test_gathers_move_packed_bytes_and_the_backward_keeps_no_dense_weight():
    def gathered(model):
        report = plan(model, token_batch(2, 8), mesh=rc.Mesh(4), precision="bf16").report()
        return sum(each.bytes for each in report.collectives if each.kind == "all_gather")

    dense = adapted(causal_model("llama", intermediate_size=1024).bfloat16(), target_modules=["q_proj"])
    packed = rc.quantize(copy.deepcopy(dense))
    assert gathered(packed) < 0.31 * gathered(dense)
    step = step_after("recompute", packed, token_batch(2, 8))
    saved = [spec_of(value) for save in calls(step, ops.save) for value in save.args if value.meta["spec"]]
    assert saved and not [own for own in saved if isinstance(own.numel, int) and own.numel >= 32 * 16]


def test_shards_are_listed_by_kind_and_packed_ones_cannot_be_trained():
    model = adapted(Stack(GROUPED), target_modules=["router"], target_parameters=EXPERTS[1:])
    program = rc.compile(rc.quantize(model, **OPTIONS["routed"]), rows(2))
    floating, packed, adapters = map(program.named_shards, ("floating", "packed", "adapter"))
    assert sorted([*floating, *packed]) == sorted(dict(model.named_parameters()))
    assert len(packed) == 7 and all(name.endswith("_codes") for name in packed)
    assert list(adapters) == [name for name, value in model.named_parameters() if value.requires_grad]
    with pytest.raises(rc.RudaError, match="no kind of shard 'dense'"):
        program.named_shards("dense")
    floating["base_model.model.head.weight_scales"].requires_grad_()
    with pytest.raises(UnsupportedError, match=r"head\.weight_scales cannot be trained"):
        program.step(rows(2))


@pytest.mark.slow
def test_a_packed_model_generates_the_tokens_of_its_dense_twin():
    dense, prompts = MODELS["moe"]().eval(), token_batch(2, 5)["input_ids"]
    packed = rc.quantize(copy.deepcopy(dense))
    tokens = rc.compile(packed, token_batch(2, 8)).generate(prompts, max_new_tokens=4)
    assert torch.equal(tokens, dense_twin(dense, packed, 64).generate(prompts, max_new_tokens=4))


def on_meta(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def load_dense(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()


def quantize_while_loading(folder):
    model = rc.quantize(adapted(on_meta(folder / "dense"), target_modules="all-linear"))
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(2, 2), weights=folder / "dense")
    dense = adapted(load_dense(folder / "dense"), target_modules="all-linear")
    packed = rc.quantize(copy.deepcopy(dense))
    found = program.full_state_dict()
    assert all(torch.equal(found[key], own) for key, own in packed.state_dict().items() if "lora_" not in key)
    for name, shard in program.named_shards("adapter").items():
        shard.data.uniform_(-0.1, 0.1, generator=torch.Generator().manual_seed(len(name) + dist.get_rank()))
    program.save_pretrained(folder / "merged", merge=True)
    program.save(folder / "checkpoint")
    mesh = rc.Mesh(4, layers={"model.layers.1": rc.ExpertLayout(4, [0, 0, 1, 3, 6])})
    other = rc.compile(model, token_batch(2, 8), mesh=mesh)
    other.load(folder / "checkpoint")
    torch.testing.assert_close(state := other.full_state_dict(), program.full_state_dict(), rtol=0, atol=0)
    dense = dense_twin(dense, packed, 64)
    dense.load_state_dict(state, strict=False)
    torch.testing.assert_close(
        load_dense(folder / "merged").state_dict(), dense.merge_and_unload().state_dict()
    )


@pytest.mark.slow
def test_nf4_is_made_while_loading_then_saved_merged_and_resharded(ranks, tmp_path):
    causal_model("qwen3_moe").save_pretrained(tmp_path / "dense")
    ranks.run(4, quantize_while_loading, tmp_path)


def train_on_awq(folder, mesh):
    dense = adapted(load_dense(folder / "dense"), target_modules="all-linear")
    model = adapted(on_meta(folder / "awq"), target_modules="all-linear")
    adapters = {name: value for name, value in dense.state_dict().items() if "lora_" in name}
    model.load_state_dict(adapters, strict=False, assign=True)
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(*mesh), weights=folder / "awq")
    assert {shard.dtype for shard in program.named_shards("packed").values()} == {torch.int32}
    assert not any("_codes" in name for name in model.state_dict())
    assert_matches(program, dense, [token_batch(2, 5 + at, at) for at in range(3)], empty=0)


_AWQ_SIZES = {"intermediate_size": 24, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("kind", "mesh"),
    on_meshes(("mixtral", (1, 2), True), ("qwen3_moe", (3, 1), False)),
)
def test_awq_checkpoints_load_as_they_are_and_match_eager(ranks, tmp_path, kind, mesh):
    write_awq(causal_model(kind, **_AWQ_SIZES), tmp_path, version="GEMM", format=None)
    run_on(ranks, train_on_awq, tmp_path, mesh)


_QUERY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"version": "gemv"}, {}, "AWQ with version 'gemv'"),
        ({"bits": 8}, {}, "AWQ with bits 8"),
        ({"quant_method": "gptq"}, {}, r"quantised \(gptq\)"),
        ({}, {f"{_QUERY}.qzeros": None}, f"lack {_QUERY}.qzeros"),
        ({}, {f"{_QUERY}.qweight": torch.zeros(4, 32).int()}, f"{_QUERY} has 32 inputs .* not those of"),
        ({}, {f"{_QUERY}.scales": torch.zeros(0, 32)}, f"{_QUERY} has 32 inputs"),
        ({}, {"model.layers.1.block_sparse_moe.experts.3.w3.scales": None}, r"lack .*experts.3.w3.scales"),
        ({}, {"model.layers.0.mlp.act.scales": torch.ones(24)}, "also scale activations"),
    ],
)
def test_other_and_damaged_checkpoints_are_refused_by_name(tmp_path, settings, changes, message):
    model = causal_model("mixtral", **_AWQ_SIZES)
    write_awq(model, tmp_path, **settings)
    tensors = load_file(file := tmp_path / "awq/model.safetensors") | changes
    save_file({key: own.clone() for key, own in tensors.items() if own is not None}, file)
    with pytest.raises(CheckpointError, match=message):
        rc.compile(model, token_batch(2, 8), weights=tmp_path / "awq")
