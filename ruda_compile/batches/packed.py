"""Finds the documents in packed sequences, and turns them into joined or padded batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.ir.batch import DOCUMENT_STARTS, LOSS_WEIGHTS

_TARGET = "decoder_"
_BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")
# What transformers' flattening collator adds for other attention kernels.
_REDUNDANT = (*_BOUNDARIES, "max_length_q", "max_length_k", "max_seqlen", "seq_idx")
_TARGETS = ("labels", LOSS_WEIGHTS)
# Padding in a group of documents stays below this share of its tokens, or below this many.
_MOST_PADDING, _FREE_PADDING = 0.25, 128

# What in `position_ids` begins a document. With "breaks", positions that restart anywhere in the batch make
# every step other than 1 a boundary, as it is in transformers.
Marks = Literal["nothing", "restarts", "breaks"]


@dataclass(frozen=True)
class Side:
    """Document d is tokens [bounds[d], bounds[d + 1]) of a flattened tensor of `shape`."""

    shape: tuple[int, int]
    bounds: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.bounds.diff()

    def places(self, documents: Tensor) -> tuple[Tensor, Tensor]:
        """For these documents as padded sequences: each token's flat position, and whether it is one."""
        lengths = self.lengths[documents]
        offsets = torch.arange(max([*lengths.tolist(), 1]))
        return self.bounds[documents, None] + offsets, offsets < lengths[:, None]


