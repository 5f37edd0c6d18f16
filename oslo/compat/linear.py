"""One view of the two linear layers in transformers: `nn.Linear`, and `Conv1D`, which stores its weight transposed."""

from typing import cast

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat.torch_private import is_intercepted


class Projection(nn.Module):
    """Mixin for a linear layer that computes `finish(x @ weight.T) + bias`, so that a kernel may do the rest."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def finish(self, product: Tensor) -> Tensor:
        """What comes between the product and the bias, such as a row-parallel layer's all-reduce."""
        return product


class OwnProduct(nn.Module):
    """Mixin for a linear layer that stores its weight in a form of its own, such as 4 bits. No kernel reads it."""

    bias: nn.Parameter | None

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, in a tensor that the caller may write to."""
        raise NotImplementedError


def is_linear(layer: nn.Module) -> bool:
    """Whether the layer is an `nn.Linear` or a `Conv1D`, or of any subclass."""
    return isinstance(layer, nn.Linear | Conv1D)


def is_stock_linear(layer: nn.Module) -> bool:
    """Whether the layer is exactly an `nn.Linear` or a `Conv1D`, with no subclass or mixin."""
    return type(layer) in (nn.Linear, Conv1D)


def output_dim(layer: nn.Module) -> int:
    """The dimension of the weight that runs over output features."""
    return 1 if isinstance(layer, Conv1D) else 0


def matrix(layer: nn.Module) -> Tensor:
    """The weight as (out_features, in_features)."""
    return layer.weight.t() if isinstance(layer, Conv1D) else cast(Tensor, layer.weight)


def refresh_sizes(layer: nn.Module) -> None:
    """Makes the layer's size attributes agree with its weight."""
    out_features, in_features = matrix(layer).shape
    if isinstance(layer, Conv1D):
        vars(layer).update(nf=out_features, nx=in_features)
    else:
        vars(layer).update(out_features=out_features, in_features=in_features)


def is_only_product(layer: nn.Module) -> bool:
    """Whether calling the layer would compute its product, add its bias and do nothing else."""
    return (is_stock_linear(layer) or isinstance(layer, Projection)) and not is_intercepted(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer is only a product, with a weight that a kernel can read."""
    return not isinstance(layer, OwnProduct) and is_only_product(layer)


def finished(layer: nn.Module, product: Tensor) -> Tensor:
    """A plain layer's output before its bias, given `product = x @ weight.T` of shape (..., out_features)."""
    return layer.finish(product) if isinstance(layer, Projection) else product


def started(layer: nn.Module, x: Tensor) -> Tensor:
    """A plain layer's input as its product takes it. For a column-parallel layer, that is after Megatron's f."""
    region = vars(layer).get("region")
    return x if region is None else region.column_input(x)


def feature_counts(layer: nn.Module) -> tuple[int, int]:
    """The widths of a linear layer's input and output on this rank, whatever has become of its weight."""
    own = vars(layer)
    names = ("nx", "nf") if isinstance(layer, Conv1D) else ("in_features", "out_features")
    in_features, out_features = (getattr(layer, name) for name in names)
    if "local_kv_features" in own:  # a packed layer, whose ranks exchange their parts of a shared KV head
        out_features += len(own["local_kv_features"]) - own["kv_features_by_rank"][own["region"].axis.rank]
    return in_features, out_features
