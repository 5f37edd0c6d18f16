"""A copy of a module that runs the module's own code at its own sizes, but holds none of its weights."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from oslo.compat.config_view import ConfigView
from oslo.compat.linear import feature_counts, is_linear
from oslo.compat.mixins import original_classes
from oslo.families.answer import Mismatch, require
from oslo.families.assumptions import INDEX_NAMES, TORCH_NAMES
from oslo.families.config_fields import is_rate
from oslo.families.derivation.trace import NamedNumber, Trace
from oslo.families.formula import Attribute, Dropout, base_layer, joined, member
from oslo.families.harness import stand_in

# The shape of a traced batch. No model has so many heads, so the dimensions can be told apart.
ROWS = 3
LENGTH = 13


_OWN_NAMES = ("config", "gradient_checkpointing")  # for which a stand-in has values of its own
_RANK = 8  # of a linear layer's probe
_MOST_NUMBERS = 1 << 23  # in a parameter that is not a linear layer's, such as a router's


def fixed_randn(name: str, *shape: int) -> Tensor:
    """Normal numbers that depend only on the arguments."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator)


def numbers_in(module: nn.Module) -> list[float]:
    """Those that the module and its parts keep as attributes, any of which a formula may use."""
    values = [value for part in module.modules() for value in vars(part).values() if type(value) in (int, float)]
    return list(map(float, dict.fromkeys(values)))


def traced_input(module: nn.Module) -> Tensor:
    """(ROWS, LENGTH, hidden_size), for a module whose first linear layer reads the hidden states."""
    hidden_size, _ = feature_counts(next(filter(is_linear, module.children())))
    return fixed_randn("input", ROWS, LENGTH, hidden_size)


def linear_probe(path: str, out_features: int, x: Tensor) -> Tensor:
    """A low-rank layer of its own for each path: (..., in_features) -> (..., out_features)."""
    down = fixed_randn(path, x.shape[-1], _RANK) * x.shape[-1] ** -0.5
    up = fixed_randn(f"{path} up", _RANK, out_features) * _RANK**-0.5
    return (x.float() @ down @ up + 0.1).to(x.dtype)


def layer_probe(path: str, x: Tensor) -> Tensor:
    """Stands for a norm or an activation. It is not linear, and mixes the features of the last dimension."""
    return (x + x.roll(1, -1).sin() * (1 + 0.3 * fixed_randn(path, x.shape[-1]))).to(x.dtype)


class Probe(nn.Module):
    """A module that calls the given function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _NamingConfig(ConfigView):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = joined(self.own_path, name)
        self.all_read.add(path)
        value = super().__getattr__(name)
        if isinstance(value, PreTrainedConfig):
            self.all_read.remove(path)
            return _NamingConfig(value, own_path=path, all_read=self.all_read)
        return _named(value, path)


class _NotesReads(nn.Module):
    """Mixin that adds the path of each attribute that is asked for to `all_read`, whether the module has it or not."""

    def __getattribute__(self, name: str) -> Any:
        attributes = super().__getattribute__("__dict__")
        if "all_read" in attributes and name not in TORCH_NAMES and name not in _OWN_NAMES and name[:2] != "__":
            attributes["all_read"].add(joined(attributes["own_path"], name))
        return super().__getattribute__(name)


class _HiddenIndex:
    """A number that can be handed on, and nothing else."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Mismatch("it computes with its block's index")

    __eq__ = __bool__ = __hash__ = __index__ = __str__ = _refuse


HIDDEN_INDEX = _HiddenIndex()


def cache_layer(copy: nn.Module, index: Any) -> int | Attribute:
    """Where a stand-in has the index that it gave its cache."""
    if index is not HIDDEN_INDEX:
        return index
    return Attribute(next(name for name in INDEX_NAMES if vars(copy).get(name) is HIDDEN_INDEX))


def _named(value: Any, path: str) -> Any:
    name = path.rpartition(".")[2]
    if name in INDEX_NAMES and type(value) is int:
        return HIDDEN_INDEX
    is_number = type(value) is float or is_rate(name, value)
    return NamedNumber(value, path) if is_number else value


