"""The norm of all ranks' gradients, found without waiting for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.runtime.shards import local_gradient


class GradientNorm:
    """Making one is collective. `value` is a float64 scalar on the device, equal on all ranks."""

    def __init__(self, parameters: Sequence[Any], action: str) -> None:
        cut = parameters[0].cut
        ranks, group = cut.ranks, cut.ranks.groups["all"]
        held = [parameter for parameter in parameters if parameter.grad is not None]
        self._cuts = [parameter.cut for parameter in held]
        ranks.control.agree(f"{action} of {len(held)} gradients", lambda: (None, None))
        # For each rank: the sum of its squares, and the first of its gradients that is not finite.
        parts = torch.zeros((group.size, 2), dtype=torch.float64, device=ranks.device)
        with ranks.control.guarding():
            gradients = zip(map(local_gradient, held), self._cuts, strict=True)
            if own := [gradient for gradient, its_cut in gradients if its_cut.is_original]:
                squares = cut.kernels.sums_of_squares(own)
                parts[group.index] = torch.stack([squares.sum(), squares.isfinite().int().argmin().double()])
            parts = group.all_reduce(parts)
        self.value = parts[:, 0].sum().sqrt()
        self._parts, self._arrival = parts.to("cpu", non_blocking=True), None
        if ranks.device.type == "cuda":
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(ranks.device))

    def clipping(self, max_norm: float) -> Tensor:
        """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by."""
        return (max_norm / (self.value + 1e-6)).clamp(max=1.0)

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> float:
        """Waits for the device."""
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return math.sqrt(sum(self._parts[:, 0].tolist()))

    def culprit(self) -> str:
        """After `read` gave no finite number: why not."""

        def name(rank: int, index: float) -> str:
            return str([cut.info.name for cut in self._cuts if cut.is_original_on(rank)][int(index)])

        culprits = (
            f"the gradient of {name(rank, index)} is not finite (seen in the shard of rank {rank})"
            for rank, (squares, index) in enumerate(self._parts.tolist())
            if not math.isfinite(squares) and math.isfinite(index)
        )
        return next(culprits, "the gradient norm is not finite")
