"""Reads a checkpoint into any mesh, after the ranks have checked all of it between them."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ruda_compile.checkpoint import extras, optimizer_state, random_state
from ruda_compile.checkpoint.checksums import checksum, own_sums
from ruda_compile.checkpoint.manifest import MANIFEST, parsing, read_manifest
from ruda_compile.checkpoint.saving import as_folder
from ruda_compile.distributed.control import on_every_rank
from ruda_compile.errors import CheckpointError
from ruda_compile.ir.parts import Part, parts_of
from ruda_compile.ir.sharding import Split
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.sharded_tensor import ShardedTensor
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.pieces import Piece, refill
from ruda_compile.storage.tensor_files import DTYPES, disk_errors, read_tensors

_Spec = tuple[tuple[int, ...], torch.dtype]


def load_checkpoint(
    shards: Shards, buffers: Mapping[str, Tensor], path: Any, optimizer: Optimizer | None
) -> Any:
    """Collective. Returns the `extra` that was saved."""
    control = shards.ranks.control

    def check() -> tuple[tuple[_Checkpoint, Callable[[], Any]], Any]:
        checkpoint = _Checkpoint(as_folder(path))
        with parsing(checkpoint.folder / MANIFEST):
            restore = _restorer(checkpoint, shards, buffers, optimizer)
            return (checkpoint, restore), [checkpoint.manifest.shards[0]["sha256"], optimizer is None]

    (checkpoint, restore), found = control.agree("load", check)
    for rank, other in enumerate(found):
        if other != found[0]:
            what = "different checkpoints" if other[0] != found[0][0] else "an optimizer on only one of them"
            raise on_every_rank(CheckpointError(f"rank 0 and rank {rank} were given {what}."))
    frozen = checkpoint.manifest.frozen
    sums = control.agree("load", lambda: (None, own_sums(shards, frozen)))[1] if frozen else []
    if other_name := next(
        (name for name in frozen if checksum(name, sums) != frozen[name].get("checksum")), None
    ):
        raise on_every_rank(
            CheckpointError(
                f"The checkpoint in {checkpoint.folder} leaves out its frozen weights, and was trained on "
                f"another base: {other_name} differs. Compile with the same first weights, precision and "
                "quantisation."
            )
        )
    return control.agree("load", lambda: (restore(), None))[0]


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self.open = cache(lambda index: read_tensors(folder / self.manifest.shards[index]["file"]))

    def check_fit(self, kind: str, saved: Mapping[str, Any], ours: Mapping[str, _Spec]) -> None:
        unfit = f"The checkpoint in {self.folder} is of another model"
        for name, (shape, dtype) in ours.items():
            if name not in saved:
                raise CheckpointError(f"{unfit}: it has no {kind} {name}.")
            if tuple(saved[name]["shape"]) != shape:
                raise CheckpointError(
                    f"{unfit}: its {name} has shape {saved[name]['shape']}, and this one's {list(shape)}."
                )
            found = dtype if name in self.manifest.frozen else DTYPES[saved[name]["dtype"]]
            widens = found.is_floating_point and dtype.is_floating_point and found.itemsize < dtype.itemsize
            if found != dtype and not widens:
                raise CheckpointError(
                    f"The checkpoint in {self.folder} has {name} as {found}, which this program's {dtype} "
                    "cannot hold. Compile with the precision and the dtypes that it was saved with."
                )
        if surplus := [name for name in saved if name not in ours]:
            raise CheckpointError(f"{unfit}: this one has no {kind} {surplus[0]}.")

    def check_ranges(self) -> None:
        for name, entry in self.manifest.parameters.items():
            parts = _parts(entry)
            known = all(
                piece["shard"] in range(len(self.manifest.shards))
                and piece.get("part", 0) in range(len(parts))
                for piece in entry["pieces"]
            )
            for index, part in enumerate(parts):
                own = [piece for piece in entry["pieces"] if piece.get("part", 0) == index]
                starts, stops = ([piece[end] for piece in own] for end in ("start", "stop"))
                known = known and [0, *stops] == [*starts, part.numel]
            if not known or sum(part.numel for part in parts) != math.prod(entry["shape"]):
                raise ValueError(f"the pieces of {name} do not make up the whole")

    def check_shard(self, index: int, thoroughly: bool) -> None:
        entry = self.manifest.shards[index]
        file, way_out = self.folder / entry["file"], "Copy it again, or load another checkpoint."
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. {way_out}")
        if (size := file.stat().st_size) != entry["bytes"]:
            raise CheckpointError(f"{file} is damaged: it has {size} of {entry['bytes']} bytes. {way_out}")
        if not thoroughly:
            return
        with disk_errors("read", file), file.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != entry["sha256"]:
                raise CheckpointError(f"{file} is damaged: its checksum is wrong. {way_out}")
        found = {key: (tensor.shape, tensor.dtype) for key, tensor in self.open(index)[0].items()}
        for key, spec in self._contents(index).items():
            if found.get(key) != spec:
                raise CheckpointError(f"{file} does not hold {key} as {MANIFEST} describes it. {way_out}")

    def fill(self, place: Tensor, kind: str, cut: Cut) -> Tensor:
        """With this rank's shard of a parameter or of its optimizer state."""
        name = cut.info.name
        entry = self.manifest.parameters[name]

        def read(shard: int, start: int, stop: int) -> Tensor:
            values: Tensor = self.open(shard)[0][f"{kind}/{name}"].read(start, stop)
            return values.to(place.dtype)

        parts = _parts(entry)
        pieces = [
            Piece(parts[own.get("part", 0)], range(own["start"], own["stop"]), partial(read, own["shard"]))
            for own in entry["pieces"]
        ]
        refill(place, cut.part, cut.span, entry["shape"], place.dtype, pieces)
        return place

    def _contents(self, index: int) -> dict[str, _Spec]:
        manifest = self.manifest
        states = manifest.optimizer["state"] if manifest.optimizer else {}
        contents = {
            f"buffer/{name}": (tuple(entry["shape"]), DTYPES[entry["dtype"]])
            for name, entry in manifest.buffers.items()
        }
        for name, state in states.items() if index == 0 else ():
            for key, entry in state.get("replicated", {}).items():
                contents[f"optimizer/{key}/{name}"] = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        for name, entry in manifest.parameters.items():
            moments = states[name]["elementwise"] if name in states else {}
            codes = {"parameter": entry["dtype"]} | {
                f"optimizer/{key}": code for key, code in moments.items()
            }
            for piece in entry["pieces"]:
                if piece["shard"] == index:
                    size = piece["stop"] - piece["start"]
                    contents |= {f"{kind}/{name}": ((size,), DTYPES[code]) for kind, code in codes.items()}
        return contents


