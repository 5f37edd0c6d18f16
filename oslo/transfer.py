"""Copies from the host to a device that do not make the host wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. A plain copy from the host would first wait for all the work that is queued on a GPU."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda" and not (tensor.requires_grad or torch.compiler.is_compiling()):
        # Always into new pinned memory, so the caller may overwrite its tensor before the copy has run.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)
