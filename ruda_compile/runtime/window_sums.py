"""The sums over all ranks and micro-batches that a loss is a function of."""

from torch import Tensor

from ruda_compile.runtime.transport import Transport


class WindowSums:
    """Until `closing`, each round only adds its own sums, and its results are of no use. The closing round
    completes them over the ranks, and every later round reads that total.

    With `per_round`, each round instead takes the total over the ranks of its own sums.
    """

    def __init__(self, group: Transport, per_round: bool) -> None:
        self._group, self._per_round = group, per_round
        self.closing = False
        self._partial: Tensor | None = None
        self._total: Tensor | None = None

    def add(self, sums: Tensor) -> Tensor:
        if self._per_round:
            return self._group.all_reduce(sums.clone())
        if self._total is None:
            self._partial = sums.clone() if self._partial is None else self._partial + sums
            if not self.closing:
                return self._partial
            self._total = self._group.all_reduce(self._partial)
        return self._total
