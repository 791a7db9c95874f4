"""Temporary replacements. `PATCHED` lists every name of a library that the project ever replaces."""

import pkgutil
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any
from unittest import mock

# By owner: the names, and what their replacements are for. Each is undone before the call that made it
# returns.
PATCHED = {
    "math": {"*": "follow a changing number through the model's arithmetic"},
    "os": {"urandom": "notice a draw in the forward"},
    "random": {"_urandom": "notice a draw in the forward"},
    "random:Random": {"seed": "notice a draw in the forward"},
    "torch": {"_check_with _check_tensor_all_with": "decide the model's checks on the real batch"},
    "torch._subclasses.fake_tensor:FakeTensor": {"tolist numpy": "give values that follow from the batch"},
    "torch:SymBool": {"__bool__ __int__": "record the model's comparisons of sizes"},
    "torch._ops:OpOverload": {"redispatch": "trace the autograd function of a custom operator"},
    "torch.autograd:Function": {"apply": "keep the model's autograd functions as one operator"},
    "torch.autograd.function:FunctionMeta": {"__getattribute__": "catch an alias of `apply`"},
    "torch.autograd.function:_SingleLevelFunction": {"apply": "as for `Function`, before torch 2.14"},
    "torch.jit:ScriptFunction": {"__call__": "trace a scripted function's Python"},
    "torch.nn:Module": {
        "__getattribute__": "record the attributes that a block reads",
        "load_state_dict": "see what peft would load",
    },
    "torch.nn.functional": {"linear scaled_dot_product_attention": "trace inside multi-head attention"},
    "torch.nn.modules.transformer": {"_detect_is_causal_mask": "keep it from reading a mask's values"},
    "transformers:PreTrainedModel": {"warn_if_padding_and_no_attention_mask": "probe without token values"},
    "transformers.masking_utils": {
        "ALL_MASK_ATTENTION_FUNCTIONS": "keep a mask as one operator",
        "sliding_window_causal_mask_function sliding_window_bidirectional_mask_function "
        "chunked_causal_mask_function": "know a mask's spans",
        "find_packed_sequence_indices": "skip or detect the search for packed documents",
    },
    "transformers.models.*": {
        "select_indexer_tokens select_compression_indices": "keep the samples apart",
        "get_*": "run on the host what follows from the images' sizes",
        "is_flash_attention_requested ALL_ATTENTION_FUNCTIONS": "attend to all images in one call",
    },
    "transformers.models.reformer.*": {"_ReversibleFunction": "trace reversible layers as ordinary ones"},
    "triton.runtime.interpreter": {"_patch_lang_tensor": "convert scalars as a GPU does"},
    "triton.runtime.interpreter:InterpreterBuilder": {"cast_impl create_dot": "round as a GPU does"},
    "triton.runtime.interpreter:InterpretedFunction": {"__call__": "interpret helper functions"},
    "triton.runtime.jit:JITFunction": {"__call__": "interpret helper functions"},
}


def patched(owner: str, **values: Any) -> AbstractContextManager[Any]:
    """Replaces names in a library's module or class, which `PATCHED` has to list."""
    entries = (names for pattern, names in PATCHED.items() if fnmatchcase(owner, pattern))
    listed = [name for names in entries for group in names for name in group.split()]
    if unlisted := [name for name in values if not any(fnmatchcase(name, each) for each in listed)]:
        raise LookupError(f"PATCHED does not list {unlisted[0]} of {owner}.")
    return mock.patch.multiple(pkgutil.resolve_name(owner), create=True, **values)


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """Replaces an attribute of one object, such as a traced layer, or of the project's own code."""
    home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    if isinstance(owner, ModuleType | type) and not home.startswith("ruda_compile"):
        raise LookupError(f"{owner} is a library's. List it in PATCHED, and use `patched`.")
    return mock.patch.object(owner, name, value)


# Replaces entries of a dict, and afterwards restores all of it.
replaced_items = mock.patch.dict
