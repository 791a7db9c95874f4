"""A tiny DeepSeek-V4 and a reference model of its sizes. Sparse entries cover 4 tokens, and heavy ones 8."""

import torch

from ruda_compile import nn
from tests.models import VOCABULARY, causal_model

SPARSE, HEAVY, SLIDING = "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"
WIDTH, EXPERTS = 32, 6
_ITERATIONS = 3  # of Sinkhorn's: so few trace quickly, and one too many or too few shows

_DEEPSEEK = {
    "num_key_value_heads": 1,
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "compress_rope_theta": 10000.0,
    "q_lora_rank": 12,
    "o_groups": 2,
    "o_lora_rank": 10,
    "sliding_window": 5,
    "compress_rates": {SPARSE: 4, HEAVY: 8},
    # With few heads, relu makes many scores exactly 0, and torch.topk breaks ties as it likes.
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 3,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "hc_sinkhorn_iters": _ITERATIONS,
    "use_cache": False,
}
_ATTENTION = {"heads": 4, "head_dim": 16, "query_rank": 12, "output_rank": 10, "output_groups": 2}


def deepseek(layers=(HEAVY, SPARSE), **overrides):
    """The first layer routes by a table of token ids."""
    routers = ["hash_moe", *["moe"] * (len(layers) - 1)]
    sizes = {"num_hidden_layers": len(layers), "layer_types": list(layers), "mlp_layer_types": routers}
    model = causal_model("deepseek_v4", **{**_DEEPSEEK, **sizes, **overrides})
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :2])
    for name, parameter in model.named_parameters():
        if name.endswith("position_bias"):
            torch.nn.init.normal_(parameter)
    return model


def attention(kind, topk=3, **overrides):
    config = nn.CompressedAttentionConfig(WIDTH, **{**_ATTENTION, "window": 5, "rope_dim": 4, **overrides})
    if kind == HEAVY:
        return nn.HeavilyCompressedAttention(config, ratio=8)
    return nn.CompressedSparseAttention(config, topk=topk, index_heads=16)


def shaken(module):
    """No bias is left at 0 and no gain at its start, so that a mix-up shows."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or name.endswith("position_bias"):
                parameter.add_(torch.randn_like(parameter) * 0.3)
    return module


def reference(layers=(HEAVY, SPARSE), dense=(0,), **overrides):
    """The layers numbered in `dense` have no experts."""
    torch.manual_seed(0)
    routing = nn.Routing(2, "sigmoid", "sigmoid", renormalize=True)

    def feed_forward(number):
        shared = nn.GatedFeedForward(WIDTH, 14)
        return [shared] if number in dense else [nn.RoutedExperts(WIDTH, 12, EXPERTS, routing), shared]

    built = [
        nn.CompressedLayer(attention(kind, **overrides), *feed_forward(at), iterations=_ITERATIONS)
        for at, kind in enumerate(layers)
    ]
    return shaken(nn.CompressedLM(VOCABULARY, built))
