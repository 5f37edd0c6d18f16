"""Leads an attention module that runs transformers' own `forward` to `attend`.

Such a module looks its attention function up in transformers' `AttentionInterface`, by a name in its config. oslo
registers two functions there, and shows their names to single modules only. It does so only while the model is set to
`sdpa`, so masks are built as for SDPA, and eager, flash and flex attention stay transformers' own. Context ranks need
eager attention to reach `attend` too, and have a third function for that.
"""

import functools
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oslo import call_context
from oslo.compat import source
from oslo.compat.mixins import original_classes
from oslo.compat.patches import forward_code, is_stock
from oslo.compat.transformers_private import SwitchedAttention
from oslo.kernels import attention_entry, native
from oslo.kernels.attention import attention
from oslo.kernels.attention_entry import AttentionFunction, AttentionResult
from oslo.kernels.attention_mask import AttentionMask

FUSED = "oslo"  # `attend`, with the fused kernel as its backend
UNFUSED = "oslo_sdpa"  # `attend`, with transformers' SDPA function as its backend
EAGER = "oslo_eager"  # `attend`, with the family's own eager function as its backend
# For attention that an indexer chooses keys for. To a "flash" attention, transformers gives their indices and no mask.
SELECTING = "oslo_flash_by_indices"

_OPTIONS_WITHOUT_KERNEL = ("softcap", "s_aux")


def uses_interface(module: nn.Module) -> bool:
    """Whether the module looks its attention function up by name, and reads that name for nothing else."""
    return (
        "config" in vars(module)
        and source.mentions(module, "get_interface") == source.mentions(module, "_attn_implementation") == 1
    )


class _UnfusedConfig(SwitchedAttention):
    """One module's view of the model's config, which names `UNFUSED` for `sdpa`. Assignments reach the config."""

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.whole_config, name, value)


class SelectingConfig(_UnfusedConfig):
    """Names `SELECTING` while the running block has packed documents or a part of its rows."""

    @property
    def _attn_implementation(self) -> str:
        chosen = self.whole_config._attn_implementation
        return SELECTING if call_context.current.rows_in_block is not None and chosen in ("sdpa", "eager") else chosen


def is_selecting(module: nn.Module) -> bool:
    """Whether the module has a `SelectingConfig`, which no other route may replace."""
    return isinstance(vars(module).get("config"), SelectingConfig)


def route_to_entry(branch: nn.Module) -> None:
    """Makes the attention in this module and its children call SDPA by way of `attend`. The numbers stay the same."""
    for module in branch.modules():
        if uses_interface(module) and is_stock(module) and not _helper_reads_name(module) and not is_selecting(module):
            vars(module)["config"] = _UnfusedConfig(vars(module)["config"], replacement=UNFUSED)


def route_all_to_entry(block: nn.Module) -> None:
    """For context ranks: eager attention too, and modules that only ask whether the implementation is eager."""
    for module in block.modules():
        if "config" not in vars(module) or not source.mentions(module, "get_interface") or _helper_reads_name(module):
            continue
        if not is_selecting(module) and (uses_interface(module) or "'sdpa'" not in (source.text(module) or "'sdpa'")):
            eager = EAGER if uses_interface(module) and _eager_function(module) else "eager"
            config = unrouted_config(module)
            vars(module)["config"] = _UnfusedConfig(config, replacement=UNFUSED, eager_replacement=eager)


def _eager_function(module: nn.Module) -> Callable[..., AttentionResult] | None:
    """The function that the module's `forward` falls back on."""
    cls: type = type(module)
    return _eager_function_of(cls)


@functools.cache
def _eager_function_of(cls: type) -> Any:
    bindings = forward_code(original_classes(cls)[0]).bindings
    return next((value for _, name, value in bindings if name.endswith("eager_attention_forward")), None)


def _helper_reads_name(module: nn.Module) -> bool:
    """Whether a function that `forward` calls reads the implementation's name too, as to choose a mask's form."""
    bindings = forward_code(original_classes(type(module))[0]).bindings
    called = [inspect.unwrap(value) for _, _, value in bindings if callable(value)]
    functions = [function for function in called if inspect.isfunction(function)]
    return sum("_attn_implementation" in function.__code__.co_names for function in functions) > 1


def unrouted_config(module: nn.Module) -> PreTrainedConfig:
    """The module's config as it was before `route_to_entry`, with the implementation that the user chose."""
    config = vars(module)["config"]
    return config.whole_config if isinstance(config, _UnfusedConfig) else config


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_fused: bool,
    **options: Any,
) -> AttentionResult:
    """Takes and returns what transformers' `sdpa_attention_forward` does."""
    backend: AttentionFunction = attention_entry.fused_backend
    if not (is_fused and _has_kernel(key, value, options)):
        backend = partial(_transformers_backend, **options)
    elif (bias := options.get("position_bias")) is not None:
        backend = partial(_biased_backend, bias)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask = AttentionMask(attention_mask)
    return attention_entry.attend(module, query, key, value, mask, scale, dropout, backend, bool(is_causal))


def _has_kernel(key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether the fused kernel can compute this call. If not, the user is told why."""
    for name in _OPTIONS_WITHOUT_KERNEL:
        if options.get(name) is not None:
            native.warn_of_fallback(f"the attention kernel takes no {name}")
            return False
    if options.get("position_bias") is not None and not key.is_cpu:
        native.warn_of_fallback("only the CPU's attention kernel takes a position_bias")
        return False
    if key.shape != value.shape:
        native.warn_of_fallback("the attention kernel takes no values of another width")
        return False
    return True


def _biased_backend(
    bias: Tensor, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, p: float
) -> AttentionResult:
    return attention(q, k, v, scale, mask, p, bias=bias[..., : k.shape[2]]), None  # `attend` may have dropped keys


def _transformers_backend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float,
    dropout_p: float,
    /,
    **options: Any,
) -> AttentionResult:
    """The function that is registered as `sdpa` now. It works out again for itself whether the call is causal."""
    if mask.is_causal and options.get("position_bias") is not None:
        options["position_bias"] = options["position_bias"][..., : k.shape[2]]  # `attend` may have dropped some keys
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, q, k, v, mask.tensor, dropout=dropout_p, scaling=scale, **options)


def _eager_attention_function(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> AttentionResult:
    """Takes and returns what the family's `eager_attention_forward` does."""
    function = _eager_function(module)
    assert function is not None

    def backend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, *_: float) -> AttentionResult:
        return function(module, q, k, v, mask.tensor, **options)

    scale = options.get("scaling") or query.shape[-1] ** -0.5
    mask = AttentionMask(attention_mask, softcap=options.get("softcap") or 0.0, sinks=options.get("s_aux"))
    return attention_entry.attend(module, query, key, value, mask, scale, options.get("dropout", 0.0), backend)


AttentionInterface.register(EAGER, _eager_attention_function)
AttentionInterface.register(FUSED, partial(_attention_function, is_fused=True))
AttentionInterface.register(UNFUSED, partial(_attention_function, is_fused=False))
