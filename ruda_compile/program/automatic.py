"""`mesh="auto"`: the planner's choice for the running ranks."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ruda_compile.distributed.control import Control
from ruda_compile.distributed.groups import local_ranks
from ruda_compile.mesh import AXES, Mesh
from ruda_compile.planning.machine import this_cluster
from ruda_compile.planning.search import Planner
from ruda_compile.planning.verdicts import verdict


def planned_mesh(
    control: Control,
    model: nn.Module,
    example: Mapping[str, Any],
    device: torch.device,
    search: Mapping[str, Any],
    memory_budget: float | None,
    **options: Any,
) -> tuple[Mesh, int]:
    """Collective. The mesh and the micro-batch size that rank 0 finds for its example, and prints.

    `search` has arguments for `Planner.choices`, and `options` those of the planner.
    """
    local = local_ranks(control)

    def choose() -> tuple[None, Any]:
        if control.rank:
            return None, None
        cluster = this_cluster(device, local).in_precision(options["precision"])
        cluster = replace(cluster, memory=memory_budget, usable_share=1) if memory_budget else cluster
        (best,) = Planner(model, example, cluster, **options).choices(control.world, **search, wanted=1)
        print(f"ruda-compile: {verdict(best, cluster)}", file=sys.stderr)
        return None, best.as_dict()

    found = control.agree("compile", choose)[1][0]
    return Mesh(**{key: found[key] for key in (*AXES, "schedule")}), found["micro_batch_size"]
