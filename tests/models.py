"""Small random models, and batches for them."""

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 67

_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 46,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}
_CONFIGS = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 64,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "mixtral": {**_LLAMA, "intermediate_size": 22, "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {
        **_LLAMA,
        "head_dim": 8,
        "moe_intermediate_size": 22,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        **_LLAMA,
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 12,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 8,
    },
}
DENSE = ("llama", "qwen3", "gpt2")
MOE = ("mixtral", "qwen3_moe", "deepseek_v3")


def causal_model(kind, **overrides):
    """The same weights in every process. Norms and biases are random too, so that a mix-up shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_CONFIGS.get(kind, _LLAMA), **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.train()


def token_batch(rows, length, seed=0, padding=None, vocabulary=VOCABULARY):
    """Some labels are ignored. `padding` is "left" or "right"; rows then differ in length."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(vocabulary, (rows, length), generator=generator)
    labels = tokens.masked_fill(torch.rand(rows, length, generator=generator) < 0.2, -100)
    mask = torch.ones_like(tokens)
    if padding:
        mask = (torch.arange(length) < length - torch.arange(rows)[:, None] * 2 % length).long()
        mask = mask.flip(1) if padding == "left" else mask
        # No label at padding, nor one that padding predicts.
        labels = labels.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def joined(batches):
    """All rows as one batch. Shorter sequences are padded on the right, where no earlier token sees them."""
    batches = [batch for batch in batches if len(next(iter(batch.values())))]
    if "input_ids" in batches[0]:
        longest = max(batch["input_ids"].shape[1] for batch in batches)
        batches = [
            {
                key: functional.pad(value, (0, longest - value.shape[1]), value=-100 * (key == "labels"))
                for key, value in batch.items()
            }
            for batch in batches
        ]
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


class Regressor(nn.Module):
    """A plain module with odd sizes, a scalar parameter and one that is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.unused = nn.Linear(3, 2)

    def predict(self, x):
        return self.body(x) * self.gain

    def forward(self, x, y):
        return functional.mse_loss(self.predict(x), y)


def feature_batch(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(rows, 5, generator=generator), "y": torch.randn(rows, 3, generator=generator)}
