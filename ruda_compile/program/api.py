"""`rc.compile`."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ruda_compile.batches.validation import checked_batch, divided
from ruda_compile.codegen.targets import target_named
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.compiler.plan import default_modes
from ruda_compile.distributed.consistency import differing, require_equal
from ruda_compile.distributed.control import SimulatedControl, connect
from ruda_compile.distributed.groups import join_mesh, local_ranks, own_device
from ruda_compile.errors import BudgetError, MeshError, RudaError
from ruda_compile.hf.facts import model_facts
from ruda_compile.hf.quantizing import packed_as_stored
from ruda_compile.hf.weights import StartingValues, needs_seed
from ruda_compile.ir.batch import batch_size
from ruda_compile.mesh import Mesh
from ruda_compile.planning.machine import this_cluster
from ruda_compile.program.automatic import planned_mesh
from ruda_compile.program.program import Program
from ruda_compile.program.stale_optimizers import watch_optimizers
from ruda_compile.runtime.budget import Budget, state_bytes
from ruda_compile.runtime.hand_over import of_rank_0
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import forget_wholes, in_memory


def compile(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    mesh: Mesh | Literal["auto"] | None = None,
    objective: Any = None,
    target: str = "auto",
    precision: str = "fp32",
    weights: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    memory_budget: int | None = None,
    passes: Any = None,
    statistics: str = "window",
    timeout: float = 1800,
) -> Program:
    """Compile `model`'s training step, and keep this rank's shards of its parameters. Collective.

    `model(**example)` must return a loss, or something with `.loss`. The example's sizes do not bind later
    batches, and `model` is not changed. `memory_budget` is in bytes per rank: each step recomputes as little,
    and keeps as many parameters gathered, as fits into it. Without one, a step saves only what it must to fit
    the device. `mesh="auto"` prints and takes the planner's choice for batches like the ranks' examples,
    and runs larger batches in micro-batches of the size that it has chosen.

    A loss that is not linear in sums over samples, such as a balancing loss, takes them over the whole step,
    which costs an extra forward of each micro-batch but the last. `statistics="round"` saves that, and takes
    them over the micro-batches that the ranks run at the same time.

    A model on the meta device is filled from `weights`, a safetensors folder or a hub name, or else
    initialised from rank 0's torch seed. A rank that later keeps the others waiting for `timeout` seconds,
    other than by compiling, loading or saving, makes them raise.

    For a peft model, `weights` may also be a saved adapter, or `[base, adapter]`.
    """
    control = connect()

    def draw_seed() -> tuple[None, int]:
        _check_options(mesh, memory_budget, timeout)
        needed = isinstance(model, nn.Module) and needs_seed(model, weights)
        return None, int(torch.randint(2**62, (), device="cpu")) if needed else 0

    def prepare() -> tuple[tuple[Compiler, torch.device, StartingValues, dict[str, str]], None]:
        fitted, chosen = arranged.fitted(control.world), target_named(target)
        device = own_device(chosen.device_type, control)
        source = packed_as_stored(model, weights)
        compiler = Compiler(
            source,
            fitted,
            chosen,
            precision,
            control.rank,
            objective=objective,
            statistics=statistics,
            passes=passes,
            original=model,
        )
        with default_modes():
            start = StartingValues(source, weights, seed)
            start.complete(compiler.model)
        compiler.weights_source = start.folder.name if start.folder else None
        compiler.micro_batch_size = micro_batch_size
        facts = {
            "mesh": repr(fitted),
            "precision": precision,
            "objective": compiler.objective_name,
            "statistics": statistics,
            "memory budget": str(memory_budget),
            "device": device.type,
            "weights": start.identity,
        }
        return (compiler, device, start, facts | model_facts(compiler.model)), None

    def automatic_mesh() -> tuple[Mesh, int | None]:
        def count() -> tuple[tuple[nn.Module, torch.device], tuple[int, bool]]:
            device, batch = own_device(target_named(target).device_type, control), checked_batch(example)
            return (packed_as_stored(model, weights), device), (batch_size(batch), bool(divided(batch, 1)))

        (source, device), replies = control.agree("compile", count)
        rows, divisible = zip(*replies, strict=True)
        # The statistics of a round would change with the micro-batches.
        divides = all(divisible) and statistics == "window"
        search: dict[str, Any] = {
            "samples": max(sum(rows), 1),
            "fixed": {},
            "rows": None if divides else max(*rows, 1),
        }
        options = {"target": target, "precision": precision, "objective": objective, "passes": passes}
        found, size = planned_mesh(
            control, source, example, device, search, memory_budget, statistics=statistics, **options
        )
        return found, size if divides else None

    def trace() -> tuple[None, None]:
        _ = compiler.new_plan(checked_batch(example), compiler.trainable).executable
        return None, None

    with control.without_timeout():
        _, (seed, *_) = control.agree("compile", draw_seed)
        arranged, micro_batch_size = mesh if isinstance(mesh, Mesh) else Mesh(), None
        if any(control.all_gather(mesh == "auto")):
            require_equal(control, {"mesh": repr(mesh)})
            arranged, micro_batch_size = automatic_mesh()
        (compiler, device, start, facts), _ = control.agree("compile", prepare)
        require_equal(control, facts)
        for doubt in start.doubts if control.rank == 0 else ():
            warnings.warn(doubt, stacklevel=2)
        if compiler.layout.mesh.tensor * compiler.layout.mesh.pipeline > 1:
            # Its graph decides how the parameters are split, and dealt to the stages.
            example = of_rank_0(control, "compile", partial(checked_batch, example))
        control.agree("compile", trace)
        splits = {f"split of {name}": repr(split) for name, split in compiler.layout.splits.items()}
        passes = ", ".join(compiler.example_plan.pass_names)
        settled = {"stages": repr(compiler.layout.chunks), "loops over experts": repr(compiler.layout.loops)}
        require_equal(control, {"passes": passes} | settled | splits)
        with control.guarding():
            ranks = join_mesh(control, compiler.layout.mesh, device, compiler.target.library)
            parameters = dict(compiler.model.named_parameters())
            shards = Shards(compiler.layout, ranks, compiler.target.library, parameters)
            if not isinstance(control, SimulatedControl):  # whose gathers give noise anyway
                _fill(shards, compiler.model, start)
            # The smallest device's, so that all ranks choose alike.
            room = min(control.all_gather(this_cluster(device, local_ranks(control)).usable_memory))
            budget = Budget(int(memory_budget or room), bool(memory_budget))
            # A checkpoint may be loaded before any step has shown this.
            shards.moments.on_host = device.type == "cuda" and state_bytes(shards) > budget.bytes
            program = Program(compiler, shards, budget)
    watch_optimizers(dict(model.named_parameters()), shards.parameters)
    control.set_timeout(timeout)
    return program


def _check_options(mesh: object, memory_budget: object, timeout: object) -> None:
    if memory_budget is not None and not (
        isinstance(memory_budget, int | float) and 0 < memory_budget < math.inf
    ):
        raise BudgetError(f"memory_budget is {memory_budget!r}. Give a positive number of bytes per rank.")
    if not (isinstance(mesh, Mesh | None) or (isinstance(mesh, str) and mesh == "auto")):
        raise MeshError(f'mesh must be a ruda_compile.Mesh, such as Mesh(data=2), or "auto", not {mesh!r}.')
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise RudaError(f"timeout is {timeout!r}. Give a positive number of seconds, or math.inf.")


def _fill(shards: Shards, copy: nn.Module, start: StartingValues) -> None:
    """Collective. Each rank reads its own shards, unless the ranks' models hold different values."""
    control, shared = shards.ranks.control, differing(shards.ranks.control, start.local)

    def read_own() -> tuple[None, None]:
        for name in shards.parameters:
            if name not in shared:
                shards.fill(name, start.values[name])
        return None, None

    try:
        with default_modes():
            control.agree("compile", read_own)
            for name in shared:
                like = copy.get_parameter(name) if name in shards.parameters else copy.get_buffer(name)
                own = torch.empty_like(like, device="cpu") if control.rank else start.values[name].full()
                values = control.broadcast(own.to(like.dtype))
                if name in shards.parameters:
                    shards.fill(name, in_memory(values))
                else:
                    like.copy_(values)
    finally:
        forget_wholes()
