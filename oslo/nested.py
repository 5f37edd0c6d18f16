"""Tensors inside dicts, lists and tuples, such as a model's inputs and outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

Leaf = TypeVar("Leaf")


def leaves(nested: object, kind: type[Leaf]) -> Iterator[Leaf]:
    """Every value of that class in the dicts, lists and tuples, at any depth."""
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, Mapping):
        yield from leaves(list(nested.values()), kind)
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from leaves(part, kind)


def tensors_in(nested: object) -> Iterator[Tensor]:
    return leaves(nested, Tensor)


def mapped(function: Callable[[Leaf], object], nested: Any, kind: type[Leaf]) -> Any:
    """A copy of the dicts, lists and tuples, with the function's result in place of each of their `leaves`."""
    if isinstance(nested, kind):
        return function(nested)
    if isinstance(nested, Mapping):
        changed = copy.copy(nested) if isinstance(nested, MutableMapping) else {}
        for key, value in nested.items():
            changed[key] = mapped(function, value, kind)
        return changed
    if isinstance(nested, list | tuple):
        return getattr(type(nested), "_make", type(nested))(mapped(function, value, kind) for value in nested)
    return nested


def to_device(nested: Any, device: torch.device | str | int) -> Any:
    """Moves a batch's tensors.

    Args:
        nested: a tensor, or dicts, lists and tuples that hold some.
        device: where they go.

    Returns:
        A copy of the containers, with their tensors on the device.
    """
    return mapped(lambda tensor: tensor.to(device), nested, Tensor)


def edited(output: "ModelOutput", **changes: object) -> "ModelOutput":
    """A copy of the output with some fields changed. `ModelOutput` cannot delete a key, and appends new ones last."""
    return type(output)(**{**output, **changes})
