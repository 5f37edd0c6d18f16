"""The private method in which some of transformers' layers run a causal convolution and its activation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def has_short_conv(module: nn.Module) -> bool:
    return hasattr(type(module), "_short_conv") and isinstance(getattr(module, "conv1d", None), nn.Conv1d)


class ReplacesShortConv(nn.Module):
    """Mixin for such a layer."""

    def convolve(self, x: Tensor, own_code: Callable[[], Tensor]) -> Tensor:
        """(batch, length, channels) -> the same shape. `own_code` gives what the layer would."""
        raise NotImplementedError

    def _short_conv(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.convolve(x, partial(super()._short_conv, x, *args, **kwargs))  # type: ignore[misc]
