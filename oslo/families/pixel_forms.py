"""The forms in which processors hand pictures to a model, made from random numbers.

A model's arguments tell which forms are worth a try, and tiny_images.py finds the one that it takes.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from oslo.families.config_fields import IMAGE_SIZE

Shape = tuple[int, int]  # a picture's height and width, in the squares of patches that become one token
PictureRows = Sequence[Sequence[Shape]]  # the pictures of each row
PixelForm = Callable[[PictureRows], dict[str, Tensor]]

_COLOURS = 3


@dataclass(frozen=True)
class _Tower:
    """What a config says of its tower's input."""

    side: int  # of a picture of a fixed size, in pixels
    patch: int  # likewise of a patch
    merge: int  # how many patches along a side become one token
    frames: int  # in a patch
    tiles: int  # that each picture is padded to

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "_Tower":
        def size(default: int, *names: str) -> int:
            values: Any = (getattr(one, name, None) for one in _parts(config) for name in names)
            value = next(filter(None, values), default)
            return value if isinstance(value, int) else value[0]

        merges = ("spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size", "downsample_factor")
        return cls(
            size(IMAGE_SIZE, "image_size"),
            size(1, "patch_size"),
            size(2, *merges),
            size(1, "temporal_patch_size", "patch_temporal"),
            size(1, "max_num_tiles"),
        )


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The configs that may describe the tower, innermost first."""
    for name in config.sub_configs:
        if name not in ("text_config", "audio_config") and (part := getattr(config, name, None)) is not None:
            yield from _parts(part)
    yield config


def forms_for(config: PreTrainedConfig, arguments: Collection[str]) -> list[PixelForm]:
    """The forms that a model may take, given the names of its `forward`'s arguments."""
    tower = _Tower.of(config)
    patch, frames, token = tower.patch, tower.frames, tower.patch * tower.merge
    flat = _COLOURS * patch**2
    forms: list[Callable[..., dict[str, Tensor]]] = []
    if "image_grid_thw" in arguments or "image_grid_hw" in arguments:
        shapes = ((frames * flat,), (flat,), (_COLOURS, patch, patch))
        forms += [functools.partial(_on_grids, patch=shape, merge=tower.merge) for shape in shapes]
        forms.append(functools.partial(_on_grids, patch=(token, token, _COLOURS), merge=1))
    if "image_position_ids" in arguments:
        forms.append(functools.partial(_with_positions, features=flat, merge=tower.merge))
        forms.append(functools.partial(_with_positions, features=_COLOURS * token**2, merge=1))
    by_argument = {
        "spatial_shapes": [_padded_patches],
        "target_sizes": [_side_by_side],
        "image_token_pooling": [_pooled_crops],
        "aspect_ratio_ids": [_padded_tiles],
        "pixel_attention_mask": [_by_row, _by_row_and_flagged],
        "image_attention_mask": [_by_row],
        "image_sizes": [_of_any_size, _in_tiles],
    }
    forms += [form for argument, some in by_argument.items() if argument in arguments for form in some]
    forms += [_of_one_size, _as_patches, _as_frames]
    return [functools.partial(_made, form, tower, arguments) for form in forms]


def _made(
    form: Callable[..., dict[str, Tensor]], tower: _Tower, arguments: Collection[str], rows: PictureRows
) -> dict[str, Tensor]:
    return {name: value for name, value in form(tower, rows).items() if name in arguments}


