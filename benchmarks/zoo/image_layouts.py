"""The forms in which processors give images. A model's arguments say which are worth trying."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

_MERGES = ("spatial_merge_size", "merge_kernel_size", "merge_size", "pooling_kernel_size")
Entries = dict[str, Tensor]
Noise = Callable[..., Tensor]


def _joined(batch: Entries, images: list[list[Entries]]) -> Entries:
    every = [image for own in images for image in own]
    return batch | {key: torch.cat([own[key] for own in every]) for key in (every[0] if every else ())}


def _by_sample(batch: Entries, images: list[list[Entries]]) -> Entries:
    """Samples with fewer images get blank ones."""
    if not any(images):
        return batch
    first = next(own[0] for own in images if own)
    stacks = {
        key: [torch.cat([blank[:0], *(own[key] for own in each)]) for each in images]
        for key, blank in first.items()
    }
    return batch | {key: pad_sequence(parts, batch_first=True) for key, parts in stacks.items()}


def _side_by_side(batch: Entries, images: list[list[Entries]]) -> Entries:
    """The patches of all images are one wide image."""
    every = [image for own in images for image in own]
    dims = {"pixel_values": -1, "target_sizes": 0} if every else {}
    return batch | {key: torch.cat([own[key] for own in every], dim) for key, dim in dims.items()}


@dataclass(frozen=True)
class Layout:
    """A model that `is_paired` needs one image for each sample."""

    image: Callable[[tuple[int, int], Noise], Entries]
    collated: Callable[[Entries, list[list[Entries]]], Entries] = _joined
    has_placeholders: bool = True
    is_paired: bool = False


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    parts = [getattr(config, name, None) for name in ("vision_config", "encoder")]
    parts += [getattr(parts[1], "vision_config", None), getattr(config, "vq_config", None), config]
    found = (getattr(part, name, None) for name in names for part in parts)
    value = next((own for own in found if own is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def layouts(model: nn.Module) -> Iterator[Layout]:
    takes, config = inspect.signature(model.forward).parameters, model.config
    patch = _setting(config, "patch_size", "spatial_patch_size", default=4)
    side = _setting(config, "image_size", "resolution", default=4 * patch)
    merge = getattr(config, "spatial_merge_size", None) or _setting(config, *_MERGES, default=2)

    def square(_: Any, noise: Noise) -> Entries:
        key = "pixel_values_images" if "pixel_values_images" in takes else "pixel_values"
        extra = (
            _setting(config.high_res_vision_config, "image_size") if "high_res_pixel_values" in takes else 0
        )
        return {key: noise(1, 3, side, side)} | (
            {"high_res_pixel_values": noise(1, 3, extra, extra)} if extra else {}
        )

    def gridded(*shape: int) -> Layout:
        def image(size: tuple[int, int], noise: Noise) -> Entries:
            height, width = (own * merge for own in size)
            found = {
                "pixel_values": noise(height * width, *shape),
                "image_grid_thw": torch.tensor([[1, height, width]]),
            }
            return found | (
                {"image_merge_sizes": torch.tensor([merge])} if "image_merge_sizes" in takes else {}
            )

        return Layout(image)

    def padded(size: tuple[int, int], noise: Noise) -> Entries:
        pixels = torch.zeros(1, 3, 3 * merge * patch, 4 * merge * patch)
        height, width = ((own + 1) * merge * patch for own in size)
        pixels[..., :height, :width] = noise(3, height, width)
        return {"pixel_values": pixels, "image_sizes": torch.tensor([[height, width]])}

    def tiled(size: tuple[int, int], noise: Noise) -> Entries:
        shape = [side * min(own, 2) for own in size]
        return {"pixel_values": noise(1, 5, 3, side, side), "image_sizes": torch.tensor([shape])}

    def masked(size: tuple[int, int], noise: Noise) -> Entries:
        mask = torch.zeros(1, side, side, dtype=torch.bool)
        mask[:, : side * min(size[0], 2) // 2, : side * min(size[1], 2) // 2] = True
        return {"pixel_values": noise(1, 3, side, side) * mask, "pixel_attention_mask": mask}

    def in_patches(size: tuple[int, int], noise: Noise) -> Entries:
        height, width = (own * merge for own in size)
        places, most = torch.cartesian_prod(torch.arange(width), torch.arange(height)), 6 * merge**2
        pixels = {"pixel_values": noise(1, most, 3 * patch**2)}
        if "image_position_ids" in takes:
            return pixels | {
                "image_position_ids": torch.cat([places, places.new_full((most - len(places), 2), -1)])[None]
            }
        mask = (torch.arange(most) < len(places)).long()[None]
        return pixels | {"spatial_shapes": torch.tensor([[height, width]]), "pixel_attention_mask": mask}

    def in_merged_patches(size: tuple[int, int], noise: Noise) -> Entries:
        places = torch.cartesian_prod(torch.arange(size[1]), torch.arange(size[0]))
        places = torch.cat([places, places.new_full((6 - len(places), 2), -1)])
        return {"pixel_values": noise(1, 6, 3 * (merge * patch) ** 2), "image_position_ids": places[None]}

    def in_a_row(size: tuple[int, int], noise: Noise) -> Entries:
        height, width = (4 * own for own in size)
        pixels = noise(1, 3, patch, patch * height * width)
        return {"pixel_values": pixels, "target_sizes": torch.tensor([[height, width]], dtype=torch.int32)}

    def flattened(size: tuple[int, int], noise: Noise) -> Entries:
        places = torch.cartesian_prod(*(torch.arange(1.0, 3),) * 2)
        width = _setting(config, "patch_embed_hidden_size")
        return {"flattened_patches": torch.cat([places, noise(4, width)], 1)[None]}

    def tiles_of_sample(size: tuple[int, int], noise: Noise) -> Entries:
        tiles = _setting(config, "max_num_tiles")
        mask = (torch.arange(tiles) < size[0]).long()
        ratios = {"aspect_ratio_ids": torch.tensor([[size[0]]]), "aspect_ratio_mask": mask[None, None]}
        return ratios | {"pixel_values": noise(1, 1, tiles, 3, side, side)}

    def with_entries(more: Callable[[Entries], Entries], *dropped: str) -> Any:
        def collated(batch: Entries, images: list[list[Entries]]) -> Entries:
            found = _joined(batch, images)
            return {key: own for key, own in (found | more(found)).items() if key not in dropped}

        return collated

    paired: Any = {"has_placeholders": False, "is_paired": True}
    if "image_grid_thw" in takes:
        frames = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
        shapes = [(3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch), (patch, patch, 3)]
        yield from (gridded(*shape) for shape in dict.fromkeys(shapes))
    elif "target_sizes" in takes:
        yield Layout(in_a_row, _side_by_side)
    elif "spatial_shapes" in takes or "image_position_ids" in takes:
        yield Layout(in_patches)
        yield Layout(in_merged_patches)
    elif "flattened_patches" in takes and "input_ids" in takes:
        yield Layout(flattened, is_paired=True)
    elif "flattened_patches" in takes:
        yield Layout(flattened, with_entries(lambda _: {}, "input_ids", "attention_mask"), **paired)
    elif "aspect_ratio_ids" in takes:

        def crossing(own: Entries) -> Entries:
            return {
                "cross_attention_mask": own["aspect_ratio_mask"][:, None]
                * own["attention_mask"][..., None, None]
            }

        yield Layout(tiles_of_sample, with_entries(crossing), **paired)
    elif "image_attention_mask" in takes:

        def seeing(own: Entries) -> Entries:
            return {
                "image_attention_mask": own["attention_mask"][..., None],
                "pixel_values": own["pixel_values"][:, None],
            }

        yield Layout(square, with_entries(seeing), **paired)
    elif "qformer_input_ids" in takes:
        yield Layout(
            square, with_entries(lambda own: {"qformer_input_ids": own["input_ids"][:, -5:]}), is_paired=True
        )
    elif "pixel_attention_mask" in takes:
        yield Layout(masked, _by_sample)
        yield Layout(
            lambda *given: square(*given) | {"pixel_attention_mask": torch.ones(1).bool()}, _by_sample
        )
    elif "image_patches" in takes:
        yield Layout(lambda size, noise: {"pixel_values": noise(size[0] * size[1], 3 * patch**2)})
    elif hasattr(config, "image_grid_pinpoints"):
        yield Layout(tiled)
    elif "input_ids" not in takes:
        yield Layout(square, with_entries(lambda _: {}, "input_ids", "attention_mask"), **paired)
    elif "pixel_values" in takes:
        if "image_sizes" in takes and _setting(config, "model_type") == "pixtral":
            yield Layout(padded)
        is_paired = hasattr(config, "qformer_config") or "image_embeds_position_mask" in takes
        yield Layout(square, is_paired=is_paired)
        yield Layout(padded)
        yield Layout(square, **paired)
