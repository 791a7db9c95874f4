"""safetensors files, read by range and written in chunks.

The library maps whole files, whose pages count as the process's memory, and writes only what is in memory.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ruda_compile.errors import CheckpointError
from ruda_compile.storage.lazy import Lazy

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_code(dtype: torch.dtype) -> str:
    if dtype not in _CODES:
        raise CheckpointError(f"safetensors files cannot hold {dtype} tensors. Use another dtype.")
    return _CODES[dtype]


@contextmanager
def disk_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


def read_tensors(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The file's tensors and its metadata. Only the header is read."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy or download it again.")
    with disk_errors("read", path), path.open("rb") as file:
        try:
            with safe_open(path, "np"):  # checks the header against the file's size
                pass
        except SafetensorError as error:
            raise CheckpointError(f"{path} is damaged ({error}). Copy or download it again.") from error
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise CheckpointError(f"{path} stores {name} as {entry['dtype']}. Convert it to bf16 first.")
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = Lazy(tuple(entry["shape"]), dtype, partial(_read, path, offset, dtype))
    return tensors, metadata


def _read(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    values = torch.empty(stop - start, dtype=dtype, device="cpu")
    if stop > start:
        with disk_errors("read", path), path.open("rb") as file:
            file.seek(offset + start * dtype.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise CheckpointError(f"{path} was cut short while it was being read.")
    return values


def write_tensors(path: Path, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> str:
    """Write a new file through to the disk, and return its SHA-256."""
    # Wide elements come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": dtype_code(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    digest = hashlib.sha256(header)
    with disk_errors("write", path), path.open("xb") as file:
        file.write(header)
        for _, tensor in ordered:
            for chunk in tensor.chunks():
                digest.update(raw := raw_bytes(chunk).numpy().data)
                file.write(raw)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def raw_bytes(flat: Tensor) -> Tensor:
    # A single element counts as contiguous whatever its stride, but cannot then change its type.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
