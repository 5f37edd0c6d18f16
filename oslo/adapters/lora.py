"""LoRA on a sharded model: `y = base(x) + B(A(dropout(x))) * scaling`.

On a tensor-parallel layer, `B @ A` is cut as the base weight is: `B` by a column-parallel layer's outputs, or `A` by a
row-parallel layer's inputs. The other matrix is replicated, and its gradients are summed. So an adapter adds no
exchange to the forward pass, and peft's own merge is right.

On parameters (peft's `target_parameters`), which are stacks of experts and their routers, peft stores all experts'
matrices in two: `A` is (experts * r, in_features), expert after expert, and `B` is (out_features, r * experts), with
the experts innermost. A rank keeps those of its own experts.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from oslo.compat.linear import Projection, is_linear, output_dim, refresh_sizes
from oslo.compat.mixins import add_inner_mixin, add_mixin
from oslo.compat.peft import parameter_lora_matrices
from oslo.compat.transformers_private import is_expert_stack
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, records
from oslo.fusion.experts import FusedExperts
from oslo.fusion.stacked_lora import LoraInModule, hand_to_module, whole_update, with_whole_updates
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.region import Region
from oslo.parallel.tensor.replicated import SumsGradients, sum_replicated_gradients
from oslo.quantization.packing import weight_record

if TYPE_CHECKING:
    _Wrapper = LoraLinear
else:
    _Wrapper = nn.Module  # a mixin comes before the wrapper's own class

# The column-parallel mixins that do more than a product, each with its attributes. `B` gets its base layer's.
_MIXINS_FOR_B: dict[type[nn.Module], tuple[str, ...]] = {
    layers.SharedColumnParallel: (),
    layers.PackedColumnParallel: ("kv_features_by_rank", "local_kv_features"),
    layers.GatheredColumnParallel: ("axis", "features_by_rank"),
    layers.VocabParallelHead: ("axis", "token_ranges"),
}


def split_lora(layer: LoraLinear, adapter_name: str) -> None:
    """Cuts one adapter's matrices as their base layer is cut. The one that is cut is left with no values.

    Args:
        layer: peft's wrapper of the base layer. Its `A` and `B` have the shard records of whole tensors.
        adapter_name: the adapter's key in that wrapper.
    """
    base = layer.base_layer
    lora_a, lora_b = layer.lora_A[adapter_name], layer.lora_B[adapter_name]
    partition = weight_record(base).tensor
    if partition.ranges is None:
        if isinstance(base, SumsGradients):
            sum_replicated_gradients([lora_a, lora_b], base.scope)
        return

    is_column_parallel = partition.dim == output_dim(base)
    if is_column_parallel:
        _cut(lora_b, replace(partition, dim=0))
    else:
        _cut(lora_a, replace(partition, dim=1))

    region: Region | None = getattr(base, "region", None)  # a layer outside any branch has none
    if region is not None:
        if isinstance(layer.lora_dropout[adapter_name], nn.Dropout):
            region.has_dropout = True
        sum_replicated_gradients([lora_a if is_column_parallel else lora_b], region)
        add_mixin(layer, ColumnLora if is_column_parallel else RowLora)

    for mixin, names in _MIXINS_FOR_B.items():
        if isinstance(base, mixin):
            attributes = {name: getattr(base, name) for name in names}
            add_mixin(lora_b, mixin, region=None if region is None else _EnteredRegion(region.axis), **attributes)


def _cut(matrix: nn.Module, partition: Partition) -> None:
    """Records the partition, and gives the layer an uninitialised weight of this rank's shape."""
    assert isinstance(matrix, nn.Linear)
    shard = replace(records(matrix)["weight"], tensor=partition)
    records(matrix)["weight"] = shard
    values = torch.empty_like(matrix.weight).resize_(shard.local_shape)
    matrix.weight = nn.Parameter(values, matrix.weight.requires_grad)
    refresh_sizes(matrix)


@dataclass(frozen=True)
class _EnteredRegion:
    """The region as `B` sees it. Its input comes from `A`, whose own has already been through Megatron's f."""

    axis: Axis

    def column_input(self, x: Tensor) -> Tensor:
        return x


class ColumnLora(nn.Module):
    """Mixin for peft's wrapper of a column-parallel layer. The base layer and `A` read one input, after one f."""

    name_prefix = "Column"
    base_layer: layers.ColumnParallel

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        forward = super().forward
        return cast(Region, self.base_layer.region).entered_once(x, lambda entered: forward(entered, *args, **kwargs))


