"""Checks at compile time that all ranks have the same model and options."""

import hashlib
import json
import warnings
import zlib
from collections.abc import Mapping

import torch

from ruda_compile.distributed.control import Control, on_every_rank
from ruda_compile.errors import MeshError
from ruda_compile.storage.lazy import Lazy
from ruda_compile.storage.tensor_files import raw_bytes


def require_equal(control: Control, facts: Mapping[str, str]) -> None:
    """Collective. Raises on every rank, naming the first fact that differs."""
    digest = hashlib.sha256(json.dumps(list(facts.items())).encode()).hexdigest()
    digests = control.agree("compile", lambda: (None, digest))[1]
    rank = next((rank for rank, other in enumerate(digests) if other != digests[0]), None)
    if rank is None:
        return
    tables = control.all_gather(facts if control.rank in (0, rank) else None, "compile")
    first, other = tables[0], tables[rank]
    key = next((key for key in first | other if first.get(key) != other.get(key)), None)
    difference = (
        f"{key} ({other.get(key, 'absent')} against {first.get(key, 'absent')})"
        if key
        else "order of the model's parameters"
    )
    raise on_every_rank(
        MeshError(
            f"rank {rank} and rank 0 disagree on the {difference}. Compile the same model with the same "
            "options on every rank."
        )
    )


def differing(control: Control, tensors: Mapping[str, Lazy]) -> list[str]:
    """Collective. The names of the tensors that only some ranks have, or that have different values."""
    if control.world == 1:
        return []
    _, sums = control.agree("compile", lambda: (None, {name: _checksum(tensors[name]) for name in tensors}))
    names = sorted({name for other in sums for name, _ in other.items() ^ sums[0].items()})
    # A model that has its values on rank 0 alone is a usual way to save memory, and nothing is lost.
    lost = sorted({name for other in sums for name, _ in other.items() - sums[0].items()})
    if lost and control.rank == 0:
        warnings.warn(
            f"The ranks have different values for {len(lost)} of the model's tensors, such as {lost[0]}. "
            "All take rank 0's. To avoid this, call torch.manual_seed before building the model.",
            stacklevel=4,
        )
    return names


def _checksum(tensor: Lazy) -> int:
    checksum = 0
    for chunk in tensor.chunks():
        # Ranks may hold the same weights in different widths.
        wide = (
            chunk.to(torch.promote_types(chunk.dtype, torch.float32)) if chunk.is_floating_point() else chunk
        )
        checksum = zlib.crc32(raw_bytes(wide).numpy().data, checksum)
    return checksum
