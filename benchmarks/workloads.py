"""The models and batches that the step benchmarks run."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    name: str
    model_type: str
    config: dict[str, Any]
    rows: int  # on each rank
    length: int
    steps: int  # timed ones
    lr: float = 1e-4
    packed: bool = False  # the rows are the documents of one row
    ragged: bool = False  # each step is a token shorter than the last, so that no shape comes twice
    micro_batches: int | None = None  # over all ranks; by default one on each
    lora_rank: int = 0  # adapters on attention and the MLPs are then all that is trained
    new_tokens: int = 0  # a step then generates so many after each row, and trains nothing

    @property
    def is_moe(self) -> bool:
        return "num_experts" in self.config

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def with_config(self, **changes: Any) -> "Workload":
        return replace(self, config=self.config | changes)

    def matmul_flops(self) -> int:
        """One rank's forward and backward, with evenly loaded experts and the causal half of attention."""
        config = self.config
        width, head_dim = config["hidden_size"], config["head_dim"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        projections = 2 * width * head_dim * (heads + kv_heads)
        attention = heads * head_dim * self.length
        if self.is_moe:
            experts = config["num_experts_per_tok"] * 3 * config["moe_intermediate_size"]
            feed_forward = width * (config["num_experts"] + experts)
        else:
            feed_forward = 3 * width * config["intermediate_size"]
        blocks = config["num_hidden_layers"] * (projections + attention + feed_forward)
        each_token = blocks + width * config["vocab_size"]
        if self.new_tokens:
            return 2 * self.rows * (self.length * blocks + self.new_tokens * each_token)
        if self.lora_rank:
            # A frozen weight has no gradient, and an adapter has two narrow factors.
            sides = 7 * width + 2 * head_dim * (heads + kv_heads) + 3 * config["intermediate_size"]
            trained = config["num_hidden_layers"] * (3 * self.lora_rank * sides + attention)
            return 2 * self.tokens * (2 * each_token + trained)
        # Two operations a product, once forward and twice backward.
        return 6 * self.tokens * each_token


class CompressedWorkload(Workload):
    """DeepSeek-V4, at its own window and compression rates."""

    @property
    def is_moe(self) -> bool:
        return True

    def matmul_flops(self) -> int:
        """Attention counts only the keys that a query reads, and the indexers have no backward."""
        config, window, streams = self.config, 128, 4
        width, head_dim, rank = config["hidden_size"], config["head_dim"], config["q_lora_rank"]
        heads, index_dim = config["num_attention_heads"] * head_dim, config["index_head_dim"]
        output = config["o_lora_rank"] * (heads + config["o_groups"] * width)
        experts = (config["num_experts_per_tok"] + 1) * 3 * config["moe_intermediate_size"]
        connections = 2 * streams * (2 + streams) * streams * width
        common = rank * (width + heads) + width * head_dim + output + connections
        common += width * (config["n_routed_experts"] + experts)
        total = 6 * self.length * width * config["vocab_size"]
        for kind in config["layer_types"]:
            is_sparse = kind == "compressed_sparse_attention"
            for seen in range(1, self.length + 1):
                entries = min(seen // 4, config["index_topk"]) if is_sparse else seen // 128
                compressor = (4 if is_sparse else 2) * width * head_dim
                total += 6 * (common + compressor + 2 * heads * (min(seen, window) + entries))
                scoring = config["index_n_heads"] * (index_dim * (rank + seen // 4) + width)
                total += 2 * is_sparse * (4 * width * index_dim + scoring)
        return self.rows * total


def _decoder(width: int, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocabulary,
        "use_cache": False,
    }


def _dense(inner_width: int) -> dict[str, Any]:
    return {"intermediate_size": inner_width, "tie_word_embeddings": True}


def _experts(count: int, width: int, top: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "moe_intermediate_size": width,
        "num_experts_per_tok": top,
        "norm_topk_prob": True,
    }


WORKLOADS = {
    workload.name: workload
    for workload in (
        # SmolLM2-135M's shape.
        Workload(
            "dense",
            "llama",
            _decoder(576, 30, (9, 3, 64), 49_152) | _dense(1536),
            rows=2,
            length=256,
            steps=3,
        ),
        # The same widths, in heads that two ranks can share evenly, as transformers needs them to.
        Workload(
            "dense-12-heads",
            "llama",
            _decoder(576, 30, (12, 4, 48), 49_152) | _dense(1536),
            rows=2,
            length=256,
            steps=3,
        ),
        Workload(
            "head-heavy-moe",
            "qwen3_moe",
            _decoder(256, 4, (4, 2, 64), 32_000) | _experts(32, 128, top=4),
            rows=4,
            length=256,
            steps=7,
        ),
        Workload(
            "expert-heavy-moe",
            "qwen3_moe",
            _decoder(512, 4, (8, 4, 64), 4096) | _experts(32, 256, top=4),
            rows=4,
            length=256,
            steps=7,
        ),
        # DeepSeek-V4 at a sixteenth of its width.
        CompressedWorkload(
            "deepseek-v4",
            "deepseek_v4",
            _decoder(256, 4, (8, 1, 64), 8192)
            | {
                "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
                "mlp_layer_types": ["moe"] * 4,
                "q_lora_rank": 64,
                "o_groups": 2,
                "o_lora_rank": 128,
                "index_n_heads": 16,
                "index_head_dim": 32,
                "index_topk": 64,
                "n_routed_experts": 32,
                "moe_intermediate_size": 128,
                "num_experts_per_tok": 6,
            },
            rows=2,
            length=512,
            steps=7,
        ),
        # Llama-3.2-1B's shape.
        Workload(
            "llama-1b",
            "llama",
            _decoder(2048, 16, (32, 8, 64), 128_256) | _dense(8192),
            rows=4,
            length=2048,
            steps=9,
            lr=1e-5,
        ),
        # Four layers of Qwen3-30B-A3B.
        Workload(
            "qwen3-moe",
            "qwen3_moe",
            _decoder(2048, 4, (32, 4, 128), 151_936) | _experts(128, 768, top=8),
            rows=4,
            length=2048,
            steps=9,
            lr=1e-5,
        ),
        # Llama-3-8B's shape.
        Workload(
            "llama-8b",
            "llama",
            _decoder(4096, 32, (32, 8, 128), 128_256) | {"intermediate_size": 14_336},
            rows=1,
            length=4096,
            steps=9,
            lr=1e-5,
        ),
        # Qwen3-30B-A3B's shape.
        Workload(
            "qwen3-30b",
            "qwen3_moe",
            _decoder(2048, 48, (32, 4, 128), 151_936) | _experts(128, 768, top=8),
            rows=1,
            length=4096,
            steps=9,
            lr=1e-5,
        ),
        Workload(
            "toy",
            "llama",
            _decoder(64, 2, (4, 2, 16), 512) | _dense(128),
            rows=2,
            length=32,
            steps=3,
            lr=3e-3,
        ),
        Workload(
            "toy-moe",
            "qwen3_moe",
            _decoder(64, 2, (4, 2, 16), 512) | _experts(4, 32, top=2),
            rows=2,
            length=32,
            steps=3,
            lr=3e-3,
        ),
    )
}


def _variants(base: Workload, prefix: str) -> dict[str, Workload]:
    changes: dict[str, dict[str, Any]] = {
        "lora": {"lora_rank": 16},
        "ragged": {"ragged": True},
        "packed": {"packed": True, "rows": 16},
        "generate": {"length": base.length // 8, "new_tokens": base.length // 8},
    }
    return {prefix + kind: replace(base, name=prefix + kind, **own) for kind, own in changes.items()}


WORKLOADS |= _variants(WORKLOADS["dense"], "") | _variants(WORKLOADS["toy"], "toy-")
# A sixth of the layers and of the vocabulary: whole, the systems do not fit side by side in 23 GB.
WORKLOADS["packed"] = WORKLOADS["packed"].with_config(num_hidden_layers=5, vocab_size=8192)
WORKLOADS["llama-8b-lora"] = replace(WORKLOADS["llama-8b"], name="llama-8b-lora", lora_rank=16)
WORKLOADS["llama-1b-ragged"] = replace(WORKLOADS["llama-1b"], name="llama-1b-ragged", ragged=True)
DEFAULT_WORKLOADS = {
    "cpu": ("dense", "head-heavy-moe", "expert-heavy-moe"),
    "tensor": ("dense-12-heads", "head-heavy-moe", "expert-heavy-moe"),
    "cuda": ("llama-1b", "llama-1b-ragged", "qwen3-moe"),
}
# Each favours another axis.
MESH_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "long-sequence",
            "llama",
            _decoder(256, 4, (4, 4, 64), 2048) | _dense(768) | {"max_position_embeddings": 4096},
            rows=1,
            length=4096,
            steps=7,
            micro_batches=1,
        ),
        Workload(
            "eight-micro-batches",
            "llama",
            _decoder(256, 12, (4, 2, 64), 2048) | {"intermediate_size": 768, "tie_word_embeddings": False},
            rows=1,
            length=256,
            steps=7,
            micro_batches=8,
        ),
        Workload(
            "few-tokens",
            "llama",
            _decoder(1024, 4, (16, 4, 64), 4096) | _dense(3072),
            rows=1,
            length=64,
            steps=7,
            micro_batches=2,
        ),
    )
}
