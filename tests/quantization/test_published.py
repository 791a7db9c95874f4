"""fp8, MXFP4 and bitsandbytes checkpoints load as the weights that their own libraries decode."""

import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ruda_compile as rc
from ruda_compile.errors import CheckpointError
from ruda_compile.quantization.layers import Packed
from ruda_compile.quantization.minifloats import decode_fp8
from ruda_compile.storage.lazy import Lazy, in_memory
from tests.checkpoint.support import assert_identical, compiled
from tests.eager import assert_same_gradients, eager_step
from tests.hf.support import CAUSAL, assert_same_logits, loaded, lora, meta_model
from tests.hf.test_loading import add_tensors, change_config
from tests.models import causal_model, token_batch
from tests.quantization.published import dequantized, rewrite, write_bitsandbytes, write_fp8, write_mxfp4

UP = "model.layers.0.mlp.up_proj.weight"
slow = pytest.mark.slow


def assert_same_weights(actual, expected):
    """A packed layer unpacks the weight that is asked of it."""
    for name, weight in expected.named_parameters():
        path, _, leaf = name.rpartition(".")
        assert_identical(getattr(actual.get_submodule(path), leaf).data, weight.data)


def packed_paths(model):
    return {path for path, layer in model.named_modules() if isinstance(layer, Packed)}


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        ("qwen3_moe", {}, torch.float32),
        ("mixtral", {"scale_dtype": torch.uint8}, torch.float32),
        ("deepseek_v3", {}, torch.bfloat16),
    ],
)
def test_fp8_is_what_transformers_dequantises(tmp_path, kind, options, dtype):
    write_fp8(tmp_path, causal_model(kind), [2, 2], **options)
    model = loaded(meta_model(tmp_path).to(dtype), tmp_path)
    expected = dequantized(tmp_path, dtype)
    assert_same_weights(model.float(), expected.float())


