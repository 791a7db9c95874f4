"""Makes all ranks raise on a fault that one of them recorded on its device."""

from collections.abc import Sequence

import torch

from ruda_compile.codegen.context import Check
from ruda_compile.errors import BatchError
from ruda_compile.ops.checks import fault_text
from ruda_compile.runtime.communication import Communication


def agree_on_faults(communication: Communication, checks: Sequence[tuple[int, Check]]) -> None:
    """Collective, and waits for the device. The first fault is named, since later ones may follow from it.

    Each check comes with the rank that brought its micro-batch.
    """

    def raise_the_first() -> tuple[None, None]:
        found = torch.stack([check.found for _, check in checks]).tolist() if checks else []
        if any(found):
            owner, check = checks[found.index(True)]
            whose = "" if owner == ranks.rank else f"in the batch of rank {owner}: "
            raise BatchError(whose + fault_text(*check[1:]))
        return None, None

    ranks = communication.shards.ranks
    ranks.control.settle(ranks.device)
    try:
        ranks.control.agree("check", raise_the_first)
    except BatchError:
        # The earlier micro-batches' gradients are then whole, also those that a memory budget held back.
        communication.finish()
        raise
