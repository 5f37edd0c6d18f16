"""Tells the modules and tensors that the native step can read from those that have to be called."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat.linear import OwnProduct
from oslo.compat.mixins import original_classes
from oslo.families.formula import base_layer
from oslo.parallel.tensor.layers import GatheredColumnParallel, PackedColumnParallel

DROPS_OUT = "the model is in training mode, with dropout or experts"


class Unsupported(Exception):
    """The native step cannot compute something. The message says what, for the user."""

    @classmethod
    def of(cls, error: Exception) -> "Unsupported":
        """For an argument that the native code has refused."""
        message = str(error).rstrip(".")
        return cls(message[:1].lower() + message[1:])


def is_plain_product(layer: nn.Module) -> bool:
    """Whether the layer is `x @ weight.T + bias` on this rank, but for a sum or a join of the ranks' results."""
    is_more = isinstance(layer, OwnProduct | GatheredColumnParallel | PackedColumnParallel)
    return original_classes(type(layer))[0] in (nn.Linear, Conv1D) and not is_more


def classes_inside(module: nn.Module, prefix: str = "") -> dict[str, type]:
    """The class that each module inside had before oslo's passes, by its path. peft's wrappers do not count."""
    found = {}
    for name, child in module.named_children():
        layer = base_layer(child)
        found[prefix + name] = original_classes(type(layer))[0]
        found |= classes_inside(layer, f"{prefix}{name}.")
    return found


def plain_tensor(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or not tensor.numel():
        raise Unsupported("some weights are not plain tensors on the CPU")
    return tensor


def optional_tensor(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else plain_tensor(tensor)
