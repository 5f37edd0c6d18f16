"""LoRA on a parameter of a stack of experts, which is peft's `target_parameters`.

peft's wrapper swaps the parameter for `W + B @ A` around each call, which builds every expert's whole update and its
gradient, and edits the module while FSDP2 and tiling rely on it. Here the wrapper only hands the call on, and the
module reads the adapter itself, beneath its other mixins. Fused experts multiply by `A` and `B` in turn.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.compat.peft import StackedUpdate, parameter_lora
from oslo.compat.torch_private import substituted
from oslo.fusion.base import Fused

if TYPE_CHECKING:
    from peft.tuners.lora import ParamWrapper


class LoraInModule(nn.Module):
    """Mixin for peft's wrapper of a parameter, whose module applies the adapter."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged or "adapter_names" in kwargs:
            return super().forward(*args, **kwargs)  # which adds nothing then, or raises
        return self.base_layer(*args, **kwargs)

    def unload_and_optionally_merge_module(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        module = super().unload_and_optionally_merge_module(*args, **kwargs)  # type: ignore[misc]
        vars(module).pop("lora_wrappers", None)
        return module


class FusedLoraInModule(Fused, LoraInModule):
    """The same, until `unfuse`."""

    name_prefix = ""  # peft finds its wrappers by their class's name


def hand_to_module(wrapper: "ParamWrapper", mixin: type[LoraInModule]) -> None:
    """Leaves the wrapper's adapters to the module that it wraps."""
    if not isinstance(wrapper, LoraInModule):
        add_mixin(wrapper, mixin)
    attributes = vars(wrapper.get_base_layer())
    attributes["lora_wrappers"] = tuple(dict.fromkeys([*attributes.get("lora_wrappers", ()), wrapper]))


def updates_of(module: nn.Module, name: str) -> list[StackedUpdate]:
    """What the module has to add to its parameter of that name now."""
    wrappers = [wrapper for wrapper in vars(module).get("lora_wrappers", ()) if wrapper.parameter_name == name]
    return [update for wrapper in wrappers if isinstance(wrapper, LoraInModule) for update in parameter_lora(wrapper)]


def whole_update(module: nn.Module, update: StackedUpdate, like: Tensor) -> Tensor:
    """`scale * b @ a`, laid out as the module's parameter `like` is."""
    with torch.autocast(like.device.type, enabled=False):
        product = update.scale * (update.b @ update.a)
    is_transposed = like.ndim == 3 and getattr(module, "is_transposed", False)
    return (product.mT if is_transposed else product).reshape(like.shape).to(like.dtype)


@contextmanager
def with_whole_updates(module: nn.Module) -> Iterator[None]:
    """In the body the module's adapted parameters have their updates added."""
    with ExitStack() as stack:
        for name in dict.fromkeys(wrapper.parameter_name for wrapper in vars(module).get("lora_wrappers", ())):
            weight = getattr(module, name)
            adapted = sum((whole_update(module, update, weight) for update in updates_of(module, name)), weight)
            stack.enter_context(substituted(module, name, adapted))
        yield
