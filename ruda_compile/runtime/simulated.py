"""Ranks that do not exist: torch's fake process group lets one process run a step of a job of any size."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from ruda_compile.runtime.transport import Collectives


class Simulated(Collectives):
    """Makes the calls that NCCL would get. Sizes are real, and values mean nothing."""

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Each peer sends back what it was sent, so the counts that size the next exchange stay sound."""
        result = super().all_to_all(rows, sent, received)()
        if result.shape == rows.shape:
            result.copy_(rows)
        return lambda: result


def is_simulated() -> bool:
    return dist.is_initialized() and dist.get_backend() == "fake"
