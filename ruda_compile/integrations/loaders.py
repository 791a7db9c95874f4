"""Deals each global batch to the ranks. accelerate would repeat samples to fill the last one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import pad_across_processes, recursively_apply
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from ruda_compile.checkpoint import random_state
from ruda_compile.errors import BatchError, RudaError

_SETTINGS = (
    "num_workers",
    "pin_memory",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)
# These describe the documents of a packed batch, and have no entry for each sample.
_BOUNDARIES = ("cu_seq", "max_length_", "max_seqlen")


class Share(dict[str, Any]):
    """A rank's part of a global batch. A collator may have joined its `samples` into fewer sequences."""

    samples = 0


class _OwnIndices(BatchSampler):
    def __init__(self, sampler: Any, global_size: int, drop_last: bool, own: slice) -> None:
        super().__init__(sampler, global_size, drop_last)
        self._own = own

    def __iter__(self) -> Iterator[list[int]]:
        return (indices[self._own] for indices in super().__iter__())


@dataclass
class _Collator:
    """`own` picks this rank's samples from a stream's global batch."""

    collate: Callable[[Any], Any]
    dataset: Any
    own: slice

    def __call__(self, given: Sequence[Any]) -> Share:
        samples = given[self.own]
        # Collators need a sample, even to give the form of a batch with none.
        batch = self.collate(samples or given[:1] or [self.dataset[0]])
        if not isinstance(batch, Mapping):
            raise BatchError(f"The collator returned a {type(batch).__name__}. Make it return a dict.")
        share = Share(batch if samples else _without_samples(batch))
        share.samples = len(samples)
        return share


def _without_samples(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value[:0] if isinstance(value, Tensor) and value.dim() else value
        for key, value in batch.items()
        if not key.startswith(_BOUNDARIES)
    }


def dealt_loader(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """The batches of one process, in its order."""
    if loader.batch_size is None:  # its batch sampler knows the ranks
        return accelerator.prepare_data_loader(loader)
    world, rank, config = accelerator.num_processes, accelerator.process_index, accelerator.dataloader_config
    if config.split_batches and loader.batch_size % world:
        raise RudaError(
            f"With split_batches, the batch size {loader.batch_size} must divide by {world} ranks."
        )
    size = loader.batch_size // world if config.split_batches else loader.batch_size
    own, options = slice(rank * size, (rank + 1) * size), {name: getattr(loader, name) for name in _SETTINGS}
    if isinstance(loader.dataset, IterableDataset):
        options |= {"batch_size": size * world, "drop_last": loader.drop_last}
    else:
        options["batch_sampler"] = _OwnIndices(loader.sampler, size * world, loader.drop_last, own)
        own = slice(None)
    # Such a sampler draws its order from torch's generator, which the ranks' collators may have moved apart.
    is_seeded = isinstance(loader.sampler, RandomSampler) and config.use_seedable_sampler
    draws = not is_seeded and getattr(loader.sampler, "generator", False) is None
    return prepare_data_loader(
        DataLoader(loader.dataset, collate_fn=_Collator(loader.collate_fn, loader.dataset, own), **options),
        num_processes=1,
        process_index=0,
        rng_types=["torch"] if draws and world > 1 else None,
        use_seedable_sampler=config.use_seedable_sampler,
        data_seed=config.data_seed,
    )


def is_dealt(loader: Any) -> bool:
    return isinstance(getattr(loader, "collate_fn", None), _Collator)


def first_batch(loader: Iterable[Any]) -> Any:
    """Leaves the generators, and accelerate's record of the running loaders, as they were."""
    host = torch.device("cpu")
    restore = random_state.restorer(random_state.snapshot(host), host)
    batch = next(iter(getattr(loader, "base_dataloader", loader)), None)
    restore()
    if batch is None:
        raise BatchError("The dataset gives no batch. Check its filters, and dataloader_drop_last.")
    return batch


def gather_uneven(accelerator: Any, values: Any) -> Any:
    """The ranks' tensors one after another, though their first dimensions differ."""

    def gather(own: Tensor) -> Tensor:
        own = torch.atleast_1d(own).to(accelerator.device)
        counts = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        if not any(counts):
            return own
        every = accelerator.gather(pad_across_processes(own, dim=0)).unflatten(0, (len(counts), -1))
        return torch.cat([rows[:count] for rows, count in zip(every, counts, strict=True)])

    return recursively_apply(gather, values)