class RowLora(_Wrapper):
    """Mixin for peft's wrapper of a row-parallel layer. The adapter's partial sum joins the base layer's all-reduce."""

    name_prefix = "Row"
    base_layer: layers.RowParallel

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        if kwargs:
            raise ValueError(f"With tensor ranks, LoRA does not take {', '.join(kwargs)}. Leave it out.")
        if self.disable_adapters or self.merged:
            return super().forward(x)
        for name in self.active_adapters:
            if name not in self.lora_A:
                continue
            lora_a, lora_b = self.lora_A[name], self.lora_B[name]
            lora_input = x.to(next(lora_a.parameters()).dtype) if self.cast_input_dtype_enabled else x
            lora_input = self.lora_dropout[name](lora_input)
            self.base_layer.region.add_to_output(lora_b(lora_a(lora_input)) * self.scaling[name])
        return self.base_layer(x)


class _MultipliesInInputDtype(Projection):
    """Mixin for `A`: casts its small weight down, where peft would cast its large input up."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.linear(x, weight.to(x.dtype)).to(weight.dtype)


def multiply_in_input_dtype(model: nn.Module) -> None:
    """Makes the fp32 adapters of a 16-bit model multiply their inputs in 16 bits, as they would under autocast.

    peft would have each adapter keep an fp32 copy of its input, which triples a block's activations.
    """
    for layer in model.modules():
        if isinstance(layer, LoraLinear) and not layer.lora_variant:
            layer.cast_input_dtype_enabled = False
            for lora_a in layer.lora_A.values():
                add_mixin(lora_a, _MultipliesInInputDtype)


def can_shard(wrapper: ParamWrapper) -> bool:
    """Whether the parameter is a stack's matrices, or a matrix that no pass cuts, as a router's is."""
    module = wrapper.get_base_layer()
    dimensions = getattr(module, wrapper.parameter_name).ndim
    if is_expert_stack(module):
        return dimensions == 3
    is_layer = is_linear(module) or isinstance(module, nn.Embedding)
    return dimensions == 2 and not is_layer and not list(module.children())


def split_parameter_lora(wrapper: ParamWrapper, adapter_name: str) -> None:
    """Records which experts' matrices the wrapper holds. peft has made them at this rank's size already."""
    module = wrapper.get_base_layer()
    hand_to_module(wrapper, _ShardedLora)
    add_inner_mixin(module, _AddsUpdates)

    shard = weight_record(module, wrapper.parameter_name)
    rank = wrapper.r[adapter_name]
    of_a, of_b = records(wrapper.lora_A[adapter_name]), records(wrapper.lora_B[adapter_name])
    experts = shard.shape[0]  # that the axis divides
    for axis in ("tensor", "expert"):
        if getattr(shard, axis).ranges is None:
            continue
        (own,) = getattr(shard, axis).ranges
        rows = (range(own.start * rank, own.stop * rank),)
        columns = tuple(range(index * experts + own.start, index * experts + own.stop) for index in range(rank))
        of_a["weight"] = replace(of_a["weight"], **{axis: Partition(0, rows)})  # type: ignore[arg-type]
        of_b["weight"] = replace(of_b["weight"], **{axis: Partition(1, columns)})  # type: ignore[arg-type]
        experts = len(own)


class _ShardedLora(LoraInModule):
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and is_expert_stack(self.get_base_layer()):
            # A rank whose experts get no token must still join the backward pass, and have gradients.
            trained = [
                half.weight for half in (*self.lora_A.values(), *self.lora_B.values()) if half.weight.requires_grad
            ]
            x = x + sum(0 * weight[0, 0] for weight in trained)
        return super().forward(x, *args, **kwargs)

    def get_delta_weight(self: Any, adapter_name: str, *_: Any, **__: Any) -> Tensor:
        """What a merge adds. peft's own takes a stack with one expert for a linear layer."""
        return whole_update(self.get_base_layer(), parameter_lora_matrices(self, adapter_name), self.get_param())


class _AddsUpdates(nn.Module):
    """Mixin for the module that has the parameter."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, FusedExperts):  # it reads the adapters itself
            return super().forward(*args, **kwargs)
        with with_whole_updates(self):
            return super().forward(*args, **kwargs)
