"""The forms in which processors batch images: which row each belongs to, and how to cut and join such batches.

A call has its images in the order of their tokens. Each of their arguments has one of these forms:

    by image    (images, ...)              pixels or tiles, and the integers that describe each: a size, a grid
    by piece    (pieces of all, ...)       patches or crops, as many for each image as such integers say
    strip       (1, channels, side, all patches x side)
    by token    (image tokens, ...)
    by row      (rows, ...)                counts; or (rows, tiles, channels, height, width), filled up with zeros

The form is read from the shapes. Every image has tokens, so any other way to deal them to the rows leaves some row with
more tokens than features, on which the model raises. A wrong guess is thus an error, and never a wrong answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.families.vision import PIXELS

_TILED = 5  # dimensions of (rows or images, tiles, channels, height, width)


class Images:
    """The images of one call.

    Args:
        arguments: those that describe them, with the pixels first. Lists of numbers count as tensors.
        is_image_token: (rows, length), boolean.

    Raises:
        ValueError: if the tokens do not fit the images.
    """

    def __init__(self, arguments: Mapping[str, Any], is_image_token: Tensor) -> None:
        self._arguments = arguments
        self._is_token = is_image_token.cpu()
        self._tokens = self._is_token.sum(1).tolist()  # of each row
        tensors = {name: torch.as_tensor(value) for name, value in arguments.items()}
        self._pixels = next(iter(tensors.values()))
        self._integers = [one for one in list(tensors.values())[1:] if not one.is_floating_point() and one.ndim <= 3]
        self._count = min((len(one) for one in self._integers if one.ndim == 2), default=len(self._pixels))
        self._sizes = [_sizes(one) for one in self._integers if len(one) == self._count]
        in_rows = next((counts for counts in self._guesses() if sum(counts) == self._count), None)
        if in_rows is None:
            raise ValueError(
                f"The batch's {sum(self._tokens)} image tokens do not fit its {self._count} images. Make both with the "
                "model's processor, and do not truncate a row inside an image."
            )
        self._edges = list(accumulate(in_rows, initial=0))  # so many images come before each row

    def of_rows(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments for those rows. If they have no image the pixels are None, and the integers are empty."""
        parts = {name: self._cut(name, value, start, stop) for name, value in self._arguments.items()}
        return {name: None if is_pixels(part) and not part.numel() else part for name, part in parts.items()}

    def _guesses(self) -> Iterator[list[int]]:
        """The number of images in each row, by each rule that fits. The surest come first."""
        has_images = [count > 0 for count in self._tokens]
        yield list(map(int, has_images))
        may_be_by_row = self._pixels.ndim == _TILED and len(self._pixels) == len(has_images)
        if may_be_by_row and not any(self._pixels[row].any() for row, has in enumerate(has_images) if not has):
            yield [1] * len(has_images)
        for given in self._integers:
            if given.ndim == 1 and (given > 0).tolist() == has_images and int(given.sum()) == self._count:
                yield given.tolist()
        for sizes in self._sizes:
            yield self._in_proportion_to(sizes)
        yield self._by_runs()
        yield self._in_proportion_to([1] * self._count)

    def _in_proportion_to(self, sizes: list[int]) -> list[int]:
        """If each unit of size gives equally many tokens. Empty if a row would then end inside an image."""
        all_tokens, whole = sum(self._tokens), sum(sizes)
        if not all_tokens or 0 in sizes:
            return []
        places = [units * all_tokens / whole for units in accumulate(sizes, initial=0)]  # where each image starts
        ends = list(accumulate(self._tokens, initial=0))
        if not {*ends} <= {*places} or not all(place.is_integer() for place in places):
            return []
        return [stop - start for start, stop in pairwise(map(places.index, ends))]

    def _by_runs(self) -> list[int]:
        """If other tokens stand between the images. Empty if two that are described alike would differ in length."""
        steps = F.pad(self._is_token.int(), (1, 1)).diff()
        lengths = ((steps == -1).nonzero() - (steps == 1).nonzero())[:, 1].tolist()
        if len(lengths) != self._count:
            return []
        described = [one.reshape(self._count, -1).tolist() for one in self._integers if len(one) == self._count]
        length_of: dict[str, int] = {}
        for length, *description in zip(lengths, *described, strict=True):
            if length_of.setdefault(str(description), length) != length:
                return []
        return (steps == 1).sum(1).tolist()

    def _cut(self, name: str, value: Any, start: int, stop: int) -> Any:
        first, last = self._edges[start], self._edges[stop]
        if first == last or not any(self._tokens[start:stop]):
            return value[:0]
        if self._pixels is value and (sizes := next((one for one in self._sizes if _is_strip(value, sum(one))), None)):
            side = value.shape[-2]
            return value[..., sum(sizes[:first]) * side : sum(sizes[:last]) * side]
        by_image = [1] * self._count
        # Further pixels, such as an image's crops, may by chance be as many as the images.
        are_pieces = is_pixels(value) and value is not self._pixels
        for sizes in (*self._sizes, by_image) if are_pieces else (by_image, *self._sizes):
            if len(value) == sum(sizes) and not self._counts_rows(value):
                return value[sum(sizes[:first]) : sum(sizes[:last])]
        if len(value) == len(self._tokens):
            return value[start:stop]
        if len(value) == sum(self._tokens):
            return value[sum(self._tokens[:start]) : sum(self._tokens[:stop])]
        raise ValueError(
            f"oslo cannot tell which of the {len(value)} entries of {name} belong to which of the batch's "
            f"{self._count} images. Set micro_batch_size to the batch's rows, or use tensor_parallel_size."
        )

    def _counts_rows(self, value: Any) -> bool:
        """Whether it is the number of images in each row."""
        if is_pixels(value) or len(value) != len(self._tokens):
            return False
        return torch.as_tensor(value).tolist() == [stop - start for start, stop in pairwise(self._edges)]


