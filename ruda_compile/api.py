"""The entry point."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ruda_compile.codegen.targets import target_named
from ruda_compile.driver import Compiler
from ruda_compile.errors import BudgetError, MeshError, UnsupportedError
from ruda_compile.mesh import Mesh
from ruda_compile.runtime.batches import checked_batch
from ruda_compile.runtime.control import connect
from ruda_compile.runtime.program import Program
from ruda_compile.runtime.ranks import join_mesh, own_device
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import in_memory


def compile(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    mesh: Mesh | None = None,
    objective: Any = None,
    target: str = "auto",
    precision: str = "fp32",
    weights: Any = None,
    memory_budget: int | None = None,
    passes: Any = None,
    statistics: str = "window",
) -> Program:
    """Compile `model`'s training step, and keep this rank's shards of its parameters. Collective.

    `model(**example)` must return a loss, or something with `.loss`. The example's sizes do not bind later
    batches, and `model` is not changed. `memory_budget` is in bytes per rank: each step recomputes as little,
    and keeps as many parameters gathered, as fits into it.

    A loss that is not linear in sums over rows, such as a balancing loss, takes them over the whole window,
    which costs an extra forward of each micro-batch but the last. `statistics="round"` saves that, and takes
    them over the micro-batches that the ranks run at the same time.
    """
    control = connect()

    def compile_locally() -> tuple[tuple[Compiler, torch.device], dict[str, str]]:
        _refuse_unbuilt(weights=weights)
        if memory_budget is not None and not (
            isinstance(memory_budget, int | float) and 0 < memory_budget < math.inf
        ):
            raise BudgetError(
                f"memory_budget is {memory_budget!r}. Give a positive number of bytes per rank."
            )
        if not isinstance(mesh, Mesh | None):
            raise MeshError(f"mesh must be a ruda_compile.Mesh, such as Mesh(data=2), not {mesh!r}.")
        fitted, chosen = (mesh or Mesh()).fitted(control.world), target_named(target)
        device = own_device(chosen.device_type, control)
        compiler = Compiler(
            model,
            fitted,
            chosen,
            precision,
            control.rank,
            objective=objective,
            statistics=statistics,
            passes=passes,
        )
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                raise UnsupportedError(
                    f"{name} is on the meta device and has no values. Load the model's weights."
                )
        _ = compiler.new_plan(checked_batch(example), compiler.trainable).executable
        parameters = repr(
            [(info.name, info.shape, info.stored_dtype) for info in compiler.layout.parameters.values()]
        )
        settings = {
            "mesh": f"data={fitted.data}, expert={fitted.expert}",
            "precision": precision,
            "objective": compiler.objective_name,
            "statistics": statistics,
            "memory budget": str(memory_budget),
            "device": device.type,
        }
        digest = hashlib.sha256(f"{parameters}{sorted(compiler.trainable)}".encode()).hexdigest()[:12]
        return (compiler, device), {**settings, "model parameters": digest}

    (compiler, device), fingerprints = control.agree("compile", compile_locally)
    for rank, fingerprint in enumerate(fingerprints):
        for key, value in fingerprint.items():
            if value != fingerprints[0][key]:
                raise MeshError(
                    f"rank {rank} and rank 0 disagree on the {key} ({value} against {fingerprints[0][key]}). "
                    "Compile the same model with the same options on every rank."
                )
    kernels = compiler.target.library
    ranks = join_mesh(control, compiler.layout.mesh, device, kernels)
    shards = Shards(compiler.layout, ranks, kernels, dict(compiler.model.named_parameters()))
    for name, value in model.named_parameters():
        shards.fill(name, shards.parameters[name], in_memory(value))
    return Program(compiler, shards, None if memory_budget is None else int(memory_budget))


def _refuse_unbuilt(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"The option {name}= is not supported yet. Leave it out.")
