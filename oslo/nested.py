"""Tensors inside dicts, lists and tuples, such as a model's inputs and outputs."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers.utils import ModelOutput


def tensors_in(nested: object) -> Iterator[Tensor]:
    """Every tensor in the dicts, lists and tuples, at any depth."""
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Mapping):
        yield from tensors_in(list(nested.values()))
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from tensors_in(part)


def to_device(nested: Any, device: torch.device | str | int) -> Any:
    """A copy of the dicts, lists and tuples, with their tensors on the device."""
    if isinstance(nested, Tensor):
        return nested.to(device)
    if isinstance(nested, Mapping):
        moved = copy.copy(nested) if isinstance(nested, MutableMapping) else {}
        for key, value in nested.items():
            moved[key] = to_device(value, device)
        return moved
    if isinstance(nested, list | tuple):
        return getattr(type(nested), "_make", type(nested))(to_device(value, device) for value in nested)
    return nested


def edited(output: "ModelOutput", **changes: object) -> "ModelOutput":
    """A copy of the output with some fields changed. `ModelOutput` cannot delete a key, and appends new ones last."""
    return type(output)(**{**output, **changes})
