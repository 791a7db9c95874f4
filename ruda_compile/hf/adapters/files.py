"""Turns a saved adapter's tensors into the model's and back, by peft's own rules."""

import copy
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.hf.bare import Bare, first_names, is_instance, like, shell_of, tensors_of, weightless
from ruda_compile.hf.conversions import to_stored
from ruda_compile.hf.peft_settings import configs_of, rewrites_base
from ruda_compile.storage.lazy import Lazy, in_memory
from ruda_compile.storage.model_folders import ADAPTER_CONFIG, ModelFolder
from ruda_compile.support.patches import patched

# These do not change what an adapter computes, or they show in its tensors' names.
_FREE_SETTINGS = {
    *("inference_mode", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "task_type"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out"),
}


def read_adapter(model: Any, bare: Bare, adapter: str, folder: ModelFolder) -> tuple[dict[str, Lazy], ...]:
    """The adapter's own tensors by their first names, and by bare key any of the base's that it holds too."""
    entries, unused = _as_peft_loads(model, bare, adapter, folder)
    tensors, names = tensors_of(model), first_names(model)
    base_keys = {name: key for key, name in bare.state_keys(model).items()}
    own: dict[str, Lazy] = {}
    base: dict[str, Lazy] = {}
    for key, values in entries.items():
        if key in base_keys:
            base |= dict.fromkeys(bare.aliases[base_keys[key]], in_memory(values))
        elif key in tensors:
            if values.shape != tensors[key].shape:
                shapes = f"{list(values.shape)} there, but {list(tensors[key].shape)} in the model"
                raise _misfit(folder, f"{key} is {shapes}")
            own[names[id(tensors[key])]] = in_memory(values)
    placed = {id(values) for key, values in entries.items() if key in base_keys or key in tensors}
    if surplus := [key for key, values in (entries | unused).items() if id(values) not in placed]:
        raise _misfit(folder, f"the model has no place for {surplus[0]}")
    for name, _ in model.named_parameters():
        if name not in own and name not in base_keys and adapter in configs_of(model, name):
            raise _misfit(folder, f"it lacks {name}")
    return own, base


def _as_peft_loads(
    model: Any, bare: Bare, adapter: str, folder: ModelFolder
) -> tuple[dict[str, Tensor], ...]:
    """What peft would load under each key, and the file's tensors that must be among those."""
    import peft

    place, shell = str(folder.adapter_file().parent), shell_of(model, weightless)
    paths, entries = {id(module): path for path, module in shell.named_modules()}, {}

    def record(module: nn.Module, state: Mapping[str, Tensor], *_: Any, **__: Any) -> Any:
        entries.update({f"{paths[id(module)]}.{key}".lstrip("."): each for key, each in state.items()})
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    try:
        config = peft.PeftConfig.from_pretrained(place)
        _require_settings(folder, config, model.peft_config[adapter])
        shell.peft_config[adapter] = config
        renames = getattr(bare.model, "_checkpoint_conversion_mapping", None)
        # The file is mapped, so a rank still reads only its own ranges.
        stored = peft.load_peft_weights(place, "cpu", None if config.is_prompt_learning else renames)
        stored = {key.removeprefix(file_prefix(model)): each for key, each in stored.items()}
        with patched("torch.nn:Module", load_state_dict=record):
            peft.set_peft_model_state_dict(shell, dict(stored), adapter)
    except CheckpointError:
        raise
    except Exception as error:
        raise _misfit(folder, f"peft fails with {type(error).__name__}: {error}") from error
    converted = set(map(id, entries.values())) - set(map(id, stored.values()))
    return entries, {} if converted else stored


def _require_settings(folder: ModelFolder, saved: Any, own: Any) -> None:
    rewrites = rewrites_base(saved) or rewrites_base(own)
    settings = own.to_dict()
    for key, value in sorted(saved.to_dict().items(), key=lambda item: item[0] != "peft_type"):
        if key in _FREE_SETTINGS or "dropout" in key or (key.startswith("init_") and not rewrites):
            continue
        theirs, ours = _plain(value), _plain(settings.get(key))
        # peft adds patterns of its own when it joins the adapters of single experts.
        if theirs != ours and not (
            key.endswith("_pattern") and (theirs or {}).items() <= (ours or {}).items()
        ):
            raise _misfit(folder, f"its {ADAPTER_CONFIG} has {key}={theirs!r}, and the model's {ours!r}")


def _plain(value: Any) -> Any:
    """As JSON gives it back."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return sorted(value) if isinstance(value, set) else list(map(_plain, value))
    return value


def _misfit(folder: ModelFolder, how: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter in {folder.name} does not fit the model's: {how}. Wrap the model with "
        "peft.PeftModel.from_pretrained and this folder, before any rc.quantize."
    )


def adapter_contents(
    model: Any, bare: Bare, adapter: str, tensors: Mapping[str, Lazy]
) -> tuple[dict[str, Lazy], set[str]]:
    """What peft would save, by its keys in the file, and the names of the tensors that went into that."""
    from peft import get_peft_model_state_dict

    names, base = first_names(model), set(bare.state_keys(model).values())

    def attempt(whole: set[str]) -> tuple[dict[str, Lazy], set[str]]:
        stand_ins = {
            id(each): like(each, tensors[name].full()) if name in whole else weightless(each)
            for name, each in (*model.named_parameters(), *model.named_buffers())
        }
        behind = {id(each): names[key] for key, each in stand_ins.items()}
        shell = shell_of(model, lambda tensor: stand_ins[id(tensor)]).eval()
        with torch.no_grad():
            chosen = get_peft_model_state_dict(shell, shell.state_dict(keep_vars=True), adapter)
        if computed := [key for key, each in chosen.items() if id(each) not in behind and each.is_meta]:
            raise ValueError(f"it computes {computed[0]} from whole weights")
        contents = {
            key: tensors[behind[id(each)]] if id(each) in behind else in_memory(each)
            for key, each in chosen.items()
        }
        return contents, whole | {behind[id(each)] for each in chosen.values() if id(each) in behind}

    try:
        return attempt(set())
    except Exception:
        pass  # some methods save what they compute from their tensors, as prefix tuning does
    try:
        return attempt({name for name in names.values() if name not in base and name in tensors})
    except Exception as error:
        raise UnsupportedError(
            f"peft cannot save the adapter {adapter!r} from shards ({error}). Use merge=True or program.save."
        ) from error


def as_peft_finds(bare: Bare, config: Any, contents: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
    """peft renames keys as it loads them, and for some models it then misses those that it saves itself."""
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
    except ImportError:  # an older peft, which renames nothing
        return contents

    def lost(tensors: Mapping[str, Lazy]) -> set[str]:
        shapes = {key: each.meta() for key, each in tensors.items()}
        found = convert_peft_adapter_state_dict_for_transformers(bare.model, copy.deepcopy(config), shapes)
        return contents.keys() - found.keys()

    if not (missed := lost(contents)):
        return contents
    renamed = {key: each for key, each in contents.items() if key not in missed}
    renamed |= to_stored(bare.model, {key: contents[key] for key in missed})
    if lost(renamed):
        raise UnsupportedError(
            f"peft would not load {min(missed)} back into this model. Use merge=True or program.save, or "
            "leave that layer without an adapter."
        )
    return renamed


def file_prefix(model: nn.Module) -> str:
    """What a file's keys have before the model's own, which transformers' `add_adapter` leaves unwrapped."""
    return "" if is_instance(model, "peft.peft_model", "PeftModel") else "base_model.model."


def adapter_folder(folder: Path, adapter: str) -> Path:
    if Path(adapter).name != adapter or adapter == "..":
        raise CheckpointError(f"The adapter's name {adapter!r} cannot name a folder. Rename it.")
    return folder if adapter == "default" else folder / adapter
