"""The ranks of a model-parallel group hand each other their batches, since they run all of them together."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ruda_compile.distributed.control import Control
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import BatchError

Given = TypeVar("Given")
_HOST = torch.device("cpu")


def of_model_group(ranks: Ranks, action: str, make: Callable[[], Given]) -> list[Given]:
    """Collective. What `make` gives on each rank of this one's group. Its errors reach every rank.

    A tensor that lies on the device travels there, as a KV cache must.
    """

    def pack() -> tuple[tuple[Given, Tensor, Tensor], list[int]]:
        host, device = _packed(given := make(), ranks.device)
        return (given, host, device), [len(host), len(device)]

    (own, host, device), sizes = ranks.control.agree(action, pack)
    members = ranks.mesh.model_group(ranks.rank)
    with ranks.control.guarding():
        hosts = {peer: host.new_empty(sizes[peer][0]) for peer in members if peer != ranks.rank}
        ranks.control.transfer("hand-over of batches", [(peer, host) for peer in hosts], list(hosts.items()))
        padded = device.new_empty(max(sizes[member][1] for member in members))
        padded[: len(device)] = device
        devices = ranks.in_model_group(padded) if len(padded) else padded.expand(len(members), 0)
        return [
            _unpacked(hosts[member], theirs) if member in hosts else own
            for member, theirs in zip(members, devices, strict=True)
        ]


def of_all_ranks(ranks: Ranks, action: str, given: Given) -> list[Given]:
    """Collective. Rank 0's group gets what each rank gives, with its tensors on the host. Others get none."""
    control, readers = ranks.control, ranks.mesh.model_group(0)

    def pack() -> tuple[Tensor, int]:
        data = _packed(given, _HOST)[0]
        return data, len(data)

    own, sizes = control.agree(action, pack)
    sources = range(control.world) if control.rank in readers else ()
    theirs = {peer: own.new_empty(sizes[peer]) for peer in sources if peer != control.rank}
    with control.guarding():
        sends = [(peer, own) for peer in readers if peer != control.rank]
        control.transfer("hand-over of batches", sends, list(theirs.items()))
        return [_unpacked(theirs[peer], theirs[peer]) if peer in theirs else given for peer in sources]


def of_rank_0(control: Control, action: str, make: Callable[[], Given]) -> Given:
    """Collective. What `make` gives on rank 0, with its tensors on the host."""

    def pack() -> tuple[Tensor, int]:
        data = _packed(make(), _HOST)[0]
        return data, len(data)

    data, (size, *_) = control.agree(action, pack)
    with control.guarding():
        data = control.broadcast(data.new_empty(size) if control.rank else data)
        given: Given = _unpacked(data, data)
    return given


def _packed(value: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The bytes for the host, which begin with the value's outline, and those for the device."""
    parts: dict[bool, list[Tensor]] = {False: [], True: []}

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            on_device = not item.is_cpu and device != _HOST
            flat = item.detach().to(device if on_device else _HOST).flatten()
            parts[on_device].append(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8))
            return on_device, tuple(item.shape), item.dtype, item.requires_grad

    outline = io.BytesIO()
    try:
        Packer(outline).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BatchError(
            f"The ranks of a model-parallel group run each other's batches, but this one cannot be sent: "
            f"{error}. "
            "Give it only tensors, plain values, and objects of classes that can be imported."
        ) from error
    head = torch.frombuffer(
        bytearray(outline.tell().to_bytes(8, "little") + outline.getvalue()), dtype=torch.uint8
    )
    return torch.cat([head, *parts[False]]), _joined(parts[True], device)


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([*parts]) if parts else torch.empty(0, dtype=torch.uint8, device=device)


def _unpacked(host: Tensor, device: Tensor) -> Any:
    end = 8 + int.from_bytes(host[:8].numpy().tobytes(), "little")
    rest = {False: host[end:], True: device}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            on_device, shape, dtype, requires_grad = description
            tensor = torch.empty(shape, dtype=dtype, device=rest[on_device].device)
            tensor.view(-1).view(torch.uint8).copy_(rest[on_device][: tensor.nbytes])
            rest[on_device] = rest[on_device][tensor.nbytes :]
            return tensor.requires_grad_(requires_grad)

    return Unpacker(io.BytesIO(host[8:end].numpy().tobytes())).load()
