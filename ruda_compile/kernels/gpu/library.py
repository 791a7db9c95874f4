"""What the Triton and CUDA libraries share. Their streaming kernels take the same arguments."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.errors import GraphError, UnsupportedError
from ruda_compile.kernels.gpu import grouped_matmul
from ruda_compile.kernels.gpu.attention import GpuAttention
from ruda_compile.kernels.gpu.tensor_lists import TensorList, by_kind, tensor_lists
from ruda_compile.kernels.gpu.tiling import SORT_CHUNK, SORT_SCAN, Tiling, ceil_div
from ruda_compile.kernels.gpu.triton_attention import attention_source
from ruda_compile.kernels.gpu.triton_compression import TritonCompression, compression_sources
from ruda_compile.kernels.library import AdamWStep, KernelLibrary, Update
from ruda_compile.ops.loss import LossRule
from ruda_compile.support.torch_private import copy_together
from ruda_compile.toolchain import triton_kernel as triton_build
from ruda_compile.toolchain.tuning import Tuner

Types = tuple[torch.dtype, ...]
Launch = Callable[..., None]  # takes the grid, then the kernel's arguments

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_PARTS = 8  # of one `sum_into` launch
_MOST_TRIAL_BYTES = 256 << 20  # that tuning an in-place kernel copies aside
_GROUPED = ("grouped_matmul", "grouped_outer")


class GpuLibrary(TritonCompression, KernelLibrary):
    logit_chunk_bytes = 544 << 20

    # The candidates for each kernel, the default first.
    tilings: ClassVar[Mapping[str, Sequence[Tiling]]]
    suffix: ClassVar[str]

    def __init__(self) -> None:
        self._attention = GpuAttention()
        self._plans: dict[tuple[Any, ...], tuple[Tuner[Tiling], dict[Tiling, Launch]]] = {}
        self._list_launchers: dict[tuple[Any, ...], Launch] = {}

    @abstractmethod
    def _source(self, name: str, types: Types, tiling: Tiling) -> str: ...

    @abstractmethod
    def _build(self, name: str, types: Types, tiling: Tiling) -> None:
        """Build as much as can be built before the static sizes are known."""

    @abstractmethod
    def _launcher(self, name: str, types: Types, tiling: Tiling, sizes: Mapping[str, int]) -> Launch: ...

    def sources(self, methods: Sequence[str], dtype: torch.dtype) -> dict[str, str]:
        texts = compression_sources(methods)
        for name, types in _kernels_behind(methods, dtype):
            spelled = [str(part).removeprefix("torch.") for part in types]
            texts["_".join([name, *spelled]) + self.suffix] = self._source(name, types, self.tilings[name][0])
        for name in _GROUPED:
            if name in methods:
                texts.update(grouped_matmul.sources(name, dtype))
        if {"attention", "attention_backward"} & set(methods):
            texts["masked_attention.py"] = attention_source()
        return texts

    def prepare(self, methods: Sequence[str], dtype: torch.dtype) -> None:
        if any(name in methods for name in _GROUPED) or compression_sources(methods):
            triton_build.current_device()
        for name, types in _kernels_behind(methods, dtype):
            self._build(name, types, self.tilings[name][0])

    def _run(
        self, name: str, types: Types, *args: Any, rows: int, overwritten: Sequence[Tensor] = (), **sizes: int
    ) -> None:
        """Launch a kernel on `args`, then `rows`, then the static `sizes`.

        `overwritten` are contiguous tensors of `rows` rows that the kernel both reads and writes.
        """
        width, key = sizes.get("width", 1), (name, types, *sizes.values())
        if not rows or not width:
            return
        if key not in self._plans:
            fitted = [tiling.fitted(width) if sizes else tiling for tiling in self.tilings[name]]
            tuner = Tuner([self._source(name, types, fitted[0]), *key], list(dict.fromkeys(fitted)))
            self._plans[key] = (
                tuner,
                {tiling: self._launcher(name, types, tiling, sizes) for tiling in fitted},
            )
        tuner, launchers = self._plans[key]

        def launch(tiling: Tiling, rows: int) -> None:
            launchers[tiling](tiling.grid(rows, width), *args, rows)

        tiling = tuner.settled(args[0].device)
        if tiling is None:
            row_bytes = sum(width * tensor.itemsize for tensor in overwritten)
            trial = min(rows, ceil_div(_MOST_TRIAL_BYTES, row_bytes)) if overwritten else rows
            touched = [tensor.view(-1)[: trial * width] for tensor in overwritten]
            tiling = tuner.choose(args[0].device, lambda tiling: launch(tiling, trial), touched)
        launch(tiling, rows)

    def matmul(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None,
        dtype: torch.dtype,
        out: Tensor | None = None,
    ) -> Tensor:
        if not left.is_cuda or not (left.numel() and right.numel()):
            result = ops.matmul.reference(left, right, addend, dtype)
            return result if out is None else out.copy_(result)
        work = dtype if dtype == left.dtype and (addend is None or addend.dtype == dtype) else torch.float32
        result = (
            left.new_empty((len(left), right.shape[1]), dtype=work) if out is None or work != dtype else out
        )
        widening: dict[str, Any] = {} if work == left.dtype else {"out_dtype": work}
        if addend is None:
            torch.mm(left, right, out=result, **widening)
        else:
            # cuBLAS takes a one-dimensional bias only in the dtype of the operands.
            addend = addend.expand_as(result) if widening and addend.dim() == 1 else addend
            torch.addmm(addend.to(work), left, right, out=result, **widening)
        if work == dtype:
            return result
        return result.to(dtype) if out is None else out.copy_(result)

    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        return self._attention.forward(*args)

    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self._attention.backward(*args)

    def grouped_matmul(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        return grouped_matmul.grouped_matmul(rows, weights, _indices(offsets))

    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        return grouped_matmul.grouped_outer(left, right, _indices(offsets))

    def embedding_gradient(
        self,
        gradient: Tensor,
        ids: Tensor,
        rows: int,
        skipped_id: int,
        addend: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        count, width = gradient.shape
        if addend is None:
            table = gradient.new_zeros((rows, width), dtype=torch.float32)
        elif out is not None and out.is_contiguous() and out.dtype == torch.float32:
            table = out
        else:
            table = addend.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        args = table, gradient.contiguous(), _indices(ids), rows, skipped_id
        self._run("embedding_gradient", _floats(gradient), *args, rows=count, width=width)
        return table if out is None or table is out else out.copy_(table)

    def topk(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        *leading, width = values.shape
        if not 0 <= k <= width:
            raise UnsupportedError(f"topk cannot pick {k} of {width} values. Use a k from 0 to {width}.")
        best, positions = values.new_empty((*leading, k)), values.new_empty((*leading, k), dtype=torch.int64)
        rows = math.prod(leading) if k else 0
        self._run("topk", _floats(values), best, positions, values.contiguous(), rows=rows, width=width, k=k)
        return best, positions

    def sort_pairs(self, keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
        keys, count = _indices(keys), keys.numel()
        source, place = keys.new_empty(pairs), keys.new_empty(keys.shape)
        if not count:
            return source, place, keys.new_zeros(groups + 1)
        size = (groups + 1) * ceil_div(count, SORT_CHUNK.rows)
        table = keys.new_zeros(ceil_div(size, SORT_SCAN.step) * SORT_SCAN.step)
        offsets = keys.new_empty(groups + 1)
        self._run("rank_keys", (), table, place, keys, groups, rows=count)
        self._run("scan_counts", (), table, size, rows=1)
        self._run("place_keys", (), source, place, offsets, table, keys, groups, pairs, rows=count)
        return source, place, offsets

    def permute_rows(self, tokens: Tensor, source: Tensor, place: Tensor) -> Tensor:
        (count, width), word = tokens.shape, _WORDS[tokens.itemsize]
        out = tokens.new_empty((len(source), width))
        args = out.view(word), tokens.contiguous().view(word), _indices(source), count
        self._run("permute_rows", (word,), *args, rows=len(out), width=width, choices=place.shape[1])
        return out

    def combine_rows(self, rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
        (pairs, width), (tokens, choices) = rows.shape, place.shape
        out = rows.new_empty((tokens, width))
        args = out, rows.contiguous(), _indices(place), pairs
        self._run("combine_rows", _floats(rows), *args, rows=tokens, width=width, choices=choices)
        return out

    def rescale(self, values: Tensor, ratio: Tensor) -> Tensor:
        self._run(
            "rescale", _floats(values), values, ratio.float(), rows=values.numel(), overwritten=[values]
        )
        return values

    def cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        rule: LossRule,
        seeds: Tensor | None,
        losses: Tensor,
    ) -> None:
        (rows, width), written = logits.shape, losses.contiguous()
        logits, overwritten = (logits.contiguous(), []) if seeds is None else (logits, [logits])
        vectors = _loss_vectors(logits, class_weights, seeds)
        args = (
            logits,
            written,
            _indices(labels.expand(rows)),
            *vectors,
            rule.ignore_index,
            *map(float, rule[1:]),
        )
        sizes = {"rows": rows, "width": width, "capped": int(rule.cap != 0)}
        types = _floats(logits) if seeds is None else _floats(logits, seeds)
        self._run("cross_entropy_rows", types, *args, overwritten=overwritten, **sizes)
        if written is not losses:
            losses.copy_(written)

    def split_cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        factors: tuple[float, float, float, float],
        seeds: Tensor | None,
        statistics: Tensor,
    ) -> None:
        (rows, width), vectors = logits.shape, _loss_vectors(logits, class_weights, seeds)
        args = logits, statistics.view(rows, 2), _indices(labels.expand(rows)), *vectors, *map(float, factors)
        sizes = {"rows": rows, "width": width, "capped": int(factors[3] != 0)}
        types, overwritten = (_floats(logits), []) if seeds is None else (_floats(logits, seeds), [logits])
        self._run("split_cross_entropy_rows", types, *args, overwritten=overwritten, **sizes)

    def sum_into(self, out: Tensor, parts: Sequence[Tensor]) -> None:
        if not parts:
            out.zero_()
        elif any(
            tensor.dtype not in _FLOATS for tensor in (out, *parts)
        ):  # counts, and frozen integer weights
            out.view(-1).copy_(sum((part.view(-1) for part in parts[1:]), parts[0].view(-1)))
        elif len(parts) > _MOST_PARTS:
            total = torch.empty_like(out, dtype=torch.float32)
            self.sum_into(total, parts[:_MOST_PARTS])
            self.sum_into(out, [total, *parts[_MOST_PARTS:]])
        else:
            types = (out.dtype, *(part.dtype for part in parts))
            self._run("sum_into", types, out, *parts, rows=out.numel(), overwritten=[out])

    def copy_all(self, outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for pairs in by_kind(zip(outs, sources, strict=True), lambda pair: [own.dtype for own in pair]):
            copy_together(*zip(*pairs, strict=True))

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        sums = tensors[0].new_zeros(len(tensors), dtype=torch.float64)
        for listed in tensor_lists([[own] for own in tensors]):
            grid, launch = self._list_launcher("sum_squares", listed)
            partial = sums.new_empty(grid[::-1])
            launch(grid, partial, listed.table)
            sums.index_copy_(0, listed.table[:, 0], partial.sum(1))
        return sums

    def adamw(self, updates: Sequence[Update], scalars: AdamWStep, first: int = 0) -> None:
        beta1, beta2 = scalars.beta1, scalars.beta2
        folded = 1 - scalars.lr * scalars.weight_decay, 1 - beta1, beta2, 1 - beta2, scalars.eps
        for listed in tensor_lists(updates):
            grid, launch = self._list_launcher("adamw", listed)
            factors = scalars.factors(listed.like)[first : first + len(updates)]
            if len(factors) < len(updates):
                raise GraphError(f"AdamW has {len(updates)} parameters to update, but {len(factors)} steps.")
            launch(grid, listed.table, factors, *map(float, folded))

    def _list_launcher(self, name: str, listed: TensorList) -> tuple[tuple[int, int], Launch]:
        """Each tensor has a row of blocks, as many as the longest one needs."""
        (tiling,), types = self.tilings[name], _floats(listed.like)
        if (key := (name, types, listed.aligned)) not in self._list_launchers:
            self._list_launchers[key] = self._launcher(name, types, tiling, {"aligned": listed.aligned})
        return (tiling.grid(listed.longest, 1)[0], len(listed.table)), self._list_launchers[key]


def _kernels_behind(methods: Sequence[str], dtype: torch.dtype) -> Iterator[tuple[str, Types]]:
    """Shards, gradients and optimizer state are float32 whatever the compute `dtype` is."""
    work = torch.float32
    loss, permute = [("cross_entropy_rows", (dtype, work))], ("permute_rows", (_WORDS[dtype.itemsize],))
    behind: dict[str, Sequence[tuple[str, Types]]] = {
        "adamw": [("adamw", (work,))],
        "combine_rows": [("combine_rows", (dtype,))],
        "cross_entropy_rows": loss,
        "embedding_gradient": [("embedding_gradient", (dtype,))],
        **dict.fromkeys(
            ("linear_cross_entropy", "loss_with_statistics"), (*loss, permute, ("combine_rows", (dtype,)))
        ),
        "linear_row_losses": [("cross_entropy_rows", (dtype,)), permute],
        "permute_rows": [permute],
        "rescale": [("rescale", (dtype,)), ("rescale", (work,))],
        "sort_pairs": [("rank_keys", ()), ("scan_counts", ()), ("place_keys", ())],
        "split_cross_entropy_rows": [("split_cross_entropy_rows", (dtype, work))],
        "sum_into": [("sum_into", (work, work, work))],
        "sum_squares": [("sum_squares", (work,))],
        "topk": [("topk", (work,))],
    }
    yield from dict.fromkeys(kernel for method in methods for kernel in behind.get(method, ()))


def _loss_vectors(logits: Tensor, class_weights: Tensor | None, seeds: Tensor | None) -> list[Tensor | None]:
    """`expand` refuses a vector of another size, which a kernel would read past."""
    pairs = zip((class_weights, seeds), reversed(logits.shape), strict=True)
    return [None if part is None else part.float().expand(size).contiguous() for part, size in pairs]


def _floats(*tensors: Tensor) -> Types:
    for tensor in tensors:
        if tensor.dtype not in _FLOATS:
            raise UnsupportedError(
                f"The GPU kernels take float32, bfloat16 or float16, and got {tensor.dtype}. "
                'Convert the model, or use target="cpu".'
            )
    return tuple(tensor.dtype for tensor in tensors)


def _indices(tensor: Tensor) -> Tensor:
    return tensor.long().contiguous()
