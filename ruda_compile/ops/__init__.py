"""The semantic operators that graphs use beside ATen's."""

from ruda_compile.ops.attention import attention, attention_backward, causal_mask
from ruda_compile.ops.base import Op, work_dtype
from ruda_compile.ops.dense import embedding_gradient, matmul
from ruda_compile.ops.loss import cross_entropy, linear_cross_entropy, rescale
from ruda_compile.ops.random import draw_seed, uniform
from ruda_compile.ops.routing import combine_rows, grouped_matmul, grouped_outer, permute_rows, sort_pairs

__all__ = [
    "Op",
    "attention",
    "attention_backward",
    "causal_mask",
    "combine_rows",
    "cross_entropy",
    "draw_seed",
    "embedding_gradient",
    "grouped_matmul",
    "grouped_outer",
    "linear_cross_entropy",
    "matmul",
    "permute_rows",
    "rescale",
    "sort_pairs",
    "uniform",
    "work_dtype",
]