def _pixels(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _sizes(rows: PictureRows, scale: int) -> Tensor:
    """(pictures, 2)"""
    return torch.tensor([shape for row in rows for shape in row]) * scale


def _count(rows: PictureRows) -> int:
    return sum(map(len, rows))


def _of_one_size(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    pixels = _pixels(_count(rows), _COLOURS, tower.side, tower.side)
    return {"pixel_values": pixels, "high_res_pixel_values": pixels.flip(-1)}


def _as_patches(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    return {"pixel_values": _pixels(_count(rows), 4, _COLOURS * tower.patch**2)}


def _as_frames(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    return {"pixel_values": _pixels(4 * _count(rows), tower.frames, tower.patch, tower.patch, _COLOURS)}


def _of_any_size(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """Padded to the largest."""
    sizes = _sizes(rows, tower.patch * tower.merge)
    return {"pixel_values": _pixels(len(sizes), _COLOURS, *sizes.amax(0).tolist()), "image_sizes": sizes}


def _in_tiles(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """A small copy of each picture, and its one tile."""
    count = _count(rows)
    pixels = _pixels(count, 2, _COLOURS, tower.side, tower.side)
    return {"pixel_values": pixels, "image_sizes": torch.full((count, 2), tower.side)}


def _by_row(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """Each row is padded with black pictures."""
    pictures = _of_one_size(tower, rows)["pixel_values"].split([len(row) for row in rows])
    pixels = pad_sequence(list(pictures), batch_first=True)
    return {"pixel_values": pixels, "pixel_attention_mask": (pixels[:, :, 0] != 0).long()}


def _by_row_and_flagged(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """The mask is of pictures, and not of pixels."""
    pixels = _by_row(tower, rows)["pixel_values"]
    return {"pixel_values": pixels, "pixel_attention_mask": pixels.flatten(2).any(2)}


def _padded_tiles(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """By row, and each picture is one tile and padding."""
    pixels = _by_row(tower, rows)["pixel_values"].unsqueeze(2)
    pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, tower.tiles - 1))
    mask = torch.zeros(pixels.shape[:3], dtype=torch.long)
    mask[..., 0] = 1
    return {"pixel_values": pixels, "aspect_ratio_ids": pixels.flatten(2).any(2).long(), "aspect_ratio_mask": mask}


def _on_grids(tower: _Tower, rows: PictureRows, patch: tuple[int, ...], merge: int) -> dict[str, Tensor]:
    """The patches of all pictures in one list."""
    grids = _sizes(rows, merge)
    return {
        "pixel_values": _pixels(int(grids.prod(1).sum()), *patch),
        "image_grid_thw": F.pad(grids, (1, 0), value=1),
        "image_grid_hw": grids,
        "image_merge_sizes": torch.full((len(grids),), merge),
    }


def _with_positions(tower: _Tower, rows: PictureRows, features: int, merge: int) -> dict[str, Tensor]:
    """The patches of each picture, padded, and the column and row of each."""
    places = [torch.cartesian_prod(*map(torch.arange, size)).flip(1) for size in _sizes(rows, merge).tolist()]
    positions = pad_sequence(places, batch_first=True, padding_value=-1)
    return {"pixel_values": _pixels(*positions.shape[:2], features), "image_position_ids": positions}


def _padded_patches(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    sizes = _sizes(rows, tower.merge)
    mask = torch.arange(int(sizes.prod(1).max())) < sizes.prod(1, keepdim=True)
    pixels = _pixels(*mask.shape, _COLOURS * tower.patch**2)
    return {"pixel_values": pixels, "spatial_shapes": sizes, "pixel_attention_mask": mask.long()}


def _side_by_side(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """The patches of all pictures in one strip. They are merged twice."""
    sizes = _sizes(rows, tower.merge**2)
    pixels = _pixels(1, _COLOURS, tower.patch, tower.patch * int(sizes.prod(1).sum()))
    return {"pixel_values": pixels, "target_sizes": sizes}


def _pooled_crops(tower: _Tower, rows: PictureRows) -> dict[str, Tensor]:
    """One crop of each picture, and which of its patches each token pools."""
    count, patches = _count(rows), (tower.side // tower.patch) ** 2
    pooling = torch.arange(patches).view(-1, 4)
    side = math.isqrt(len(pooling))
    return {
        "pixel_values": _pixels(count, patches, _COLOURS * tower.patch**2),
        "image_token_pooling": pooling.repeat(count, 1),
        "image_grids": torch.tensor([[side, side, 0, 0]] * count),
        "image_num_crops": torch.ones(count, dtype=torch.long),
    }
