"""What the passes need to know of peft's wrappers. Importing this does not load it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from oslo.compat.call_stack import callers_of
from oslo.compat.mixins import original_classes

if TYPE_CHECKING:
    from peft.tuners.lora import Linear

SHORTENED_TARGETS = 20  # peft cuts the paths in a list of so many `target_modules` down to their last names
_is_invited = ContextVar("is_invited", default=False)


@contextmanager
def inviting_peft() -> Iterator[None]:
    token = _is_invited.set(True)
    try:
        yield
    finally:
        _is_invited.reset(token)


def refuse_stock_peft(caller: object) -> None:
    """`caller` is being built around a sharded model now."""
    if type(caller).__module__.startswith("peft.") and not _is_invited.get():
        raise ValueError(
            "peft would take this rank's slices for whole layers, and train a different adapter on each rank. "
            "Use oslo.get_peft_model(model, peft_config), or oslo.load_peft_model(model, source)."
        )


def refuse_stock_target_parameters() -> None:
    """For a module with quantized weights, whose parameters someone is listing now."""
    if not torch.compiler.is_compiling() and not _is_invited.get() and any(callers_of("_inject_parameters")):
        raise ValueError(
            "peft would not find its target_parameters among quantized experts. Use oslo.get_peft_model or "
            "oslo.load_peft_model, or load the model with quantize_experts=False or dequantize=True."
        )


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[dict[nn.Module, nn.Module]]:
    """Puts each adapted layer back in its wrapper's place for a while, and yields those layers with their wrappers."""
    wrappers: dict[str, Any] = {
        path: module for path, module in model.named_modules() if hasattr(type(module), "get_base_layer")
    }
    wrappers = {path: module for path, module in wrappers.items() if path.rpartition(".")[0] not in wrappers}
    for path, wrapper in wrappers.items():
        model.set_submodule(path, wrapper.get_base_layer())
    try:
        yield {wrapper.get_base_layer(): wrapper for wrapper in wrappers.values()}
    finally:
        for path, wrapper in wrappers.items():
            model.set_submodule(path, wrapper)


def active_lora(layer: nn.Module) -> list[tuple[Any, Any, nn.Module, float]] | None:
    """A, B, the dropout and the scale of each adapter that peft's LoRA wrapper would add to its linear layer now.

    None for any other module, and for a wrapper that would do more, as with DoRA.
    """
    if not _is_of_class(layer, "Linear"):
        return None
    module = cast("Linear", layer)
    if module.disable_adapters:
        return None if module.merged else []  # a call would first take the merged adapter out
    if module.merged:
        return []
    names = [name for name in module.active_adapters if name in module.lora_A]
    if any(name in module.lora_variant for name in names):
        return None
    return [(module.lora_A[n], module.lora_B[n], module.lora_dropout[n], module.scaling[n]) for n in names]


class StackedUpdate(NamedTuple):
    """One adapter of a parameter: `scale * b @ a` for each expert. A plain matrix counts as one expert."""

    a: Tensor  # (experts, rank, in_features)
    b: Tensor  # (experts, out_features, rank)
    scale: float


def is_parameter_lora(module: nn.Module) -> bool:
    """Whether the module is peft's LoRA wrapper of a parameter, from `target_parameters`."""
    return _is_of_class(module, "ParamWrapper")


def _is_of_class(module: nn.Module, name: str) -> bool:
    cls = original_classes(type(module))[0]
    return (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", name)


def parameter_lora(wrapper: Any) -> list[StackedUpdate]:
    """The adapters that such a wrapper would add to its parameter now."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [parameter_lora_matrices(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]


def parameter_lora_matrices(wrapper: Any, adapter_name: str) -> StackedUpdate:
    """One adapter of such a wrapper, as views of its two matrices."""
    a = wrapper.lora_A[adapter_name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter_name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return StackedUpdate(a, b, wrapper.scaling[adapter_name])


def takes_lora(model: nn.Module, name: str) -> bool:
    """Whether peft lets LoRA adapt this model's layers of that name. It refuses some of Mamba's."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name)
    except ValueError:
        return False
    return True