def is_pixels(value: object) -> bool:
    """Of an argument that belongs to images: whether only the tower reads it. Integers may also decide positions."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.uint8 or value.ndim > 3)


def _sizes(integers: Tensor) -> list[int]:
    """How many pieces each image has, from the integers that describe it."""
    if integers.ndim == 1:
        return integers.tolist()
    if integers.ndim == 3:  # (images, patches, coordinates), with -1 for padding
        return (integers >= 0).all(-1).sum(-1).tolist()
    if integers.shape[1] == 4:  # two grids: one of the whole image, and one of its crops
        return integers.unflatten(1, (2, 2)).prod(-1).sum(-1).tolist()
    return integers.prod(-1).tolist()


def _is_strip(pixels: Tensor, patches: int) -> bool:
    return pixels.ndim == 4 and len(pixels) == 1 and patches > 1 and pixels.shape[-1] == pixels.shape[-2] * patches


def joined_images(items: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Batches the images of records, each of which has what a processor gave for it alone, and may have none.

    Returns:
        Nothing if the items have no tokens, or if their images have no dimension to join along, but are to be stacked.
    """
    having = [_image_entries(item) for item in items if PIXELS in item and "input_ids" in item]
    if not having:
        return {}
    pixels, *others = having[0][PIXELS], *(value for name, value in having[0].items() if name != PIXELS)
    tables = [one for one in others if one.ndim > 1]
    if pixels.ndim < 4 and not any(pixels.ndim == 2 or len(one) == len(pixels) for one in tables):
        return {}
    is_strip = any(one.ndim == 2 and _is_strip(pixels, sum(_sizes(one))) for one in tables)
    joined = {}
    for name in dict.fromkeys(name for entries in having for name in entries):
        parts = [entries[name] for entries in having if name in entries]
        joined[name] = torch.cat(parts, -1) if is_strip and name == PIXELS else _padded_and_joined(parts)
    return joined


def _image_entries(item: Mapping[str, Any]) -> dict[str, Tensor]:
    """All but the text, the numbers, and what has a value for each token."""
    tensors = {name: torch.as_tensor(value) for name, value in item.items() if not isinstance(value, str | None)}
    return {name: value for name, value in tensors.items() if value.ndim and value.shape != tensors["input_ids"].shape}


def _padded_and_joined(parts: list[Tensor]) -> Tensor:
    """Along the first dimension. As in a processor's own batch, zeros fill up the others."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape)
    for part, place in zip(parts, joined.split(list(map(len, parts))), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return joined
