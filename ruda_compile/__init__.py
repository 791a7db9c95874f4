"""A graph compiler for sharded training."""

import importlib
from typing import TYPE_CHECKING, Any

from ruda_compile.errors import RudaError
from ruda_compile.mesh import ExpertLayout, Mesh

if TYPE_CHECKING:
    from ruda_compile.api import compile
    from ruda_compile.balancing import update_correction_bias
    from ruda_compile.objectives import CausalLM, LossTerms, Seq2SeqLM, SequenceClassification
    from ruda_compile.passes.user import Pass
    from ruda_compile.pooling import pool
    from ruda_compile.quantization.models import quantize
    from ruda_compile.runtime.loss import Loss
    from ruda_compile.runtime.optimizer import AdamW
    from ruda_compile.runtime.program import Program
    from ruda_compile.runtime.sharded_tensor import ShardedTensor

__all__ = [
    "AdamW",
    "CausalLM",
    "ExpertLayout",
    "Loss",
    "LossTerms",
    "Mesh",
    "Pass",
    "Program",
    "RudaError",
    "Seq2SeqLM",
    "SequenceClassification",
    "ShardedTensor",
    "compile",
    "pool",
    "quantize",
    "update_correction_bias",
]

# These need torch, which takes seconds to import; the command line's help and errors should not wait for it.
_LAZY = {
    "compile": "api",
    "Loss": "runtime.loss",
    "AdamW": "runtime.optimizer",
    "Program": "runtime.program",
    **dict.fromkeys(("ShardedTensor", "load_shard"), "runtime.sharded_tensor"),
    "pool": "pooling",
    "Pass": "passes.user",
    "quantize": "quantization.models",
    "update_correction_bias": "balancing",
    **dict.fromkeys(("CausalLM", "LossTerms", "Seq2SeqLM", "SequenceClassification"), "objectives"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ruda_compile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ruda_compile.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
