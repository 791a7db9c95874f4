"""Writes a checkpoint: a new file from each rank, then the manifest that makes them count."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ruda_compile.errors import CheckpointError
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage import extras, optimizer_state, random_state
from ruda_compile.storage.lazy import Lazy, in_memory
from ruda_compile.storage.manifest import Manifest, claim, commit, shard_name, sweep
from ruda_compile.storage.tensor_files import dtype_code, write_tensors

_UNSHARED = "Every rank must save to the same folder, on a file system that they share."


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"{path!r} is not a path. Give a folder as a str or a Path.")
    return Path(path).expanduser()


def save_checkpoint(
    shards: Shards, buffers: Mapping[str, Tensor], path: Any, optimizer: Optimizer | None, extra: Any
) -> None:
    """Collective."""
    control = shards.ranks.control
    spans = {name: shards.span(name) for name in shards.parameters}
    own: dict[str, Any] = {}

    def announce() -> tuple[Path, dict[str, Any]]:
        own.update(extras.encoded(extra))
        described = None if optimizer is None else optimizer_state.describe(optimizer, shards.parameters)
        ranges = [(span.start, span.stop) for span in spans.values()]
        return as_folder(path), {"ranges": ranges, "optimizer": described}

    folder, announced = control.agree("save", announce)

    def prepare() -> tuple[Manifest | None, str | None]:
        if control.rank:
            return None, None
        manifest = _manifest(shards, buffers, announced, extra)
        claim(folder)
        return manifest, secrets.token_hex(6)

    manifest, (save_id, *_) = control.agree("save", prepare)
    file = folder / shard_name(save_id, control.rank, control.world)

    def write() -> tuple[None, dict[str, Any]]:
        if not folder.is_dir():
            raise CheckpointError(f"There is no folder {folder} here. {_UNSHARED}")
        tensors = {f"buffer/{name}": in_memory(buffer) for name, buffer in buffers.items()}
        tensors |= _pieces(shards, optimizer, announced[control.rank]["optimizer"])
        own["random"] = random_state.snapshot(shards.ranks.device)
        checksum = write_tensors(file, tensors, {"rank": json.dumps(own)})
        return None, {"file": file.name, "bytes": file.stat().st_size, "sha256": checksum}

    try:
        _, written = control.agree("save", write)
    except BaseException:
        with suppress(OSError):
            file.unlink()
        raise

    def finish() -> tuple[None, None]:
        if manifest is not None:
            manifest.shards = written
            try:
                for rank, shard in enumerate(written):
                    if not (folder / shard["file"]).is_file():
                        raise CheckpointError(f"The file of rank {rank} is not in {folder}. {_UNSHARED}")
                commit(folder, manifest)
            finally:
                sweep(folder)
        return None, None

    control.agree("save", finish)


def _pieces(shards: Shards, optimizer: Optimizer | None, described: Any) -> dict[str, Lazy]:
    pieces: dict[str, Tensor] = {}
    for name, parameter in shards.parameters.items():
        if shards.span(name):
            pieces[f"parameter/{name}"] = parameter.local
        if optimizer is not None and (kinds := described["state"].get(name)):
            state = optimizer.state[parameter]
            for key in kinds["elementwise"] if shards.span(name) else ():
                pieces[f"optimizer/{key}/{name}"] = state[key].local
            for key in kinds.get("replicated", ()) if shards.ranks.rank == 0 else ():
                pieces[f"optimizer/{key}/{name}"] = state[key]
    return {key: in_memory(piece) for key, piece in pieces.items()}


def _manifest(
    shards: Shards, buffers: Mapping[str, Tensor], announced: list[dict[str, Any]], extra: Any
) -> Manifest:
    parameters = {}
    for index, (name, shard) in enumerate(shards.parameters.items()):
        ranges = sorted((*message["ranges"][index], rank) for rank, message in enumerate(announced))
        pieces = [
            {"shard": rank, "start": start, "stop": stop} for start, stop, rank in ranges if start < stop
        ]
        shape = shards.layout.parameters[name].shape
        parameters[name] = {"shape": shape, "dtype": dtype_code(shard.dtype), "pieces": pieces}
    described = optimizer_state.joined([message["optimizer"] for message in announced])
    return Manifest(
        step=optimizer_state.latest_step(described),
        extra=extra,
        shards=[],
        parameters=parameters,
        buffers={
            name: {"shape": each.shape, "dtype": dtype_code(each.dtype)} for name, each in buffers.items()
        },
        optimizer=described,
    )
