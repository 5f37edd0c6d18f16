"""What the finders ask about a module's layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from oslo.compat.linear import is_linear, matrix
from oslo.compat.mixins import original_classes


def has_linear(module: nn.Module, path: str) -> bool:
    """Whether the module has, at that path, a linear layer of torch's or transformers' own."""
    layer: Any = module
    for name in path.split("."):
        layer = dict(layer.named_children()).get(name)
        if layer is None:
            return False
    if not is_linear(layer):
        return False
    is_known_class = original_classes(type(layer))[0].__module__.startswith(("torch.", "transformers."))
    return is_known_class and layer.weight.ndim == 2  # ZeRO 3 leaves it flat and empty


def out_features(module: nn.Module, path: str) -> int:
    return matrix(module.get_submodule(path)).shape[0]


def in_features(module: nn.Module, path: str) -> int:
    return matrix(module.get_submodule(path)).shape[1]


def parameters_outside(module: nn.Module, layers: tuple[str, ...]) -> Iterator[tuple[str, nn.Parameter]]:
    """The module's named parameters, but for those of the given layers."""
    for name, parameter in module.named_parameters():
        if name.rpartition(".")[0] not in layers:
            yield name, parameter