@dataclass(frozen=True)
class Packed:
    """`target` is the layout of a pair's decoder side. `entries` is the batch without the boundaries."""

    entries: dict[str, Any]
    source: Side
    target: Side | None

    @staticmethod
    def of(batch: Mapping[str, Any], marks: Marks = "restarts") -> Packed | None:
        if not any(
            batch.get(f"{side}{key}") is not None
            for side in ("", _TARGET)
            for key in (*_BOUNDARIES, "position_ids")
        ):
            return None
        source = _side(batch, "", ("input_ids", "inputs_embeds", "position_ids", *batch), marks)
        target = _side(batch, _TARGET, ("decoder_input_ids", "decoder_inputs_embeds", "labels"), marks)
        if source is None and target is None:
            return None
        if source is None or (target is None and "decoder_input_ids" in batch):
            raise BatchError("Packed pairs need both layouts. Give cu_seqlens and decoder_cu_seqlens.")
        if target is not None and len(source.bounds) != len(target.bounds):
            raise BatchError(
                f"The batch packs {len(source.lengths)} source documents but {len(target.lengths)} target "
                "documents. Give one of each for every pair."
            )
        entries = {key: value for key, value in batch.items() if key.removeprefix(_TARGET) not in _REDUNDANT}
        packed = Packed(entries, source, target)
        for key, value in entries.items():
            if (side := packed.side_of(key)) and value.dim() == 1:
                entries[key] = value.view(side.shape)
            elif side and len(value) < side.shape[0]:
                entries[key] = value.expand(side.shape[0], *value.shape[1:])
        return packed

    def side_of(self, key: str) -> Side | None:
        """The layout of an entry with one value a token; None for one a document, or for an option."""
        value = self.entries[key]
        if not isinstance(value, Tensor) or not value.dim():
            return None
        side = self.target if self.target and (key.startswith(_TARGET) or key in _TARGETS) else self.source
        rows, length = side.shape
        shared_positions = key.endswith("position_ids") and value.shape == (1, length)
        if value.shape[:2] == side.shape or (rows == 1 and value.shape == (length,)) or shared_positions:
            return side
        if len(value) != len(side.lengths):
            raise BatchError(
                f"{key} has shape {list(value.shape)}, but a packed batch needs one entry for each of its "
                f"{rows} x {length} tokens, or for each of its {len(side.lengths)} documents."
            )
        return None

    def joined(self, ignore_index: int) -> dict[str, Any] | None:
        """The sequences as they are, for causal attention that is told where documents start."""
        tensors = [key for key, value in self.entries.items() if isinstance(value, Tensor) and value.dim()]
        if self.target or "shift_labels" in self.entries or not all(map(self.side_of, tensors)):
            return None
        shape, bounds = self.source.shape, self.source.bounds
        starts = bounds[:-1].repeat_interleave(self.source.lengths).view(shape)
        offsets = torch.arange(starts.numel()).view(shape) - starts
        batch = {**self.entries, DOCUMENT_STARTS: (starts % max(shape[1], 1)).int()}
        if batch.get("position_ids") is None:
            batch["position_ids"] = offsets
        if (labels := batch.get("labels")) is not None:
            batch["labels"] = labels.masked_fill((offsets == 0).to(labels.device), ignore_index)
        return batch

    def groups(self, padded: bool, with_empty: bool) -> list[Tensor]:
        """Documents of like lengths; without `padded`, of equal ones."""
        sides = [side.lengths.tolist() for side in (self.target, self.source) if side]
        lengths = list(zip(*sides, strict=True))
        groups: list[list[int]] = []
        longest, tokens = (0,) * len(sides), 0
        for document in sorted(range(len(lengths)), key=lambda at: lengths[at], reverse=True):
            own = lengths[document]
            if not own[0] and not with_empty:
                continue
            widened, tokens = tuple(map(max, longest, own)), tokens + sum(own)
            padding = (len(groups[-1]) + 1) * sum(widened) - tokens if groups else None
            if padding is None or padding > padded * max(_MOST_PADDING * tokens, _FREE_PADDING):
                groups.append([])
                widened, tokens = own, sum(own)
            groups[-1].append(document)
            longest = widened
        return [torch.tensor(group) for group in groups]

    def as_sequences(self, documents: Tensor, fills: Mapping[str, Any], masked: bool) -> dict[str, Any]:
        """One sequence for each of these documents, padded on the right with `fills` or 0."""
        batch = {}
        for key, value in self.entries.items():
            if side := self.side_of(key):
                places, present = (part.to(value.device) for part in side.places(documents))
                rows = value.new_full((*present.shape, *value.shape[2:]), fills.get(key, 0))
                rows[present] = value.flatten(0, 1)[places[present]]
                batch[key] = rows
            else:
                per_document = isinstance(value, Tensor) and value.dim()
                batch[key] = value[documents.to(value.device)] if per_document else value
        for prefix, side in (("", self.source), (_TARGET, self.target)):
            if masked and side and batch.get(f"{prefix}attention_mask") is None:
                batch[f"{prefix}attention_mask"] = side.places(documents)[1].long()
        return batch

    def repacked(self, side: Side | None, groups: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        """One result from each group's: with a `side`, [documents, length, ...] goes back to the packed
        shape; without, the sequences go into the documents' order."""
        inner = parts[0].shape[2 if side else 1 :]
        count = side.shape[0] * side.shape[1] if side else len(self.source.lengths)
        whole = parts[0].new_zeros(count, *inner)
        for documents, part in zip(groups, parts, strict=True):
            places, present = side.places(documents) if side else (documents, slice(None))
            whole[places[present].to(part.device)] = part[present]
        return whole.view(*side.shape, *inner) if side else whole


def _side(batch: Mapping[str, Any], prefix: str, token_keys: Sequence[str], marks: Marks) -> Side | None:
    given = {key: batch[prefix + key] for key in _BOUNDARIES if batch.get(prefix + key) is not None}
    positions = None if marks == "nothing" else batch.get(f"{prefix}position_ids")
    tokens = next(
        (value for value in map(batch.get, token_keys) if isinstance(value, Tensor) and value.dim()), None
    )
    if tokens is None:
        return None
    shape = (1, len(tokens)) if tokens.dim() == 1 else (tokens.shape[0], tokens.shape[1])
    if given:
        first, *others = (_checked_bounds(prefix + key, value, shape) for key, value in given.items())
        if not all(torch.equal(first, other) for other in others):
            raise BatchError(f"{' and '.join(given)} give different boundaries. Leave out all but one.")
        return Side(shape, first)
    if not isinstance(positions, Tensor) or positions.shape not in (shape, (1, shape[1]), shape[1:]):
        return None
    restarts = _restarts(positions.cpu().expand(shape), batch.get(f"{prefix}attention_mask"))
    if not restarts.any():
        return None
    if marks == "breaks":
        restarts[:, 1:] |= positions.cpu().diff() != 1
    restarts[:, 0] = True
    return Side(shape, torch.cat([restarts.view(-1).nonzero()[:, 0], torch.tensor([restarts.numel()])]))


def _restarts(positions: Tensor, mask: Any) -> Tensor:
    """Where a visible token's position is no higher than that of the visible token before it."""
    # Collators fill the positions of padding with anything.
    fits = isinstance(mask, Tensor) and mask.shape == positions.shape
    visible = mask.cpu() != 0 if fits else torch.ones_like(positions, dtype=torch.bool)
    latest = torch.where(visible, torch.arange(positions.shape[1]), -1).cummax(1).values[:, :-1]
    restarts = torch.zeros_like(visible)
    restarts[:, 1:] = (
        visible[:, 1:] & (latest >= 0) & (positions[:, 1:] <= positions.gather(1, latest.clamp(min=0)))
    )
    return restarts


def _checked_bounds(key: str, value: Any, shape: tuple[int, int]) -> Tensor:
    rows, length = shape
    if isinstance(value, Tensor) and value.dim() == 2 and len(value) == 1:
        value = value[0]
    if not isinstance(value, Tensor) or value.dim() != 1 or value.dtype not in (torch.int32, torch.int64):
        raise BatchError(f"{key} must be a one-dimensional int32 or int64 tensor of boundaries.")
    bounds = value.cpu().long()
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != rows * length or (bounds.diff() < 0).any():
        shown = str(bounds.tolist()) if len(bounds) <= 12 else f"[{bounds[0]}, ..., {bounds[-1]}]"
        raise BatchError(
            f"{key} is {shown}, but its boundaries must go from 0 to the {rows * length} tokens of the batch "
            "and never decrease."
        )
    if length and not torch.isin(torch.arange(rows) * length, bounds).all():
        raise BatchError(
            f"{key} lets a document run from one sequence into the next. Put a boundary at each sequence."
        )
    return bounds
