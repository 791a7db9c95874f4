"""A graph compiler for sharded training."""

import importlib
from typing import TYPE_CHECKING, Any

from ruda_compile.errors import RudaError
from ruda_compile.mesh import ExpertLayout, Mesh

if TYPE_CHECKING:
    from ruda_compile.hf.quantizing import quantize
    from ruda_compile.integrations.trainer import Trainer
    from ruda_compile.objectives.losses import CausalLM, LossTerms, Seq2SeqLM, SequenceClassification
    from ruda_compile.objectives.pooling import pool
    from ruda_compile.objectives.preferences import DPO
    from ruda_compile.passes.user import Pass
    from ruda_compile.program.api import compile
    from ruda_compile.program.balancing import update_correction_bias
    from ruda_compile.program.muon import Muon
    from ruda_compile.program.optimizer import AdamW
    from ruda_compile.program.program import Program
    from ruda_compile.runtime.loss import Loss
    from ruda_compile.runtime.sharded_tensor import ShardedTensor

__all__ = [
    "DPO",
    "AdamW",
    "CausalLM",
    "ExpertLayout",
    "Loss",
    "LossTerms",
    "Mesh",
    "Muon",
    "Pass",
    "Program",
    "RudaError",
    "Seq2SeqLM",
    "SequenceClassification",
    "ShardedTensor",
    "Trainer",
    "compile",
    "pool",
    "quantize",
    "update_correction_bias",
]

# These need torch, which takes seconds to import; the command line's help and errors should not wait for it.
_LAZY = {
    "compile": "program.api",
    "Loss": "runtime.loss",
    "AdamW": "program.optimizer",
    "Muon": "program.muon",
    "Program": "program.program",
    **dict.fromkeys(("ShardedTensor", "load_shard"), "runtime.sharded_tensor"),
    "Trainer": "integrations.trainer",
    "pool": "objectives.pooling",
    "DPO": "objectives.preferences",
    "Pass": "passes.user",
    "quantize": "hf.quantizing",
    "update_correction_bias": "program.balancing",
    **dict.fromkeys(("CausalLM", "LossTerms", "Seq2SeqLM", "SequenceClassification"), "objectives.losses"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ruda_compile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ruda_compile.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
