"""Numbers by which the ranks of a replica can tell whether they were given the same batch. Every bit counts."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from oslo.call_context import Batch
from oslo.compat.torch_private import has_values
from oslo.nested import tensors_in

_MOST_WEIGHTED = 1 << 16  # words. A larger tensor is first folded into the sums of its rows and columns
_COLUMNS = 1021  # a prime, so that no image's or row's period lines up with it
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, with bits that look random


def is_compared_on_device(tensor: Tensor) -> bool:
    """Pixels and embeddings that are on a GPU already. Tokens and labels are on the host for the other checks."""
    return tensor.is_floating_point() and not tensor.is_cpu


def outline_checksum(batch: Batch, with_settings: bool) -> int:
    """Of the tensors' names, shapes and places and, if asked, of the arguments that are numbers or words."""
    outline: list[tuple[object, ...]] = []
    for name, value in sorted(batch.items()):
        outline += [(name, one.shape, is_compared_on_device(one)) for one in tensors_in(value)]
        if with_settings and isinstance(value, int | float | str):
            outline.append((name, value))
    return zlib.crc32(repr(outline).encode())


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """An int64 scalar of the tensors' values, computed on that device. The arithmetic wraps around."""
    parts = [_words(tensor.detach().to(device)) for tensor in tensors if has_values(tensor) and tensor.numel()]
    if not parts:
        return torch.zeros((), dtype=torch.int64, device=device)
    words = torch.cat(parts).long()
    weights = torch.arange(1, len(words) + 1, device=device) * _MIXERS[0]
    weights = (weights ^ (weights >> 29)) * _MIXERS[1] | 1
    return (words * weights).sum()


def _words(tensor: Tensor) -> Tensor:
    """The tensor's bytes as int32, or fewer words that change when any of those does."""
    flat = tensor.reshape(-1)
    data = (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = data.view(torch.int32)
    if len(words) <= _MOST_WEIGHTED:
        return words
    in_rows = len(words) // _COLUMNS * _COLUMNS
    table = words[:in_rows].view(-1, _COLUMNS)
    return torch.cat([table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), words[in_rows:]])
