"""The passes, in the order in which they run."""

from collections.abc import Callable
from functools import partial

from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.step import Step
from ruda_compile.passes.autodiff.activation_checkpointing import recompute
from ruda_compile.passes.autodiff.backward import differentiate
from ruda_compile.passes.autodiff.gradient_sums import fold_gradient_sums
from ruda_compile.passes.fuse import fuse_function
from ruda_compile.passes.loss.batch_checks import check_batch_on_host
from ruda_compile.passes.loss.buffers import complete_buffers
from ruda_compile.passes.loss.completion import complete_loss
from ruda_compile.passes.loss.document_isolation import keep_documents_apart
from ruda_compile.passes.loss.mixing import complete_mixing
from ruda_compile.passes.loss.weights import apply_loss_weights
from ruda_compile.passes.memory.offload import offload_activations
from ruda_compile.passes.memory.pieces import work_in_pieces
from ruda_compile.passes.memory.query_chunks import work_in_query_chunks
from ruda_compile.passes.parallel.embedding_rows import reduce_embedding_rows
from ruda_compile.passes.parallel.experts import distribute_experts
from ruda_compile.passes.parallel.overlap import overlap_communication
from ruda_compile.passes.parallel.shard import shard_parameters
from ruda_compile.passes.patterns.block_biases import make_biases_in_blocks
from ruda_compile.passes.patterns.block_masks import make_masks_in_blocks
from ruda_compile.passes.patterns.causal_masks import fold_causal_masks
from ruda_compile.passes.patterns.head_statistics import share_logits
from ruda_compile.passes.patterns.linear_cross_entropy import fuse_linear_cross_entropy
from ruda_compile.passes.patterns.projections import merge_projections
from ruda_compile.passes.patterns.relative_shift import fold_relative_shifts
from ruda_compile.passes.patterns.sinkhorn import fold_sinkhorn
from ruda_compile.passes.patterns.sinks import fold_sink_attention
from ruda_compile.passes.patterns.written_attention import fold_written_attention
from ruda_compile.passes.sharding.context import split_sequences
from ruda_compile.passes.sharding.key_heads import repeat_key_heads
from ruda_compile.passes.sharding.lower import lower_shardings
from ruda_compile.passes.sharding.pairwise import prepare_pairwise_work
from ruda_compile.passes.sharding.propagate import propagate_shardings
from ruda_compile.passes.sharding.reshard import insert_reshards
from ruda_compile.passes.stages.cut import cut_into_stages
from ruda_compile.passes.stages.weight_gradients import defer_weight_gradients

Pass = Callable[[Step], None]


def pipeline(target: str, level: int = 0) -> dict[str, Pass]:
    """`level` is an index into `LEVELS`."""

    def fuse(step: Step) -> None:
        for function in step.functions() if target != "reference" else ():
            # `prepare` runs on the host, where only the CPU target has kernels.
            if function is not step.prepare or target == "cpu":
                fuse_function(function)

    return {
        "loss_weights": apply_loss_weights,
        "mixing": complete_mixing,
        "buffers": complete_buffers,
        "loss": complete_loss,
        "batch_checks": check_batch_on_host,
        "block_masks": make_masks_in_blocks,
        "block_biases": make_biases_in_blocks,
        "relative_shift": fold_relative_shifts,
        "sinks": fold_sink_attention,
        "written_attention": fold_written_attention,
        "causal_masks": fold_causal_masks,
        "sinkhorn": fold_sinkhorn,
        "documents": keep_documents_apart,
        "experts": distribute_experts,
        "linear_cross_entropy": fuse_linear_cross_entropy,
        "projections": merge_projections,
        "autodiff": differentiate,
        "gradient_sums": fold_gradient_sums,
        "pairwise": prepare_pairwise_work,
        "recompute": partial(recompute, policy=LEVELS[level]),
        "key_heads": repeat_key_heads,
        "propagate": propagate_shardings,
        "reshard": insert_reshards,
        "lower": lower_shardings,
        "context": split_sequences,
        "query_chunks": partial(work_in_query_chunks, on_cpu=target in ("cpu", "reference")),
        "pieces": partial(work_in_pieces, level=LEVELS[level]),
        "offload": partial(offload_activations, level=LEVELS[level]),
        "weight_gradients": partial(defer_weight_gradients, level=LEVELS[level]),
        "stages": cut_into_stages,
        "head_statistics": share_logits,
        "shard": shard_parameters,
        "schedule": overlap_communication,
        "embedding_rows": reduce_embedding_rows,
        "fuse": fuse,
    }


# What a lone expert layer needs. It has no loss, and the runtime hands it gathered parameters.
EXPERT_LAYER_PASSES = (
    "experts",
    "autodiff",
    "gradient_sums",
    "recompute",
    "propagate",
    "reshard",
    "lower",
    "schedule",
    "fuse",
)
