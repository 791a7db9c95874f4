"""One rank's training step on ruda-compile and on its peers, from the same weights and the same batch."""

import importlib
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_model
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.jobs import COMPILED, LIGER, Setup
from benchmarks.workloads import Workload

_WEIGHT_DECAY = 0.01
_IGNORED_LABEL = -100
# torch 2.13 renamed them.
_FSDP_COLLECTIVES = {
    "all_gather_single": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
}


def build_model(workload: Workload, device: torch.device, experts: str | None = None) -> Any:
    config = AutoConfig.for_model(workload.model_type, **workload.config)
    options = {"experts_implementation": experts} if workload.is_moe and experts else {}
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    if workload.lora_rank:
        import peft

        model = peft.inject_adapter_in_model(
            peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear"), model
        )
    return model.train(not workload.new_tokens)


def build_batch(workload: Workload, rank: int) -> dict[str, Tensor]:
    """Every step trains on this one batch, so the loss falls, and a wrong update shows in it."""
    generator = torch.Generator().manual_seed(rank)
    tokens = torch.randint(
        workload.config["vocab_size"], (workload.rows, workload.length), generator=generator
    )
    if workload.packed:
        tokens, positions = tokens.view(1, -1), torch.arange(workload.length).repeat(1, workload.rows)
        labels = tokens.masked_fill(positions == 0, _IGNORED_LABEL)
        return {"input_ids": tokens, "labels": labels, "position_ids": positions}
    return {"input_ids": tokens, "labels": tokens.clone()}


def shortened(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: own[:, :-1].contiguous() for key, own in batch.items()}


def generated(model: Any, batch: dict[str, Tensor], count: int, **options: Any) -> Tensor:
    """The mean of the new tokens, which stands in for a loss when the systems are compared."""
    prompts = batch["input_ids"]
    options |= {"min_new_tokens": count, "max_new_tokens": count, "use_cache": True, "do_sample": False}
    tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)
    return tokens[:, -count:].double().mean()


class RudaTrainer:
    def __init__(self, setup: Setup, device: torch.device) -> None:
        import ruda_compile as rc

        workload = setup.workload
        self._batch = build_batch(workload, dist.get_rank())
        numbers = range(dist.get_rank(), workload.micro_batches or setup.ranks, setup.ranks)
        self._window = [build_batch(workload, number) for number in numbers]
        model = build_model(workload, device)
        mesh = rc.Mesh(**{setup.axis or ("expert" if workload.is_moe else "data"): setup.ranks})
        compile_model = rc.compile  # the first use of the name imports the compiler
        start = time.perf_counter()
        self._program = compile_model(
            model, self._batch, mesh=mesh, target=setup.target, precision=setup.precision
        )
        self._compile_seconds = time.perf_counter() - start
        del model
        self._new_tokens, self._ragged = workload.new_tokens, workload.ragged
        self._optimizer = rc.AdamW(self._program, lr=workload.lr, weight_decay=_WEIGHT_DECAY)

    def accumulate(self) -> None:
        self._loss = self._program.step(self._window).global_mean()

    def step(self) -> None:
        if self._new_tokens:
            self._loss = generated(self._program, self._batch, self._new_tokens)
            return
        if self._ragged:
            self._window = list(map(shortened, self._window))
        self.accumulate()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def last_loss(self) -> float:
        return float(self._loss)

    def facts(self) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for entry in () if self._new_tokens else self._program.report().collectives:
            counts[entry.kind] += entry.count
        return {"collectives": dict(counts), "compile_seconds": self._compile_seconds}

    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state, counted by the storage behind them."""
        self._program.step(self._batch)
        shards = list(self._program.parameters())
        moments = [value for state in self._optimizer.state.values() for value in state.values()]
        tensors = [*shards, *(shard.grad for shard in shards), *moments]
        storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)]
        self._optimizer.zero_grad()
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class FsdpTrainer:
    def __init__(self, system: str, setup: Setup, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        workload = setup.workload
        self._batch = {
            name: value.to(device) for name, value in build_batch(workload, dist.get_rank()).items()
        }
        if system == LIGER:
            patches = importlib.import_module("liger_kernel.transformers")
            patch = getattr(patches, f"apply_liger_kernel_to_{workload.model_type}")
            patch(cross_entropy=False, fused_linear_cross_entropy=True)
        model = build_model(workload, device, setup.experts)
        mesh = init_device_mesh(device.type, (setup.ranks,))
        policy = MixedPrecisionPolicy()
        if setup.precision == "bf16":
            policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        self._new_tokens, self._collectives, self._is_first_step = workload.new_tokens, Counter[str](), True
        self._ragged = workload.ragged
        for block in model.model.layers:
            if system == COMPILED:
                block.compile()
            # In generation it keeps its weights from token to token, as ours does.
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not self._new_tokens)
        head_loss = torch.compile(next_token_loss) if system == COMPILED and device.type == "cuda" else None
        self._model = model if self._new_tokens else WithLoss(model, head_loss)
        fully_shard(self._model, mesh=mesh, mp_policy=policy)
        trained = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=workload.lr, weight_decay=_WEIGHT_DECAY, fused=True)

    def step(self) -> None:
        with _counting(self._collectives) if self._is_first_step else nullcontext():
            loss = self._generate() if self._new_tokens else self._train()
        self._loss, self._is_first_step = loss.detach(), False

    def _train(self) -> Tensor:
        if self._ragged:
            self._batch = shortened(self._batch)
        loss = self._model(**self._batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _generate(self) -> Tensor:
        mean = generated(self._model, self._batch, self._new_tokens, synced_gpus=True)
        for module in (*self._model.model.layers, self._model):
            module.reshard()
        return mean

    def last_loss(self) -> float:
        return float(self._loss)

    def facts(self) -> dict[str, Any]:
        return {"collectives": dict(self._collectives)}


class TensorParallelTrainer:
    """transformers' own plan. Every rank runs all ranks' samples, as one batch."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        from transformers.distributed import DistributedConfig

        workload = setup.workload
        batches = [build_batch(workload, rank) for rank in range(setup.ranks)]
        self._batch = {key: torch.cat([own[key] for own in batches]).to(device) for key in batches[0]}
        options = {"experts_implementation": setup.experts} if workload.is_moe else {}
        with tempfile.TemporaryDirectory() as folder:
            model = build_model(workload, torch.device("cpu"))
            model.config.save_pretrained(folder)
            save_model(model, f"{folder}/model.safetensors")
            del model
            self._model = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32,
                distributed_config=DistributedConfig(tp_size=setup.ranks),
                **options,
            ).train()
        # The fused update takes DTensors or plain tensors, but not both at once.
        kinds = {type(each) for each in self._model.parameters()}
        groups = [
            {"params": [each for each in self._model.parameters() if type(each) is kind]} for kind in kinds
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=workload.lr, weight_decay=_WEIGHT_DECAY, fused=True)

    def step(self) -> None:
        loss = self._model(**self._batch).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._loss = loss.detach()

    def last_loss(self) -> float:
        return float(self._loss)

    def facts(self) -> dict[str, Any]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self._model(**self._batch).loss.backward()
        calls = (event.name for event in profile.events())
        return {"collectives": dict(Counter(name for name in calls if name.startswith("c10d::")))}


