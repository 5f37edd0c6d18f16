"""A formula's linear layers as tensors, LoRA included, and their products without a call of the modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oslo.compat.linear import finished, is_plain_linear, matrix, started
from oslo.compat.peft import active_lora
from oslo.compat.torch_private import is_intercepted
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.linear import linear
from oslo.kernels.lora import add_low_rank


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


def concatenated_outputs(layers: Sequence[Any], x: Tensor) -> Tensor:
    """`cat([layer(x) for layer in layers], -1)`, written straight into one output unless a layer has to be called.

    x: (..., hidden_size) -> (..., the sum of the layers' out_features).
    """
    found = [parts for parts in map(linear_parts, layers) if parts is not None]
    if len(found) < len(layers):
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
    x = started(found[0].layer, x)
    biases = [parts.layer.bias for parts in found]
    bias = biases[0]
    if len(found) > 1 and any(own is not None for own in biases):
        zeros = [parts.weight.new_zeros(len(parts.weight)) for parts in found]
        bias = torch.cat([zero if own is None else own for zero, own in zip(zeros, biases, strict=True)])
    return _with_updates(linear(x, [parts.weight for parts in found], bias), x, found)


def last_projection(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A branch's last layer: its output, (..., hidden_size), and the bias that is still to be added to that."""
    parts = linear_parts(layer)
    if parts is None:
        return layer(x), None
    product = _with_updates(linear(x, [parts.weight]), x, [parts])
    return finished(parts.layer, product), parts.layer.bias  # a row-parallel layer all-reduces here


def _with_updates(y: Tensor, x: Tensor, layers: Sequence[LinearParts]) -> Tensor:
    """Adds the layers' LoRA updates to their joint output `y`. The updates' first matrices share one product."""
    updates: list[LowRank] = []
    starts = []
    start = 0
    for parts in layers:
        updates += parts.updates
        starts += [start] * len(parts.updates)
        start += len(parts.weight)
    if not updates:
        return y

    # An adapter in fp32 multiplies in the model's 16 bits, as it would under autocast.
    x = x.to(y.dtype)
    if any(update.p for update in updates):  # each has a mask of its own
        inputs = [bias_dropout_add(x, None, None, update.p) for update in updates]
        h = torch.cat([linear(own, [update.a.to(y.dtype)]) for own, update in zip(inputs, updates, strict=True)], -1)
    else:
        h = linear(x, [torch.cat([update.a for update in updates]).to(y.dtype)])
    return add_low_rank(y, h, [(update.scale * update.b).to(y.dtype) for update in updates], starts)
