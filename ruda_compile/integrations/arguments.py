"""Turns `TrainingArguments` into the options of `compile`, and refuses those that a program cannot honour."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ruda_compile.distributed.control import connect
from ruda_compile.errors import MeshError, UnsupportedError
from ruda_compile.hf.conventions import usual_dtype

_BY_MESH = "The program shards the model itself. Leave it out, and arrange the ranks with mesh=."
_BY_BUDGET = 'The compiler chooses what to keep. Leave it out, or set compile_options={"memory_budget": ...}.'
_OWN_KERNELS = "The step runs on generated kernels. Leave it out."
# By field: why it cannot be set.
_REFUSED = {
    "fsdp": _BY_MESH,
    "deepspeed": _BY_MESH,
    "parallelism_config": _BY_MESH,
    "fp16": "A program computes in fp32 or bf16. Use bf16=True.",
    "fp16_full_eval": "Evaluation has the precision of training. Leave it out.",
    "bf16_full_eval": "Evaluation has the precision of training. Leave it out, and use bf16=True.",
    "use_liger_kernel": _OWN_KERNELS,
    "torch_compile_mode": _OWN_KERNELS,
    "auto_find_batch_size": _BY_BUDGET,
    "activation_offloading": _BY_BUDGET,
    "ddp_bucket_cap_mb": "Gradients are reduced block by block. Leave it out.",
    "ddp_broadcast_buffers": "Each rank updates its buffers alike, so none is broadcast. Leave it out.",
    "save_on_each_node": "The ranks write one checkpoint together. Give an output_dir that they all share.",
    "predict_with_generate": "Call trainer.program.generate on every rank instead.",
    "eval_use_gather_object": "A program's batches and outputs are tensors. Leave it out.",
}
ADAMW = ("adamw_torch", "adamw_torch_fused")
_OPTIMIZERS = (*ADAMW, "adafactor", "adagrad", "rmsprop", "sgd")
# These only say how torch's own checkpointing is to reach the same gradients.
_NEUTRAL_CHECKPOINTING = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}


def join_ranks(args: Any) -> None:
    """Without `use_cpu`, accelerate takes each CPU rank for a job of its own, with all the data."""
    world = connect().world
    if args.world_size != world and args.device.type == "cpu":
        args.use_cpu, args.dataloader_pin_memory = True, False
        vars(args).pop("_setup_devices", None)  # the cached search for a device
        _ = args.device  # repeats it, and finds the ranks
    if args.world_size != world:
        raise MeshError(
            f"{world} ranks are running, but the training arguments were set up for {args.world_size}. Make "
            "them after the ranks have started, or pass use_cpu=True."
        )


def check_arguments(args: Any) -> None:
    if found := [f"{name} is not supported. {reason}" for name, reason in _refusals(args)]:
        raise UnsupportedError("\n".join(found))


def _refusals(args: Any) -> Iterator[tuple[str, str]]:
    yield from ((name, reason) for name, reason in _REFUSED.items() if getattr(args, name, None))
    for plugin in ("FSDP", "DEEPSPEED", "PARALLELISM_CONFIG", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            yield f"{plugin.lower()} in accelerate's configuration", _BY_MESH
    if args.mixed_precision not in ("no", "bf16") and not args.fp16:
        yield f"accelerate's mixed_precision={args.mixed_precision}", _REFUSED["fp16"]
    if args.torch_compile_backend not in (None, "inductor"):
        yield "torch_compile_backend", _OWN_KERNELS
    if (optim := getattr(args.optim, "value", args.optim)) not in _OPTIMIZERS:
        yield f"optim={optim!r}", f"Choose from {', '.join(_OPTIMIZERS)}, or pass optimizer_cls_and_kwargs."
    for key, value in (args.gradient_checkpointing_kwargs or {}).items():
        if value and key not in _NEUTRAL_CHECKPOINTING and (key, value) != ("every_n_layers", 1):
            yield f"{key} in the activation checkpointing's kwargs", _BY_BUDGET
    if args.debug:
        yield "debug", "Its hooks would not run in a compiled step. Leave it out."
    if args.device.type not in ("cpu", "cuda"):
        yield f"The device {args.device.type}", "Pass use_cpu=True."
    if args.n_gpu > 1:
        yield "One process on several GPUs", "Start a rank for each with torchrun or accelerate launch."
    if args.world_size > 1:
        yield from _refusals_on_ranks(args)


def _refusals_on_ranks(args: Any) -> Iterator[tuple[str, str]]:
    if not args.average_tokens_across_devices:
        yield "average_tokens_across_devices=False", "The loss is the mean over all ranks. Leave it out."
    if args.accelerator_config.dispatch_batches:
        yield "dispatch_batches", "Each rank reads its own samples. Leave it out."
    if getattr(args, "enable_jit_checkpoint", False):
        yield "enable_jit_checkpoint", "Ranks could see the signal at different steps. Use save_steps."


def compile_options(args: Any, model: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
    narrow = args.mixed_precision == "bf16" or usual_dtype(model.parameters()) == torch.bfloat16
    return {
        "target": "auto" if args.device.type == "cuda" else "cpu",
        "precision": "bf16" if narrow else "fp32",
        "timeout": args.ddp_timeout,
        **given,
    }
