"""Writes small checkpoints in the published formats, and has each format's own library decode them."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.hf.support import CAUSAL
from tests.hf.test_loading import change_config
from tests.models import causal_model

_GPT_OSS = {"intermediate_size": 64, "head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2}


def rewrite(folder, change):
    """`change(key, tensor)` gives the tensors that take its place, or None to keep it."""
    file, tensors = folder / "model.safetensors", {}
    for key, tensor in load_file(file).items():
        tensors |= {key: tensor.clone()} if (new := change(key, tensor)) is None else new
    save_file({key: each.contiguous() for key, each in tensors.items()}, file, {"format": "pt"})


def write_fp8(folder, model, block, stacked=False, scale_dtype=torch.float32):
    """The output projections are left unconverted."""

    def convert(key, weight):
        if (
            key.endswith(("proj.weight", "_proj", "w1.weight", "w2.weight", "w3.weight"))
            and "o_proj" not in key
        ):
            grid = (*weight.shape[:-2], -(-weight.shape[-2] // block[0]), -(-weight.shape[-1] // block[1]))
            scales = (torch.rand(grid) + 0.5) / 300
            scales = torch.randint(117, 121, grid) if scale_dtype == torch.uint8 else scales
            codes = (weight * 300).clamp(-448, 448).to(torch.float8_e4m3fn)
            return {key: codes, f"{key}_scale_inv": scales.to(scale_dtype)}

    model.save_pretrained(folder, save_original_format=not stacked)
    rewrite(folder, convert)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    change_config(folder, quantization_config=settings)


def write_mxfp4(folder):
    def convert(key, weight):
        if key.endswith(("gate_up_proj", "down_proj")):
            grid = (len(weight), weight.shape[2], weight.shape[1] // 32)
            return {
                f"{key}_blocks": torch.randint(256, (*grid, 16), dtype=torch.uint8),
                f"{key}_scales": torch.randint(120, 124, grid, dtype=torch.uint8),
            }

    causal_model("gpt_oss", **_GPT_OSS).save_pretrained(folder)
    rewrite(folder, convert)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})


def dequantized(folder, dtype=torch.float32):
    method = transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    kind = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
    return CAUSAL.from_pretrained(folder, quantization_config=kind(dequantize=True), dtype=dtype)


def write_bitsandbytes(folder, model, **options):
    """Quantises each matrix of the blocks, experts included. Returns the model that bitsandbytes decodes."""
    from bitsandbytes import functional

    decoded = {}

    def convert(key, weight):
        if key.endswith("proj.weight"):
            codes, state = functional.quantize_4bit(weight, **{"quant_type": "nf4", **options})
            decoded[key] = {key: functional.dequantize_4bit(codes, state)}
            return {key: codes} | {
                f"{key}.{name}": each.clone() for name, each in state.as_dict(packed=True).items()
            }

    model.save_pretrained(folder)
    dense = shutil.copytree(folder, folder / "dense")
    rewrite(folder, convert)
    rewrite(dense, lambda key, _: decoded.get(key))
    change_config(folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    return CAUSAL.from_pretrained(dense)
