"""Runs one step on all ranks of a mesh in this process, with no kernels and no process group.

The passes and the runtime are those of a real job. Each graph is compiled once for all the ranks of a stage.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.batches.validation import checked_batch, micro_batches
from ruda_compile.codegen.reference import ReferenceTarget
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.groups import Ranks
from ruda_compile.distributed.in_process import run_in_process
from ruda_compile.errors import MeshError
from ruda_compile.inspection.reference import Outcome
from ruda_compile.ir.facts import Facts
from ruda_compile.mesh import Mesh
from ruda_compile.runtime.budget import Budget
from ruda_compile.runtime.coordinator import Coordinator
from ruda_compile.runtime.shards import Shards, local_gradient
from ruda_compile.storage.lazy import in_memory


class InProcess:
    """`options` are `compile`'s `objective`, `statistics` and `passes`."""

    def __init__(
        self,
        model: nn.Module,
        example: Mapping[str, Any],
        mesh: Mesh,
        precision: str = "fp32",
        **options: Any,
    ) -> None:
        self._model = model
        mesh = mesh.fitted(mesh.ranks)
        firsts = range(0, mesh.ranks, mesh.stage_ranks)
        self._compilers = [
            Compiler(model, mesh, ReferenceTarget(), precision, rank, **options) for rank in firsts
        ]
        self.plan, *_ = (own.new_plan(checked_batch(example), own.trainable) for own in self._compilers)

    def step(self, batches: Sequence[Any], memory_budget: int | None = None) -> Outcome:
        """`batches` holds what each rank would give `program.step`. All ranks must get the same answer."""
        mesh = self._compilers[0].layout.mesh
        if len(batches) != mesh.ranks:
            raise MeshError(f"{mesh.call} has {mesh.ranks} ranks, but {len(batches)} were given a batch.")
        first: dict[str, Tensor] = {}

        def keep(name: str, value: Tensor, rank: int) -> None:
            if not torch.allclose(first.setdefault(name, value), value, 0, 0, equal_nan=True):
                raise MeshError(f"On {mesh.call}, rank {rank} and another differ in {name}.")

        def on_rank(ranks: Ranks) -> None:
            compiler = self._compilers[ranks.stage]

            def plan(given: list[dict[str, Any]], facts: Facts) -> list[Planned]:
                return [
                    own for batch in given for own in compiler.plan_loss(batch, compiler.trainable, facts)
                ]

            shards = Shards(
                compiler.layout, ranks, compiler.target.library, dict(compiler.model.named_parameters())
            )
            for name, value in self._model.named_parameters():
                shards.fill(name, in_memory(value))
            buffers = {name: value.clone() for name, value in compiler.model.named_buffers()}
            coordinator = Coordinator(
                shards, compiler, buffers, Budget(memory_budget) if memory_budget else None
            )
            opened = coordinator.open("step", lambda: micro_batches(batches[ranks.rank], True), plan, True)
            with torch.no_grad():
                keep("the loss", opened.step().global_mean(), ranks.rank)
                for name, parameter in shards.parameters.items():
                    if (gradient := local_gradient(parameter)) is not None:
                        keep(f"the gradient of {name}", parameter.cut.full(gradient), ranks.rank)

        run_in_process(mesh, self._compilers[0].target.library, on_rank)
        names = (name for name, _ in self._model.named_parameters())
        return Outcome(first["the loss"], {name: first.get(f"the gradient of {name}") for name in names})