def _parts(entry: Mapping[str, Any]) -> list[Part]:
    if (split := entry.get("split")) is None:
        return parts_of(entry["shape"], None, 1)
    blocks = tuple(map(tuple, split["blocks"]))
    return parts_of(entry["shape"], Split(split["dim"], split["outer"], blocks), split["parts"])


def _restorer(
    checkpoint: _Checkpoint, shards: Shards, buffers: Mapping[str, Tensor], optimizer: Optimizer | None
) -> Callable[[], Any]:
    """Do this rank's part of the checks. Only the result changes anything."""
    manifest, control, device = checkpoint.manifest, shards.ranks.control, shards.ranks.device
    parameters, infos = shards.parameters, shards.layout.parameters
    specs = {name: (tuple(infos[name].shape), shard.dtype) for name, shard in parameters.items()}
    checkpoint.check_fit("parameter", manifest.parameters | manifest.frozen, specs)
    specs = {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()}
    checkpoint.check_fit("buffer", manifest.buffers, specs)
    checkpoint.check_ranges()
    restore_optimizer = (
        None if optimizer is None else optimizer_state.restorer(optimizer, parameters, manifest.optimizer)
    )
    # Buffers, generators and `extra` are a rank's own. With another number of ranks, all take rank 0's.
    own_index = control.rank if len(manifest.shards) == control.world else 0
    for index in range(len(manifest.shards)):
        checkpoint.check_shard(index, thoroughly=index % control.world == control.rank)
    own_tensors, metadata = checkpoint.open(own_index)
    own = json.loads(metadata["rank"])
    restore_generators = random_state.restorer(own["random"], device)
    extra = extras.decoded(own)

    def moment(name: str, key: str, dtype: torch.dtype | None) -> Tensor:
        if dtype is None:
            return checkpoint.open(0)[0][f"optimizer/{key}/{name}"].full()
        moments, cut = shards.moments, shards.cuts[name]
        place = "cpu" if moments.on_host and optimizer in moments.optimizers else device
        piece = torch.empty(len(cut.span), dtype=dtype, device=place)
        return ShardedTensor(checkpoint.fill(piece, f"optimizer/{key}", cut), cut)

    def restore() -> Any:
        for name, shard in parameters.items():
            shard.grad = None
            if name in manifest.parameters:
                checkpoint.fill(shard.local, "parameter", shard.cut)
        for name in manifest.buffers:
            buffers[name].copy_(own_tensors[f"buffer/{name}"].full())
        if restore_optimizer:
            restore_optimizer(moment)
        restore_generators()
        return extra

    return restore
