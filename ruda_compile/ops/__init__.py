"""The semantic operators that graphs use beside ATen's."""

from ruda_compile.ops.attention import AttentionArguments, attention, attention_backward, query_position
from ruda_compile.ops.base import Op, accumulation_dtype
from ruda_compile.ops.checks import checked, record_fault, record_reach
from ruda_compile.ops.collectives import (
    STARTS,
    all_to_all,
    all_to_all_counts,
    gather,
    reduce_rows,
    reduce_scatter,
    start_all_to_all,
    wait,
)
from ruda_compile.ops.dense import embedding_gradient, matmul, stack_rows
from ruda_compile.ops.logit_statistics import linear_logit_statistics, logit_statistics, loss_with_statistics
from ruda_compile.ops.loss import cross_entropy, linear_cross_entropy, linear_row_losses, rescale
from ruda_compile.ops.masks import attention_mask, padding_mask, window_edges
from ruda_compile.ops.pipelining import begin_segment, receive, send
from ruda_compile.ops.random import draw_seed, uniform, uniform_at
from ruda_compile.ops.resharding import (
    all_gather_along,
    all_reduce,
    all_to_all_along,
    class_range,
    own_part,
    padded_part,
    reduce_scatter_along,
    reshard,
)
from ruda_compile.ops.routing import (
    combine_rows,
    grouped_matmul,
    grouped_outer,
    permute_rows,
    routed_experts,
    sort_pairs,
    topk,
)
from ruda_compile.ops.state import Constant, constant, from_host, restore, save, to_host
from ruda_compile.ops.terms import loss_term, named_loss, step_total
