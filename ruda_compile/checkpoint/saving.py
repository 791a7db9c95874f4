"""Writes a checkpoint: a new file from each rank, then the manifest that makes them count."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ruda_compile.checkpoint import extras, optimizer_state, random_state
from ruda_compile.checkpoint.checksums import checksum, own_sums
from ruda_compile.checkpoint.manifest import Manifest, claim, commit, shard_name, sweep
from ruda_compile.distributed.control import Control
from ruda_compile.errors import CheckpointError
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import in_memory
from ruda_compile.storage.tensor_files import dtype_code, write_tensors

UNSHARED = "Every rank must save to the same folder, on a file system that they share."


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"{path!r} is not a path. Give a folder as a str or a Path.")
    return Path(path).expanduser()


class Save(NamedTuple):
    """A save that the ranks have agreed on. `files` has each rank's, and only rank 0 has the `manifest`.

    `tensors` are this rank's live ones, and not copies.
    """

    folder: Path
    files: list[str]
    manifest: Manifest | None
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def begin_save(
    shards: Shards,
    buffers: Mapping[str, Tensor],
    path: Any,
    optimizer: Optimizer | None,
    extra: Any,
    frozen: bool,
) -> Save:
    """Collective. Makes every check, and writes nothing yet."""
    control = shards.ranks.control
    # A parameter that was frozen only lately has been trained, which its optimizer state shows.
    stepped = {name for name, each in shards.parameters.items() if optimizer and optimizer.state.get(each)}
    saved = _saved_names(shards.parameters, frozen) | stepped
    left_out = [name for name in shards.parameters if name not in saved]
    own: dict[str, Any] = {}

    def announce() -> tuple[Path, dict[str, Any]]:
        own.update(extras.encoded(extra))
        described = None if optimizer is None else optimizer_state.describe(optimizer, shards.parameters)
        sums = own_sums(shards, left_out)
        return as_folder(path), {"optimizer": described, "sums": sums}

    folder, announced = control.agree("save", announce)

    def prepare() -> tuple[tuple[Manifest | None, dict[str, Tensor]], str | None]:
        tensors = {f"buffer/{name}": buffer for name, buffer in buffers.items()}
        tensors |= _pieces(shards, saved, optimizer, announced[control.rank]["optimizer"])
        own["random"] = random_state.snapshot(shards.ranks.device)
        if control.rank:
            return (None, tensors), None
        manifest = _manifest(shards, buffers, announced, json.loads(json.dumps(extra)))
        claim(folder)
        return (manifest, tensors), secrets.token_hex(6)

    (manifest, tensors), (save_id, *_) = control.agree("save", prepare)
    files = [shard_name(save_id, rank, control.world) for rank in range(control.world)]
    return Save(folder, files, manifest, tensors, {"rank": json.dumps(own)})


def complete_save(control: Control, save: Save) -> None:
    """Collective. Returns when the checkpoint is whole."""
    try:
        _, written = control.agree("save", lambda: (None, write_shard(save, control.rank)))
    except BaseException:
        with suppress(OSError):
            (save.folder / save.files[control.rank]).unlink()
        raise

    def finish() -> tuple[None, None]:
        if save.manifest is not None:
            commit_shards(save.folder, save.manifest, written)
        return None, None

    control.agree("save", finish)


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder} here. {UNSHARED}")


def write_shard(save: Save, rank: int) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    require_folder(save.folder)
    file = save.folder / save.files[rank]
    digest = write_tensors(file, {key: in_memory(each) for key, each in save.tensors.items()}, save.metadata)
    return {"file": file.name, "bytes": file.stat().st_size, "sha256": digest}


def commit_shards(folder: Path, manifest: Manifest, written: list[dict[str, Any]]) -> None:
    manifest.shards = written
    try:
        for rank, shard in enumerate(written):
            if not (folder / shard["file"]).is_file():
                raise CheckpointError(f"The file of rank {rank} is not in {folder}. {UNSHARED}")
        commit(folder, manifest)
    finally:
        sweep(folder)


def checkpoint_bytes(program: nn.Module, frozen: bool, ranks: int) -> int:
    """With AdamW's state. Each rank writes its own buffers."""
    parameters = dict(program.named_parameters())
    saved = [parameters[name] for name in _saved_names(parameters, frozen)]
    sizes = [each.numel() * each.element_size() * (3 if each.requires_grad else 1) for each in saved]
    return sum(sizes) + ranks * sum(buffer.nbytes for buffer in program.buffers())


def _saved_names(parameters: Mapping[str, Tensor], frozen: bool) -> set[str]:
    """peft freezes the original of a module that it trains whole. It may be a new head, in no file."""
    return {
        name
        for name, each in parameters.items()
        if frozen or each.requires_grad or ".original_module." in name
    }


def _pieces(
    shards: Shards, saved: set[str], optimizer: Optimizer | None, described: Any
) -> dict[str, Tensor]:
    pieces: dict[str, Tensor] = {}
    for name, parameter in shards.parameters.items():
        is_holder = parameter.cut.span and parameter.cut.is_original
        if is_holder and name in saved:
            pieces[f"parameter/{name}"] = parameter.local
        if optimizer is not None and (kinds := described["state"].get(name)):
            state = optimizer.state[parameter]
            for key in kinds["elementwise"] if is_holder else ():
                pieces[f"optimizer/{key}/{name}"] = state[key].local
            for key in kinds.get("replicated", ()) if shards.ranks.rank == 0 else ():
                pieces[f"optimizer/{key}/{name}"] = state[key]
    return pieces


def _pieces_of(cut: Cut) -> dict[str, Any]:
    split, parts = cut.info.split, cut.info.parts
    found = sorted(
        (rank % parts, cut.span_of(rank).start, cut.span_of(rank).stop, rank) for rank in cut.holders
    )
    pieces = [
        {"shard": rank, **({"part": part} if split else {}), "start": start, "stop": stop}
        for part, start, stop, rank in found
    ]
    return {"pieces": pieces} | ({"split": {**split._asdict(), "parts": parts}} if split else {})


def _manifest(
    shards: Shards, buffers: Mapping[str, Tensor], announced: list[dict[str, Any]], extra: Any
) -> Manifest:
    if any(message["sums"].keys() != announced[0]["sums"].keys() for message in announced):
        raise CheckpointError("The ranks would leave out different parameters. Freeze the same ones on all.")
    parameters, frozen = {}, {}
    for name, shard in shards.parameters.items():
        shape = shards.layout.parameters[name].shape
        if name in announced[0]["sums"]:
            frozen[name] = {"shape": shape, "checksum": checksum(name, [each["sums"] for each in announced])}
            continue
        parameters[name] = {"shape": shape, "dtype": dtype_code(shard.dtype), **_pieces_of(shard.cut)}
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
        frozen=frozen,
    )
