"""A formula's linear layers as tensors, LoRA included, and their products without a call of the modules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat.linear import OwnProduct, feature_counts, finished, is_only_product, is_plain_linear, matrix, started
from oslo.compat.peft import active_lora
from oslo.compat.torch_private import is_intercepted
from oslo.kernels.arguments import concatenated
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.linear import linear
from oslo.kernels.lora import add_low_rank

LinearLayer = nn.Linear | Conv1D


class LowRank(NamedTuple):
    """One unmerged LoRA adapter of a layer: `scale * dropout(x, p) @ a.T @ b.T`."""

    a: Tensor  # (rank, in_features)
    b: Tensor  # (out_features, rank)
    scale: float
    p: float  # 0 outside training


# One adapter's A, B, dropout and scale, as `active_lora` gives them.
LoraModules = tuple[nn.Linear, nn.Linear, nn.Module, float]


def read_adapters(adapters: Sequence[LoraModules], is_plain: Callable[[nn.Module], bool]) -> list[LowRank] | None:
    """The adapters as tensors, or None if one has to be called.

    Args:
        is_plain: whether the caller may multiply by a linear layer's weight in place of calling the layer.
    """
    updates = []
    for a, b, dropout, scale in adapters:
        are_products = is_plain(a) and is_plain(b) and a.bias is None and b.bias is None
        if not are_products or not isinstance(scale, int | float):
            return None
        p = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        updates.append(LowRank(a.weight, b.weight, scale, p))
    return updates


class LinearParts(NamedTuple):
    """A layer that computes `finished(layer, x @ weight.T + its updates) + layer.bias`.

    On a tensor rank these are its slices, and `compat.linear.finished` is a row-parallel layer's all-reduce.
    """

    layer: LinearLayer  # without peft's wrapper
    updates: tuple[LowRank, ...] = ()

    @property
    def out_features(self) -> int:
        return feature_counts(self.layer)[1] if isinstance(self.layer, OwnProduct) else len(matrix(self.layer))


def linear_parts(module: nn.Module) -> LinearParts | None:
    """The layer as it is now, or None if it has to be called: it is hooked, or more than plain LoRA."""
    if is_only_product(module):
        return LinearParts(cast(LinearLayer, module))
    adapters = active_lora(module)
    if adapters is None or is_intercepted(module) or not is_only_product(base := module.get_submodule("base_layer")):
        return None
    if any(is_intercepted(dropout) for _, _, dropout, _ in adapters):
        return None
    updates = read_adapters(adapters, is_plain_linear)
    return None if updates is None else LinearParts(cast(LinearLayer, base), tuple(updates))


def concatenated_outputs(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """`cat([layer(x) for layer in layers], -1)`, written straight into one output unless a layer has to be called.

    x: (..., hidden_size) -> (..., the sum of the layers' out_features).
    """
    found = [parts for parts in map(linear_parts, layers) if parts is not None]
    if len(found) < len(layers):
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
    x = started(found[0].layer, x)
    return _with_updates(_joint_product([parts.layer for parts in found], x), x, found)


def last_projection(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A branch's last layer: its output, (..., hidden_size), and the bias that is still to be added to that."""
    parts = linear_parts(layer)
    if parts is None:
        return layer(x), None
    base = parts.layer
    product = base.product(x, None) if isinstance(base, OwnProduct) else linear(x, [matrix(base)])
    return finished(base, _with_updates(product, x, [parts])), base.bias  # a row-parallel layer all-reduces here


def _joint_product(layers: Sequence[LinearLayer], x: Tensor) -> Tensor:
    """`x @ weight.T + bias` of each layer, side by side."""
    if any(isinstance(layer, OwnProduct) for layer in layers):
        outputs = [
            layer.product(x, layer.bias) if isinstance(layer, OwnProduct) else linear(x, [matrix(layer)], layer.bias)
            for layer in layers
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    weights = [matrix(layer) for layer in layers]
    biases = [layer.bias for layer in layers]
    bias = biases[0]
    if len(layers) > 1 and any(own is not None for own in biases):
        pairs = zip(weights, biases, strict=True)
        bias = concatenated([weight.new_zeros(len(weight)) if own is None else own for weight, own in pairs])
    return linear(x, weights, bias)


def _with_updates(y: Tensor, x: Tensor, layers: Sequence[LinearParts]) -> Tensor:
    """Adds the layers' LoRA updates to their joint output `y`. The updates' first matrices share one product."""
    if not any(parts.updates for parts in layers):
        return y
    updates: list[LowRank] = []
    starts = []
    start = 0
    for parts in layers:
        updates += parts.updates
        starts += [start] * len(parts.updates)
        start += parts.out_features

    # An adapter in fp32 multiplies in the model's 16 bits, as it would under autocast.
    x = x.to(y.dtype)
    if any(update.p for update in updates):  # each has a mask of its own
        inputs = [bias_dropout_add(x, None, None, update.p) for update in updates]
        h = torch.cat([linear(own, [update.a.to(y.dtype)]) for own, update in zip(inputs, updates, strict=True)], -1)
    else:
        h = linear(x, [concatenated([update.a for update in updates]).to(y.dtype)])
    return add_low_rank(y, h, [(update.scale * update.b).to(y.dtype) for update in updates], starts)
