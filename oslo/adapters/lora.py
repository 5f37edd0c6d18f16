"""LoRA on a layer that holds a slice of its weight.

`B @ A` is cut as the weight is: `B` by the layer's outputs, or `A` by its inputs. The other half is whole on every
rank, and its gradients are summed. So an adapter adds no exchange to the forward pass, and peft's own merge is right.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear
from torch import Tensor, nn

from oslo.compat.linear import output_dim, refresh_sizes
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import records
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.whole import SumsGradients, sum_whole_parameters

# The column layers that do more than a product, and what each needs. `B` does the same.
_LIKE_THE_LAYER = {
    layers.SharedColumnParallel: (),
    layers.PackedColumnParallel: ("widths", "kept"),
    layers.GatheredColumnParallel: ("axis", "widths"),
    layers.VocabParallelHead: ("axis", "token_ranges"),
}


@dataclass(frozen=True)
class _Entered:
    """The region as `B` sees it: its input comes from one that has entered."""

    axis: Axis

    def for_column(self, x: Tensor) -> Tensor:
        return x


class ColumnLora(nn.Module):
    name_prefix = "Column"
    base_layer: Any

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(self.base_layer.region.for_column(x), *args, **kwargs)


class RowLora(nn.Module):
    """Its product is a partial sum like the layer's, and joins the same all-reduce."""

    name_prefix = "Row"

    def forward(self: Any, x: Tensor, **kwargs: Any) -> Tensor:
        if kwargs:
            raise ValueError(f"With tensor ranks, LoRA does not take {', '.join(kwargs)}. Leave it out.")
        if self.disable_adapters or self.merged:
            return super().forward(x)
        for name in filter(self.lora_A.__contains__, self.active_adapters):
            down, up = self.lora_A[name], self.lora_B[name]
            inputs = self.lora_dropout[name](
                x.to(next(down.parameters()).dtype) if self.cast_input_dtype_enabled else x
            )
            self.base_layer.region.addend = up(down(inputs)) * self.scaling[name]
        try:
            return self.base_layer(x)
        finally:  # a checkpoint's second run is cut short in there, and this would keep its whole graph
            self.base_layer.region.addend = None


class _ReadsNarrowly(nn.Module):
    name_prefix = ""
    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.linear(x, weight.to(x.dtype)).to(weight.dtype)


def read_inputs_as_they_are(model: nn.Module) -> None:
    """For fp32 adapters on a 16-bit model, as under autocast. peft would have each keep an fp32 copy of its input,
    which triples a block's activations.
    """
    for layer in model.modules():
        if isinstance(layer, Linear) and not layer.lora_variant:
            layer.cast_input_dtype_enabled = False
            for down in layer.lora_A.values():
                add_mixin(down, _ReadsNarrowly)


def split_lora(layer: Any, name: str) -> None:
    """Takes peft's wrapper, whose halves have whole records. Leaves them with this rank's shapes and no values."""
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    shard = records(base)["weight"]
    if shard.tensor.ranges is None:
        if isinstance(base, SumsGradients):
            sum_whole_parameters([down, up], base.scope)
        return

    is_column = shard.tensor.dim == output_dim(base)
    cut, whole = (up, down) if is_column else (down, up)
    record = replace(records(cut)["weight"], tensor=replace(shard.tensor, dim=0 if is_column else 1))
    records(cut)["weight"] = record
    cut.weight = nn.Parameter(torch.empty_like(cut.weight).resize_(record.local_shape), cut.weight.requires_grad)
    refresh_sizes(cut)
    if region := getattr(base, "region", None):
        region.has_dropout |= isinstance(layer.lora_dropout[name], nn.Dropout)
        sum_whole_parameters([whole], region)
        add_mixin(layer, ColumnLora if is_column else RowLora)
    for kind, attributes in _LIKE_THE_LAYER.items():
        if isinstance(base, kind):
            add_mixin(up, kind, region=region and _Entered(region.axis), **{a: getattr(base, a) for a in attributes})
