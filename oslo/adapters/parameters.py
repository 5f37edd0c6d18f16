"""LoRA on parameters (peft's `target_parameters`) of a sharded model: stacks of experts, and their routers.

peft stores all experts' matrices in two: `A` is (experts * r, in_features), expert after expert, and `B` is
(out_features, r * experts), with the experts innermost. A rank keeps those of its own experts.
"""

from dataclasses import replace
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from oslo.compat.linear import is_linear
from oslo.compat.mixins import add_inner_mixin
from oslo.compat.peft import parameter_lora_matrices
from oslo.compat.transformers_private import is_expert_stack
from oslo.distributed.shard import Partition, records
from oslo.fusion.experts import FusedExperts
from oslo.fusion.stacked_lora import LoraInModule, hand_to_module, whole_update, with_whole_updates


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

    shard = records(module)[wrapper.parameter_name]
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

    name_prefix = ""  # the module keeps the name of its class

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, FusedExperts):  # it reads the adapters itself
            return super().forward(*args, **kwargs)
        with with_whole_updates(self):
            return super().forward(*args, **kwargs)
