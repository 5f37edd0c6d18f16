"""Reads linear layers, norms and activations. `Unsupported` is raised for one that would have to be called."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat.linear import OwnProduct, output_dim
from oslo.compat.mixins import original_classes
from oslo.compat.peft import active_lora
from oslo.decoding import layout
from oslo.decoding.copies import StepMatrix, StepWeights
from oslo.decoding.settings import DecodingSettings
from oslo.families import formula as formulas
from oslo.families.formula import base_layer, member
from oslo.fusion.base import Fused, dropout_rate
from oslo.fusion.layers import FusedActivation, FusedNorm
from oslo.fusion.mlp import activation_kind
from oslo.fusion.projections import LinearLayer, read_adapters
from oslo.kernels.int8 import Int8Weight
from oslo.parallel.tensor.layers import GatheredColumnParallel, PackedColumnParallel, RowParallel

DROPS_OUT = "the model is in training mode, with dropout or experts"


class Unsupported(Exception):
    """The native step cannot compute something. The message says what, for the user."""

    @classmethod
    def of(cls, error: Exception) -> "Unsupported":
        """For an argument that the native code has refused."""
        message = str(error).rstrip(".")
        return cls(message[:1].lower() + message[1:])

    @classmethod
    def without_kernel(cls, module: nn.Module) -> "Unsupported":
        return cls(f"{type(module).__name__} has no kernel for one token")


class LayerReader:
    """Reads the linear layers of one step.

    Attributes:
        weights: of the layers that it has read.
        dtype: of the first one's parameter.
    """

    def __init__(self, settings: DecodingSettings) -> None:
        self._settings = settings
        self.weights = StepWeights(settings.copies)
        self.dtype: torch.dtype | None = None

    def linear(self, module: nn.Module) -> layout.NativeLinear:
        adapters = active_lora(module)
        layer = cast(LinearLayer, module if adapters is None else base_layer(module))
        if not _is_plain_product(layer):
            raise Unsupported(f"a {type(layer).__name__} is more than a plain linear layer")

        numbered = [(layout.EVERY_ROW, adapter) for adapter in adapters or ()]
        if self._settings.row_adapters is not None:
            numbered += self._settings.row_adapters.of_layer(layer).items()
        read = read_adapters([adapter for _, adapter in numbered], _is_plain_product)
        if read is None:
            raise Unsupported("an adapter is more than plain LoRA")
        updates = [
            layout.NativeLowRank(plain_tensor(update.a), plain_tensor(update.b), update.scale, number)
            for (number, _), update in zip(numbered, read, strict=True)
        ]

        axis = self._settings.tensor_axis
        first_rank_adds_bias = isinstance(layer, RowParallel) and axis is not None and axis.rank > 0
        bias = None if first_rank_adds_bias else _optional_tensor(layer.bias)
        ((weight, int8),) = self.matrices(layer.weight, is_transposed=output_dim(layer) == 1)
        if not isinstance(layer, GatheredColumnParallel):
            return layout.NativeLinear(weight, bias, int8, updates)
        first, total = sum(layer.features_by_rank[: layer.axis.rank]), sum(layer.features_by_rank)
        own = [one._replace(b=one.b[first : first + len(weight)]) if len(one.b) == total else one for one in updates]
        return layout.NativeLinear(weight, bias, int8, own, first, total)

    def linears(self, owner: nn.Module, paths: Sequence[str | None]) -> list[layout.NativeLinear]:
        return [self.linear(member(owner, path)) for path in paths if path is not None]

    def is_only_its_weights(self, module: nn.Module) -> bool:
        """Whether it has no adapter, and all its outputs."""
        by_row = self._settings.row_adapters
        has_adapters = module is not base_layer(module) or (by_row is not None and bool(by_row.of_layer(module)))
        return not has_adapters and not isinstance(module, GatheredColumnParallel)

    def matrices(self, parameter: Tensor, is_transposed: bool) -> list[StepMatrix]:
        """A layer's weight, or each expert's of a stack."""
        self.dtype = self.dtype or parameter.dtype
        try:
            return self.weights.matrices(plain_tensor(parameter), is_transposed)
        except (TypeError, ValueError) as error:  # a dtype or a stride
            raise Unsupported.of(error) from None


def _is_plain_product(layer: nn.Module) -> bool:
    """Whether the layer is `x @ weight.T + bias` on this rank, but for a sum or a join of the ranks' results."""
    is_more = isinstance(layer, OwnProduct | PackedColumnParallel)
    return original_classes(type(layer))[0] in (nn.Linear, Conv1D) and not is_more


def is_row_parallel(owner: nn.Module, path: str | None) -> bool:
    return path is not None and isinstance(base_layer(member(owner, path)), RowParallel)


def plain_tensor(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter, Int8Weight) or not tensor.is_cpu or not tensor.numel():
        raise Unsupported("some weights are not plain tensors on the CPU")
    return tensor


def _optional_tensor(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else plain_tensor(tensor)


def tensor_at(owner: nn.Module, path: str | None) -> Tensor | None:
    """A tensor that is read without its module, which must then not have been wrapped."""
    if path is None:
        return None
    holder, _, _ = path.rpartition(".")
    if holder and hasattr(module := member(owner, holder), "base_layer"):
        raise Unsupported(f"{holder} is inside a {type(module).__name__}")
    return _optional_tensor(member(owner, path))


def required_tensor(owner: nn.Module, path: str) -> Tensor:
    """`tensor_at`, for one that the formula cannot do without."""
    tensor = tensor_at(owner, path)
    if tensor is None:
        raise Unsupported(f"{path} has been removed")
    return tensor


def fused_module(block: nn.Module, formula: formulas.Formula) -> nn.Module:
    """A branch's. It may have been replaced by another of its class, which is not fused or has other settings."""
    module = member(block, formula.path)
    if not isinstance(module, Fused) or vars(module).get("formula") != formulas.relative_to(formula, formula.path):
        raise Unsupported(f"a {type(module).__name__} was replaced after fuse()")
    return module


def refuse_dropout(block: nn.Module, *dropouts: formulas.Dropout | None) -> None:
    for dropout in filter(None, dropouts):
        # A rate applies if the last module on its path is training. The rest of the path may lead through a config.
        owner = block
        path = dropout.path.split(".")
        while len(path) > 1 and isinstance(inner := getattr(owner, path[0]), nn.Module):
            owner = inner
            path = path[1:]
        if dropout_rate(owner, formulas.Attribute(".".join(path))):
            raise Unsupported(DROPS_OUT)


def read_activation(owner: nn.Module, activation: str | int) -> int:
    if not isinstance(activation, str):
        return int(activation)
    module = member(owner, activation)
    kind = module.kind if isinstance(module, FusedActivation) else activation_kind(module)
    if kind is None:
        raise Unsupported(f"{type(module).__name__} has no kernel")
    return int(kind)


def norm_at(owner: nn.Module, path: str | None) -> layout.NativeNorm | None:
    return None if path is None else read_norm(member(owner, path))


def read_norm(norm: nn.Module) -> layout.NativeNorm:
    if not isinstance(norm, FusedNorm):
        raise Unsupported(f"{type(norm).__name__} has no kernel")
    formula = norm.formula
    weight = _optional_tensor(getattr(norm, "weight", None))
    bias = _optional_tensor(getattr(norm, "bias", None)) if formula.is_centered else None
    return layout.NativeNorm(weight, bias, getattr(norm, formula.eps), formula.is_centered, formula.adds_one)
