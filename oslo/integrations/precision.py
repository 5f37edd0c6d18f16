"""Mixed precision as accelerate gives it: autocast inside the model's call, and fp32 outputs."""

from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn


class _Autocast:
    """A pair of hooks. accelerate replaces `forward`, after which oslo could not tell what loss the model computes."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._open: list[torch.autocast] = []
        self.handles = [
            model.register_forward_pre_hook(self._enter, prepend=True),
            model.register_forward_hook(self._leave, always_call=True),
        ]

    def _enter(self, model: nn.Module, args: Any) -> None:
        self._open.append(torch.autocast(self._device.type, self._dtype).__enter__())

    def _leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        if self._open:  # an earlier hook may have raised
            self._open.pop().__exit__(None, None, None)
        return convert_to_fp32(output)


def set_autocast(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Makes the model's calls compute in `dtype` from now on, or with None in the dtype of its weights."""
    if earlier := vars(model).pop("_autocast", None):
        for handle in earlier.handles:
            handle.remove()
    if dtype is not None:
        vars(model)["_autocast"] = _Autocast(model, device, dtype)
