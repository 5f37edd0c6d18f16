"""Reads the linear layer at a formula's path as tensors, for a kernel that computes it without calling it."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from oslo.compat.linear import is_plain_linear, matrix
from oslo.compat.peft import active_lora
from oslo.compat.torch_private import is_intercepted


class LowRank(NamedTuple):
    """One unmerged LoRA adapter of a layer: `scale * dropout(x, p) @ a.T @ b.T`."""

    a: Tensor  # (rank, in_features)
    b: Tensor  # (out_features, rank)
    scale: float
    p: float  # 0 outside training


class LinearParts(NamedTuple):
    """A layer that computes `finished(layer, x @ weight.T + its updates) + layer.bias`.

    On a tensor rank these are its slices, and `compat.linear.finished` is a row-parallel layer's all-reduce.
    """

    layer: Any  # the `nn.Linear` or `Conv1D`, without peft's wrapper
    weight: Tensor  # (out_features, in_features); a transposed view for a `Conv1D`
    updates: tuple[LowRank, ...] = ()


def linear_parts(module: nn.Module) -> LinearParts | None:
    """The layer as it is now, or None if it has to be called: it is quantized, hooked, or more than plain LoRA."""
    if is_plain_linear(module):
        return LinearParts(module, matrix(module))
    adapters = active_lora(module)
    if adapters is None or is_intercepted(module) or not is_plain_linear(base := module.get_submodule("base_layer")):
        return None

    updates = []
    for a, b, dropout, scale in adapters:
        if not (is_plain_linear(a) and is_plain_linear(b)) or b.bias is not None or is_intercepted(dropout):
            return None
        p = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        updates.append(LowRank(a.weight, b.weight, scale, p))
    return LinearParts(base, matrix(base), tuple(updates))
