"""Runs linalg MLIR on the CPU through LLVM, with none of the project's code generation."""

import ctypes
import re

import numpy as np
import torch
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager
from torch_mlir.runtime import get_ranked_memref_descriptor

_TO_LLVM = (
    "inline",
    "one-shot-bufferize{copy-before-write bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map}",
    "buffer-results-to-out-params{modify-public-functions}",
    "func.func(llvm-request-c-wrappers,refback-munge-memref-copy,convert-linalg-to-loops)",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "arith-expand",
    "convert-math-to-llvm",
    "convert-math-to-libm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_DTYPES = {"f32": np.float32, "f64": np.float64, "i64": np.int64, "i32": np.int32, "i1": np.bool_}


def execute(text, name, inputs):
    with ir.Context():
        module = ir.Module.parse(text)
        function = ir.SymbolTable(module.operation)[name]
        results = [np.zeros(kind.shape, _DTYPES[str(kind.element_type)]) for kind in function.type.results]
        PassManager.parse(f"builtin.module({','.join(_TO_LLVM)})").run(module.operation)
        engine = ExecutionEngine(module, opt_level=0)
    arrays = [*(tensor.detach().contiguous().numpy() for tensor in inputs), *results]
    engine.invoke(
        name, *(ctypes.pointer(ctypes.pointer(get_ranked_memref_descriptor(array))) for array in arrays)
    )
    return [torch.from_numpy(result) for result in results]


def execute_phase(text, phase, values):
    """Takes the function's arguments from `values` by name, and adds its results under theirs."""
    entry = text[: text.index("\n}")]
    names = re.findall(r"^    %(\w+):", entry, re.MULTILINE)
    returned = re.findall(r"%(\w+)", entry[entry.rindex("return") :])
    results = execute(text, phase, [values[name] for name in names])
    values.update(zip(returned, results, strict=True))
    return results