def test_stacked_fp8_experts_take_their_scales(tmp_path):
    """`from_pretrained` drops the scales of a stack, so the oracle is the function that it decodes with."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    write_fp8(tmp_path, causal_model("qwen3_moe"), [2, 2], stacked=True)
    model, stored = loaded(meta_model(tmp_path), tmp_path), load_file(tmp_path / "model.safetensors")
    for key in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
        expected = Fp8Dequantize(None)._dequantize_one(stored[key], stored[f"{key}_scale_inv"])
        assert_identical(model.get_parameter(key).data, expected)


def test_one_scale_may_serve_a_whole_fp8_matrix():
    codes, scale = torch.randn(3, 5).to(torch.float8_e4m3fn), torch.tensor(0.3)
    stored = {"a.weight": codes, "a.weight_scale_inv": scale, "a.activation_scale": scale}
    found = decode_fp8({key: in_memory(each) for key, each in stored.items()}, {"weight_block_size": None})
    assert_identical({key: each.full() for key, each in found.items()}, {"a.weight": codes.float() * scale})


def test_deepseek_v4s_names_and_4_bit_experts_are_what_transformers_dequantises():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    for codes, grid in (
        (torch.randint(-128, 128, (6, 32), dtype=torch.int8), (6, 2)),
        (torch.randn(256, 128).to(torch.float8_e4m3fn), (2, 1)),
    ):
        scales = torch.randint(120, 130, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        found = decode_fp8({"w1.weight": in_memory(codes), "w1.scale": in_memory(scales)}, {})
        expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        assert_identical({key: each.full() for key, each in found.items()}, {"w1.weight": expected})


def test_short_fp8_blocks_are_padded_ones_and_a_range_reads_only_its_own_codes():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    padded, scales = torch.randn(2, 8, 9).to(torch.float8_e4m3fn), torch.rand(2, 2, 3)
    expected = Fp8Dequantize(None)._dequantize_one(padded, scales)[:, :5, :7].flatten()
    source, read = in_memory(padded[:, :5, :7]), []
    codes = Lazy(source.shape, source.dtype, lambda *span: read.extend(range(*span)) or source.read(*span))
    weight = decode_fp8({"w": codes, "w_scale_inv": in_memory(scales)}, {"weight_block_size": [4, 3]})["w"]
    for start in range(0, 70, 3):
        for stop in range(start, 71, 5):
            read.clear()
            assert_identical(weight.read(start, stop), expected[start:stop])
            assert read == list(range(start, stop))


def test_mxfp4_is_what_transformers_dequantises(tmp_path):
    write_mxfp4(tmp_path)
    assert_same_weights(loaded(meta_model(tmp_path), tmp_path), dequantized(tmp_path))


def test_quantize_packs_fp8_with_its_scales_applied(tmp_path):
    write_fp8(tmp_path, causal_model("llama"), [2, 2])
    model = loaded(rc.quantize(meta_model(tmp_path)), tmp_path)
    assert_identical(model.state_dict(), rc.quantize(dequantized(tmp_path)).state_dict())


@pytest.mark.parametrize(
    ("options", "sizes", "packed"),
    [
        ({}, {"hidden_size": 64, "moe_intermediate_size": 64}, ("proj", "experts")),
        (
            {"compress_statistics": True},
            {"hidden_size": 192, "moe_intermediate_size": 128},
            ("proj", "experts"),
        ),
        ({"quant_storage": torch.bfloat16, "blocksize": 128}, {}, ("proj",)),
        ({"quant_type": "fp4"}, {}, ()),
        ({"quant_type": "fp4", "compress_statistics": True}, {}, ()),
    ],
)
def test_4_bits_are_what_bitsandbytes_decodes_and_stay_packed_where_nf4_holds_them(
    tmp_path, options, sizes, packed
):
    expected = write_bitsandbytes(
        tmp_path, causal_model("qwen3_moe", num_hidden_layers=1, **sizes), **options
    )
    model = loaded(meta_model(tmp_path), tmp_path)
    assert_same_weights(model, expected)
    assert packed_paths(model) == {path for path, _ in expected.named_modules() if path.endswith(packed)}


@slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("code", ["nf4", "fp4"])
def test_what_transformers_saves_in_4_bits_loads_as_it_dequantises(tmp_path, kind, code):
    causal_model(kind).save_pretrained(tmp_path / "dense")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=code, bnb_4bit_use_double_quant=True
    )
    theirs = CAUSAL.from_pretrained(tmp_path / "dense", quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(tmp_path)
    assert_same_logits(loaded(meta_model(tmp_path), tmp_path), theirs.dequantize(torch.float32))


def test_a_model_that_is_packed_already_takes_the_stored_codes(tmp_path):
    expected = write_bitsandbytes(tmp_path, causal_model("llama"), compress_statistics=True)
    model = loaded(rc.quantize(meta_model(tmp_path)), tmp_path)
    assert_identical(
        model.get_parameter(f"{UP}_codes").data, load_file(tmp_path / "model.safetensors")[UP][:, 0]
    )
    assert_same_weights(model, expected)


def without(ending):
    return lambda folder: rewrite(folder, lambda key, _: {} if key.endswith(ending) else None)


def declared(**settings):
    return lambda folder: change_config(folder, quantization_config=settings)


WRITERS = {
    "fp8": lambda folder: write_fp8(folder, causal_model("llama"), [2, 2]),
    "fp8 experts": lambda folder: write_fp8(folder, causal_model("qwen3_moe"), [2, 2]),
    "mxfp4": write_mxfp4,
    "nf4": lambda folder: write_bitsandbytes(folder, causal_model("llama"), compress_statistics=True),
    "nf4 experts": lambda folder: write_bitsandbytes(
        folder, causal_model("qwen3_moe", moe_intermediate_size=32), blocksize=32
    ),
}


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("fp8", without("up_proj.weight_scale_inv"), "there is no .*up_proj.weight_scale_inv"),
        ("fp8", declared(quant_method="fp8", weight_block_size=[4, 4]), r"blocks of \[4, 4\] need"),
        ("fp8", declared(quant_method="fp8", weight_block_size=[0]), "not two positive integers"),
        ("fp8", lambda folder: add_tensors(folder, {UP: torch.ones(46, 32)}), "belongs to no fp8 weight"),
        ("mxfp4", without("down_proj_scales"), "has no .*down_proj_scales"),
        ("nf4", without(".nested_absmax"), "lacks .*nested_absmax"),
        ("nf4", without("__nf4"), "has no quant_state"),
        ("nf4", declared(quant_method="bitsandbytes", load_in_8bit=True), "LLM.int8"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(tmp_path, kind, damage, cause):
    WRITERS[kind](tmp_path)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=cause):
        loaded(meta_model(tmp_path), tmp_path)


def reference(folder):
    dense = folder / "dense"
    return CAUSAL.from_pretrained(dense) if dense.exists() else dequantized(folder)


def train_and_export(folder, axes):
    program = compiled(meta_model(folder), weights=folder, mesh=rc.Mesh(**axes))
    batches = [token_batch(2, 8, seed) for seed in range(math.prod(axes.values()))]
    loss = program.step(batches[torch.distributed.get_rank()]).global_mean()
    expected = reference(folder)
    expected.set_experts_implementation("eager")
    expected_loss, gradients = eager_step(expected, batches)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=1e-6)
    found = {name: each for name, each in program.full_gradients().items() if each is not None}
    trained = gradients.keys() & dict(program.named_shards("floating")).keys()
    assert_same_gradients(found, {name: gradients[name] for name in gradients if name in trained})
    program.save_pretrained(folder / "out")
    assert "quantization_config" not in json.loads((folder / "out/config.json").read_text())
    assert_same_weights(CAUSAL.from_pretrained(folder / "out"), expected)


@slow
@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("fp8 experts", {"tensor": 2}),
        ("mxfp4", {"expert": 2}),
        ("nf4", {"tensor": 2}),
        ("nf4 experts", {"expert": 2}),
    ],
)
def test_a_step_on_a_mesh_matches_eager_and_exports_a_dense_model(ranks, tmp_path, kind, axes):
    WRITERS[kind](tmp_path)
    ranks.run(2, train_and_export, tmp_path, axes)


@slow
@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nf4"])
def test_a_trained_adapter_holds_none_of_its_base_and_fits_it(tmp_path, kind):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    WRITERS[kind](base)
    program = compiled(peft.get_peft_model(meta_model(base), lora(use_dora=True)), weights=base)
    optimizer, batch = rc.AdamW(program, lr=0.01), token_batch(2, 8)
    program.step(batch)
    optimizer.step()
    program.save_pretrained(adapter)
    assert all("lora_" in key for key in load_file(adapter / "adapter_model.safetensors"))
    expected = peft.PeftModel.from_pretrained(reference(base), adapter)(**batch).loss.detach()
    torch.testing.assert_close(program.step(batch).global_mean(), expected, rtol=1e-5, atol=1e-6)


@slow
@pytest.mark.parametrize("kind", ["fp8 experts", "mxfp4"])
def test_a_model_that_transformers_dequantised_is_exported_dense(tmp_path, kind):
    WRITERS[kind](tmp_path)
    compiled(dequantized(tmp_path)).save_pretrained(tmp_path / "out")
    assert_same_weights(CAUSAL.from_pretrained(tmp_path / "out"), dequantized(tmp_path))