class PipeliningTrainer:
    """torch's 1F1B, on a Llama that is cut by hand into stages with equally many blocks."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        workload, rank, count = setup.workload, dist.get_rank(), setup.workload.micro_batches or setup.ranks
        self._tokens = torch.cat([build_batch(workload, number)["input_ids"] for number in range(count)])
        self._is_first, self._is_last, model = (
            rank == 0,
            rank == setup.ranks - 1,
            build_model(workload, device),
        )
        each = len(model.model.layers) // setup.ranks
        model.model.layers = model.model.layers[rank * each : (rank + 1) * each]
        if not self._is_first:
            model.model.embed_tokens = None
        if not self._is_last:
            model.model.norm, model.lm_head = nn.Identity(), nn.Identity()

        def loss(logits: Tensor, tokens: Tensor) -> Tensor:
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

        self._schedule = Schedule1F1B(PipelineStage(_Stage(model), rank, setup.ranks, device), count, loss)
        self._optimizer = torch.optim.AdamW(
            model.parameters(), lr=workload.lr, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def step(self) -> None:
        self._losses: list[Tensor] = []
        options = (
            {"target": self._tokens, "losses": self._losses, "return_outputs": False} if self._is_last else {}
        )
        self._schedule.step(*[self._tokens] * self._is_first, **options)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def last_loss(self) -> float:
        mean = torch.stack(self._losses).detach().mean() if self._is_last else torch.zeros(())
        dist.all_reduce(mean)
        return float(mean)


class _Stage(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, given: Tensor) -> Tensor:
        return self.model(**{"inputs_embeds" if given.is_floating_point() else "input_ids": given}).logits


class WithLoss(nn.Module):
    """Returns only the loss, so that the logits are freed as early as they can be."""

    def __init__(self, model: Any, head_loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None) -> None:
        super().__init__()
        self.model, self.head_loss = model, head_loss

    def forward(self, input_ids: Tensor, labels: Tensor, **inputs: Tensor) -> Tensor:
        if self.head_loss is None:
            return self.model(input_ids=input_ids, labels=labels, **inputs).loss
        hidden = self.model.model(input_ids=input_ids, **inputs).last_hidden_state
        return self.head_loss(hidden, self.model.lm_head.weight, labels)


def next_token_loss(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
    return F.cross_entropy(F.linear(hidden, head).flatten(0, 1).float(), targets.flatten())


@contextmanager
def _counting(counts: Counter[str]) -> Iterator[None]:
    """Count FSDP's collectives. A dispatch mode would count them too, but would turn torch.compile off."""

    def counted(kind: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            counts[kind] += 1
            return collective(*arguments, **options)

        return call

    with ExitStack() as patches:
        for name, kind in _FSDP_COLLECTIVES.items():
            if hasattr(dist, name):
                patches.enter_context(mock.patch.object(dist, name, counted(kind, getattr(dist, name))))
        yield
