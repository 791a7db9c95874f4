"""Weights as transformers lays them out: one safetensors file, or several and an index."""

import copy
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ruda_compile.errors import CheckpointError
from ruda_compile.storage.lazy import Lazy
from ruda_compile.storage.tensor_files import disk_errors, raw_bytes, read_tensors, write_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_STAGING = ".ruda-compile-partial"
_LARGEST_FILE_BYTES = 50 * 10**9  # as in transformers
_SAMPLED_TENSORS = 500


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and not Path(source).exists() and bool(_HUB_NAME.fullmatch(source))


class ModelFolder:
    """A folder, a single safetensors file, or a model on the hub, whose files are fetched when asked for.

    Without `fetch`, a hub model has only the files that this machine has fetched before.
    """

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, fetch: bool = True
    ) -> None:
        self.digest, self._revision, self._fetch, self._subfolder = "", revision, fetch, ""
        self.remote = is_hub_name(source)
        self.name = str(source) if self.remote else str(Path(source).expanduser().absolute())
        if not self.remote and not Path(self.name).exists():
            raise CheckpointError(f"There is no folder {source}. weights= takes a folder or a hub name.")

    def inside(self, subfolder: str) -> "ModelFolder":
        inner = copy.copy(self)
        inner._subfolder = f"{self._subfolder}{subfolder}/"
        return inner

    def holds_model(self) -> bool:
        return bool(self.file("config.json") or self.file(_SINGLE) or self.file(_INDEX))

    def file(self, name: str) -> Path | None:
        name = self._subfolder + name
        if not self.remote:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            found = hf_hub_download(
                self.name, name, revision=self._revision, local_files_only=not self._fetch
            )
            return Path(found)
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(
                f"{self.name} is not a folder, and the hub did not give its {name}: "
                f"{str(error).strip().partition(chr(10))[0]} Check the name and the connection."
            ) from error

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (file := self.file(name)) is None:
            return {}
        try:
            with disk_errors("read", file):
                return {**json.loads(file.read_bytes())}
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{file} is damaged ({error}). Copy or download it again.") from error

    def adapter_file(self) -> Path:
        """It is known to be whole, and its config lies beside it."""
        if (file := self.file(ADAPTER_WEIGHTS)) is None:
            raise CheckpointError(
                f"The adapter in {self.name} has no {ADAPTER_WEIGHTS}. Load it with peft and save it again."
            )
        self.digest = _sampled_digest(read_tensors(file)[0])
        return file

    def tensors(self, extra_files: Iterable[str] = ()) -> dict[str, Lazy]:
        """Some models keep a head in `extra_files`, which need not exist."""
        tensors: dict[str, Lazy] = {}
        for file in dict.fromkeys([*self._weight_files(), *filter(None, map(self.file, extra_files))]):
            found = read_tensors(file)[0]
            if twice := found.keys() & tensors.keys():
                raise CheckpointError(f"{min(twice)} is in {file} and in another file. Remove the stale one.")
            tensors |= found
        self.digest = _sampled_digest(tensors)
        return tensors

    def _weight_files(self) -> list[Path]:
        if not self.remote and Path(self.name).is_file():
            return [Path(self.name)]
        named = str(self.json("config.json").get("transformers_weights") or "")
        if named.endswith(".safetensors"):
            return self._listed([named], "config.json")
        if not named and (single := self.file(_SINGLE)):
            return [single]
        if index := self.json(named or _INDEX):
            listed = index.get("weight_map")
            names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
            return self._listed(names, named or _INDEX)
        if self.file(ADAPTER_CONFIG):
            raise CheckpointError(
                f"{self.name} holds a peft adapter, but no base. Give weights=[base, adapter]."
            )
        if not self.remote and self.file("manifest.json"):
            raise CheckpointError(
                f"{self.name} is a checkpoint. Compile without weights=, then program.load."
            )
        if not self.remote and (files := sorted(Path(self.name).glob("*.safetensors"))):
            return files
        raise CheckpointError(
            f"Found no safetensors weights in {self.name}. Check the name; for weights in another format, "
            "load the model with from_pretrained and compile it without weights=."
        )

    def _listed(self, names: list[str], lister: str) -> list[Path]:
        if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise CheckpointError(f"{self.name}/{lister} is damaged: it must list files in its folder.")
        return [self.file(name) or Path(self.name, name) for name in names]


def _sampled_digest(tensors: Mapping[str, Lazy]) -> str:
    """Tells two sets of weights apart, without reading much of them."""
    digest, names = hashlib.sha256(), sorted(tensors)
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        middle = tensors[name].numel // 2
        sample = tensors[name].read(middle, min(middle + 64, tensors[name].numel))
        digest.update(name.encode() + raw_bytes(sample).numpy().tobytes())
    return digest.hexdigest()[:12]


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write files, which replace their namesakes in `folder` once all are whole."""
    staging = folder / _STAGING
    try:
        with disk_errors("write to", folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            written = {file.relative_to(staging) for file in staging.rglob("*") if file.is_file()}
            for name in written:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
            if any(_WEIGHTS.fullmatch(str(name)) for name in written):
                # transformers would prefer an old single file to a new index.
                for file in list(folder.iterdir()):
                    if _WEIGHTS.fullmatch(file.name) and Path(file.name) not in written:
                        file.unlink()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_weights(folder: Path, tensors: Mapping[str, Lazy]) -> None:
    files: list[dict[str, Lazy]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if files[-1] and filled + tensor.nbytes > _LARGEST_FILE_BYTES:
            files.append({})
            filled = 0
        files[-1][name] = tensor
        filled += tensor.nbytes
    places: dict[str, str] = {}
    for number, contents in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else _SINGLE
        write_tensors(folder / name, contents, {"format": "pt"})
        places |= dict.fromkeys(contents, name)
    if len(files) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
