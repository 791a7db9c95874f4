"""Model FLOPs utilisation (MFU): the FLOPs of the model's formula, over those that the devices have."""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ruda_compile.cli.progress import say
from ruda_compile.cli.train.expert_loads import expert_count
from ruda_compile.distributed.control import connect
from ruda_compile.hf.conventions import text_setting
from ruda_compile.hf.experts import expert_layers

# NVIDIA's figures for dense bf16 matmuls, in TFLOP/s. The first that is part of the device's name counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
_NO_ATTENTION = re.compile("linear|mamba|conv|recurrent|mlp")
_SECONDS_TO_MEASURE = 0.2


@dataclass(frozen=True)
class ModelFlops:
    """`per_token` is for the weights, in an encoder and in a decoder. `per_pair` is for one query and one key
    in all layers' attention. Padding and recomputation do not count."""

    per_token: tuple[float, float]
    per_pair: tuple[float, float]

    @staticmethod
    def of(model: nn.Module) -> "ModelFlops":
        """Before it is quantised. A matmul is 2 FLOPs for each weight, and as many for each gradient."""
        config, per_token = getattr(model, "config", None), [0.0, 0.0]
        has_two = bool(getattr(config, "is_encoder_decoder", False))
        shares = {f"{name}.": _share_of_experts(model, name, config) for name in expert_layers(model)}
        for path, module in model.named_modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.dim() < 2 or isinstance(module, nn.Embedding) or name.endswith("bias"):
                    continue
                share = next((own for layer, own in shares.items() if f"{path}.".startswith(layer)), 1.0)
                flops = (4 + 2 * weight.requires_grad) * weight.numel() * share
                for side in (0, 1) if not has_two else (int(_reads_targets(path)),):
                    per_token[side] += flops
        layers, width = _attention_layers(config), _attention_width(config)
        decoder = text_setting(config, "num_decoder_layers") or text_setting(config, "decoder_layers")
        return ModelFlops(
            (per_token[0], per_token[1]), (12.0 * width * layers, 12.0 * width * (decoder or layers))
        )

    def count(self, lengths: np.ndarray) -> float:
        """Of a forward and backward, for `Rows.lengths`. A decoder's token sees half of the others."""
        encoded, decoded = lengths.astype(np.float64).T
        pairs = (encoded**2).sum(), (decoded**2 / 2 + decoded * encoded).sum()
        return float(np.dot(self.per_token, (encoded.sum(), decoded.sum())) + np.dot(self.per_pair, pairs))


def _reads_targets(path: str) -> bool:
    """Cross-attention makes its keys and values from the source."""
    return bool(re.search("decoder|head", path)) and not re.search(
        r"(EncDecAttention|encoder_attn|cross_attn)\.[kv]", path
    )


def _share_of_experts(model: nn.Module, name: str, config: Any) -> float:
    """Those of this layer that a token goes to."""
    experts = expert_count(model.get_submodule(name))
    routing = getattr(model.get_submodule(name.rpartition(".")[0]), "routing", None)
    settings = (
        text_setting(config, key) for key in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    )
    return (getattr(routing, "top_k", None) or next(filter(None, settings), 1)) / experts


def _attention_layers(config: Any) -> int:
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    if kinds := getattr(text, "layer_types", None):
        return sum(not _NO_ATTENTION.search(kind) for kind in kinds)
    return text_setting(config, "num_hidden_layers") or 0


def _attention_width(config: Any) -> int:
    heads = text_setting(config, "num_attention_heads") or 0
    size = text_setting(config, "head_dim") or text_setting(config, "d_kv")
    return heads * size if size else bool(heads) * (text_setting(config, "hidden_size") or 0)


def total_peak_flops(device: torch.device, precision: str, given_tflops: float | None) -> float:
    """Collective. Those of all ranks, a second."""

    def own() -> tuple[None, tuple[float, str]]:
        return None, (given_tflops * 1e12, "--peak-tflops") if given_tflops else _peak_flops(
            device, precision
        )

    peaks = connect().agree("finding the peak FLOPs", own)[1]
    say(f"MFU is a share of {peaks[0][0] / 1e12:.3g} TFLOP/s a rank ({peaks[0][1]}).")
    return float(sum(peak for peak, _ in peaks))


def _peak_flops(device: torch.device, precision: str) -> tuple[float, str]:
    """A second, and where the figure is from. A device without a published one is timed on a large matmul."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if precision == "bf16" and (known := next((key for key in _PEAKS if key in name), None)):
        return _PEAKS[known] * 1e12, f"published for the {known}"
    size, dtype = 8192 if name else 1024, torch.bfloat16 if name and precision == "bf16" else torch.float32
    matrix = torch.full((size, size), 0.5, dtype=dtype, device=device)
    fastest, deadline, rounds = math.inf, time.perf_counter() + _SECONDS_TO_MEASURE, 0
    while (started := time.perf_counter()) < deadline or rounds < 2:
        (matrix @ matrix)[0, 0].item()
        fastest, rounds = min(fastest, time.perf_counter() - started), rounds + 1
    return 2 * size**3 / fastest, "measured with torch's matmul"
