"""Makes all ranks raise on a fault that one of them recorded on its device."""

from collections.abc import Sequence

import torch

from ruda_compile.codegen.context import Check
from ruda_compile.errors import BatchError
from ruda_compile.ops.checks import fault_text
from ruda_compile.runtime.communication import Communication


def agree_on_faults(communication: Communication, checks: Sequence[Check]) -> None:
    """Collective, and waits for the device. The first fault is named, since later ones may follow from it."""

    def raise_the_first() -> tuple[None, None]:
        found = torch.stack([check.found for check in checks]).tolist() if checks else []
        if any(found):
            raise BatchError(fault_text(*checks[found.index(True)][1:]))
        return None, None

    ranks = communication.shards.ranks
    ranks.control.settle(ranks.device)
    try:
        ranks.control.agree("check", raise_the_first)
    except BatchError:
        # The earlier micro-batches' gradients are then whole, also those that a memory budget held back.
        communication.finish()
        raise
