"""Checks of the operations' arguments. Kernels read raw memory, so a wrong shape must stop here."""

import torch
from torch import Tensor


def check_shape(name: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    """Raises unless the tensor is absent or has one of the shapes."""
    if tensor is not None and not any(tensor.shape == shape for shape in shapes):
        wanted = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {wanted}, but has {tuple(tensor.shape)}.")


def check_tokens(name: str, x: Tensor, dimensions: int, starts: Tensor | None) -> None:
    """Raises unless `x` is (batch, length, ...) with at least one token in a row, and `starts` marks its tokens."""
    if x.ndim != dimensions or 0 in x.shape[1:]:
        raise ValueError(
            f"{name} must have {dimensions} dimensions, of which only the batch may be empty, but has {tuple(x.shape)}."
        )
    check_shape("starts", starts, x.shape[:2])
    if starts is not None and (starts.dtype != torch.bool or starts.device != x.device):
        raise ValueError(f"starts must be torch.bool on {x.device}, but is {starts.dtype} on {starts.device}.")


def check_groups(heads: int, groups: int, name: str) -> None:
    """Raises unless each of the groups serves equally many heads."""
    if heads % groups:
        raise ValueError(f"The {heads} heads must be a multiple of the {groups} {name}.")