class StandIn:
    """A module's copy, and the trace of its latest call.

    Args:
        module: the original. Its hooks and oslo's mixins are left out.
        replaced: functions to call in place of the modules at these paths.

    Attributes:
        read: the path of each attribute of a module or a config that its calls have read.
    """

    def __init__(self, module: nn.Module, replaced: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.trace = Trace()
        self.read: set[str] = set()
        self._replaced = replaced or {}
        self._configs: list[_NamingConfig] = []
        self.module = stand_in(module, self._substitute, self._furnish, _NotesReads)

    def start(self, is_training: bool, implementation: str = "eager") -> Trace:
        """Begins a new trace, for the caller to enter."""
        self.module.train(is_training)
        for config in self._configs:
            vars(config)["_attn_implementation"] = implementation
        self.trace = Trace()
        for path, parameter in self.module.named_parameters():
            self.trace.add(parameter, "parameter", path=path)
        for path, buffer in self.module.named_buffers():
            self.trace.add(buffer, "buffer", path=path)
        return self.trace

    def apply(self, path: str | None, x: Tensor) -> Tensor:
        """Calls the copy's layer at a path, if there is one."""
        return x if path is None else member(self.module, path)(x)

    def drop(self, dropout: Dropout | None, x: Tensor) -> Tensor:
        """Applies a formula's dropout, if it has one."""
        if dropout is None:
            return x
        rate = member(self.module, dropout.path)
        return rate(x) if isinstance(rate, nn.Module) else F.dropout(x, rate, self.module.training)

    def _substitute(self, path: str, module: nn.Module) -> nn.Module | None:
        if path in self._replaced:
            return Probe(self._replaced[path])
        if path and is_linear(layer := base_layer(module)):
            return self._probe("linear", path, functools.partial(linear_probe, path, feature_counts(layer)[1]))
        if path and self.is_layer(module):
            return self._probe("layer", path, functools.partial(layer_probe, path))
        return None

    def _furnish(self, path: str, module: nn.Module, made: nn.Module) -> None:
        attributes = vars(made)
        attributes.update({name: _named(value, joined(path, name)) for name, value in attributes.items()})
        attributes["gradient_checkpointing"] = False
        if "config" in attributes:
            config = getattr(module, "config", None)  # a fused module shows another than it keeps
            attributes["config"] = _NamingConfig(
                cast(PreTrainedConfig, config), own_path=joined(path, "config"), all_read=self.read
            )
            self._configs.append(attributes["config"])
        self._copy_tensors(module, made, path)
        if path:
            made.register_forward_pre_hook(lambda *_: self.trace.called.append(path))
        attributes.update(own_path=path, all_read=self.read)

    def is_layer(self, module: nn.Module) -> bool:
        """Whether a module inside is one step of the trace, as a norm is, and not looked into."""
        return not list(module.children()) and original_classes(type(module))[0] not in (nn.Dropout, nn.Identity)

    def _probe(self, op: str, path: str, compute: Callable[[Tensor], Tensor]) -> Probe:
        return Probe(lambda x: self.trace.as_one_step(op, path, compute, x))

    def _copy_tensors(self, module: nn.Module, made: nn.Module, path: str) -> None:
        """Parameters and floating-point buffers get new values, and a causal rule's buffer keeps its own."""
        for name, parameter in module.named_parameters(recurse=False):
            require(parameter.numel() <= _MOST_NUMBERS, f"it computes with {name} itself")
            scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1.0
            values = scale * fixed_randn(joined(path, name), *parameter.shape)
            made.register_parameter(name, nn.Parameter(values))
        if getattr(module, "bias", False) is None and "bias" not in vars(made):
            made.register_parameter("bias", None)
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                made.register_buffer(name, fixed_randn(joined(path, name), *buffer.shape))
            else:
                made.register_buffer(name, buffer if buffer.is_meta else buffer.cpu())
