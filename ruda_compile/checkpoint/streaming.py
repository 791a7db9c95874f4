"""Lets rank 0 read unsharded parameters a range at a time, which the other ranks send on request."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ruda_compile.ir.layout import ParameterInfo
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import Lazy, made_whole
from ruda_compile.storage.pieces import Piece, assembled

_DONE = -1
_OPERATION = "transfer of weights to rank 0"


def on_rank_0(shards: Shards, action: str, work: Callable[[dict[str, Lazy]], int]) -> int:
    """Collective. Rank 0 runs `work` on the parameters by name, and all get its result or its error."""
    control, local_shards = shards.ranks.control, list(map(shards.local, shards.parameters))

    def own_part(index: int, start: int, stop: int) -> Tensor:
        return local_shards[index][start:stop].cpu()

    def request(rank: int, *numbers: int) -> tuple[int, Tensor]:
        return rank, torch.tensor(numbers, device="cpu")

    def read(rank: int, index: int, start: int, stop: int) -> Tensor:
        if rank == 0:
            return own_part(index, start, stop)
        values = torch.empty(stop - start, dtype=local_shards[index].dtype, device="cpu")
        control.transfer(_OPERATION, [request(rank, index, start, stop)], [(rank, values)])
        return values

    def unsharded(index: int, cut: Cut) -> Lazy:
        pieces = [
            Piece(cut.info.part(rank), cut.span_of(rank), partial(read, rank, index)) for rank in cut.holders
        ]
        pieces.sort(key=lambda piece: piece.span.start)
        return _as_in_model(cut.info, assembled(cut.info.shape, local_shards[index].dtype, pieces))

    def lead() -> tuple[None, int]:
        try:
            return None, work(
                {name: unsharded(index, shards.cuts[name]) for index, name in enumerate(shards.parameters)}
            )
        finally:
            if not control.broken:
                control.transfer(_OPERATION, [request(rank, _DONE, 0, 0) for rank in range(1, control.world)])

    def serve() -> tuple[None, int]:
        wanted = torch.zeros(3, dtype=torch.int64, device="cpu")
        with control.guarding():
            while True:
                control.transfer(_OPERATION, receives=[(0, wanted)])
                if wanted[0] == _DONE:
                    return None, 0
                control.transfer(_OPERATION, sends=[(0, own_part(*wanted.tolist()))])

    return int(control.agree(action, serve if control.rank else lead)[1][0])


def _as_in_model(info: ParameterInfo, stored: Lazy) -> Lazy:
    """Only adapters of experts differ, and they are small."""
    if info.model_shape is None:
        return stored
    return made_whole({"": info.as_in_model(stored.meta())}, lambda: {"": info.as_in_model(stored.full())})[
        ""
    ]
