"""The all-to-alls of expert parallelism, as a generated program calls them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_compile.distributed.transport import Transport
from ruda_compile.runtime.resharding import ReshardingContext


class AllToAllPlan(NamedTuple):
    """How many tokens go to, and come from, each rank of the layer's expert axis."""

    group: Transport
    sent: list[int]
    received: list[int]
    received_pairs: Tensor


class AllToAllContext(ReshardingContext):
    def wait(self, pending: Callable[[], Any]) -> Any:
        return pending()

    def all_to_all_counts(self, counts: Tensor, variant: str) -> tuple[AllToAllPlan, int, int, int]:
        group = self.ranks.expert_group(len(counts))
        counts, one_each = counts.contiguous(), [1] * group.size
        arrived = group.all_to_all(counts, one_each, one_each)()
        # The layer's one wait for the device: buffers and splits must be known on the host.
        sent, _, received, pairs = torch.cat([counts, arrived], 1).T.tolist()
        return AllToAllPlan(group, sent, received, arrived[:, 1]), sum(sent), sum(received), sum(pairs)

    def received_pairs(self, plan: AllToAllPlan, counts: Tensor) -> Tensor:
        return plan.received_pairs.contiguous()

    def start_all_to_all(self, rows: Tensor, plan: AllToAllPlan, phase: str) -> Callable[[], Tensor]:
        outward = phase in ("dispatch", "return gradient")
        sent, received = (plan.sent, plan.received) if outward else (plan.received, plan.sent)
        return plan.group.all_to_all(rows.contiguous(), sent, received)
