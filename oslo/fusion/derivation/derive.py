"""Finds the formulas of a block and of the modules in it, and remembers them for blocks that are built alike."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from oslo.compat.config_view import ConfigView
from oslo.compat.linear import feature_counts, is_linear
from oslo.compat.mixins import original_classes
from oslo.compat.patches import author_of, class_patch, package_of
from oslo.compat.transformers_private import is_expert_stack
from oslo.families import tiny
from oslo.fusion.assumptions import overrides_method
from oslo.fusion.base import BlockCall, Derived, argument_names
from oslo.fusion.derivation.attention import derive_attention
from oslo.fusion.derivation.block import derive_block
from oslo.fusion.derivation.mixture import derive_experts, derive_mixture
from oslo.fusion.derivation.mlp import derive_mlp
from oslo.fusion.derivation.stand_in import INDEX_NAMES
from oslo.fusion.derivation.trace import NoFormulaError
from oslo.fusion.formula import (
    AttentionFormula,
    BlockFormula,
    ExpertsFormula,
    MixtureFormula,
    MlpFormula,
    relative_to,
    under,
)

Result = TypeVar("Result")

_PLAIN_TYPES = (bool, int, float, str, tuple, list, dict, type(None))
_MOST_REMEMBERED = 4096
_remembered: dict[Hashable, Any] = {}


@dataclass
class Findings:
    """The formulas in one block. Each is under its module's path, and its own paths start at that module."""

    attention: dict[str, Derived[AttentionFormula]] = field(default_factory=dict)  # at most one
    mlps: dict[str, Derived[MlpFormula]] = field(default_factory=dict)
    experts: dict[str, ExpertsFormula] = field(default_factory=dict)
    whole: tuple[Derived[BlockFormula], BlockCall] | None = None
    obstacle: str | None = None  # why there is no `whole`


def derive(block: nn.Module) -> Findings:
    """All that is known of what the block computes. It may be sharded, or have no weights, but not adapters."""
    found = Findings()
    obstacles = []
    with _tracing():
        for path, module in block.named_modules():
            if is_expert_stack(module) and runs_library_code(module):
                _note(found.experts, path, _attempt(derive_experts, module))
            elif path and _may_be_mlp(module):
                _note(found.mlps, path, _recall(derive_mlp, module))
        path = next((path for path, module in block.named_modules() if path and _may_be_attention(module)), None)
        if path is None:
            obstacles.append("it has no attention")
        else:
            obstacles += _note(found.attention, path, _recall(derive_attention, block.get_submodule(path)))
        if not obstacles:
            whole = _recall(partial(_derive_whole, found=found), block, _derive_whole)
            if isinstance(whole, str):
                obstacles.append(whole)
            else:
                found.whole = whole
    found.obstacle = next(iter(obstacles), None)
    return found


def present_mixture(block: nn.Module, formula: MixtureFormula, hidden_size: int) -> MixtureFormula:
    """The formula of the block's mixture with the settings that it has now. Its layers may have adapters."""
    module = block.get_submodule(formula.path)
    known = relative_to(formula, formula.path)
    mlps = {} if known.shared is None else {known.shared.path: known.shared}

    def derivation(module: nn.Module) -> MixtureFormula:
        with _tracing():
            return derive_mixture(module, known.experts, mlps, hidden_size)

    found = _remember(derivation, module, (known.experts, known.shared))
    return replace(formula, router=None) if isinstance(found, str) else under(found, formula.path)


def _may_be_attention(module: nn.Module) -> bool:
    """Whether the module takes a mask and has linear layers."""
    return any(map(is_linear, module.children())) and "attention_mask" in argument_names(module)


def runs_library_code(module: nn.Module) -> bool:
    """Whether the module's `forward` is transformers' or torch's own."""
    return package_of(author_of(module)) in ("transformers", "torch") and class_patch(module) is None


def _may_be_mlp(module: nn.Module) -> bool:
    has_experts = any(map(is_expert_stack, module.modules()))
    return any(map(is_linear, module.children())) and len(argument_names(module)) == 1 and not has_experts


def _note(formulas: dict[str, Result], path: str, outcome: Result | str) -> list[str]:
    """Keeps a formula, or returns the reason why there is none."""
    if isinstance(outcome, str):
        return [outcome]
    formulas[path] = outcome
    return []


def _derive_whole(block: nn.Module, found: Findings) -> tuple[Derived[BlockFormula], BlockCall]:
    ((attention_path, derived),) = found.attention.items()
    attention = under(derived.formula, attention_path)
    mlps = {path: under(mlp.formula, path) for path, mlp in found.mlps.items()}
    others: dict[str, MlpFormula | MixtureFormula] = dict(mlps)
    hidden_size, _ = feature_counts(block.get_submodule(attention.qkv[0]))
    for stack in found.experts:
        path, _, name = stack.rpartition(".")
        if path:
            inside = [relative_to(mlp, path) for mlp in mlps.values() if mlp.path.startswith(f"{path}.")]
            mixture = derive_mixture(block.get_submodule(path), name, {mlp.path: mlp for mlp in inside}, hidden_size)
            others[path] = under(mixture, path)
    return derive_block(block, attention, others)


@contextmanager
def _tracing() -> Iterator[None]:
    with tiny.undisturbed(), torch.no_grad():
        yield


def _attempt(derivation: Callable[[nn.Module], Result], module: nn.Module) -> Result | str:
    """The derivation's result, or the reason why it has none."""
    try:
        return derivation(module)
    except NoFormulaError as error:
        return str(error)
    except Exception as error:  # the module needs more than a formula's arguments and layers
        return f"{type(module).__name__} does not run as a formula would ({type(error).__name__}: {error})"


def _recall(derivation: Callable[[nn.Module], Result], module: nn.Module, name: Hashable = None) -> Result | str:
    """`_remember`, unless the module runs someone else's code."""
    looked_into = [part for part in module.modules() if part is module or list(part.children())]
    for part in looked_into:
        if not runs_library_code(part):
            return f"{original_classes(type(part))[0].__name__} does not run transformers' own code"
    return _remember(derivation, module, name or derivation)


def _remember(derivation: Callable[[nn.Module], Result], module: nn.Module, name: Hashable) -> Result | str:
    """`_attempt`, once for all modules that are built alike."""
    if any(map(overrides_method, module.modules())):
        return "a method of one of its modules is patched"
    key = (name, _fingerprint(module))
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _attempt(derivation, module)
    return _remembered[key]


def _fingerprint(module: nn.Module) -> Hashable:
    """All that a stand-in takes from the module: its classes, settings and sizes."""
    parts: list[Hashable] = []
    configs = {}
    for path, part in module.named_modules():
        tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        shapes = [(name, tuple(tensor.shape), tensor.is_meta) for name, tensor in tensors]
        sizes = feature_counts(part) if is_linear(part) else None
        parts.append((path, original_classes(type(part))[0], sizes, repr(shapes), _settings(part)))
        config = vars(part).get("config")
        while config is not None:
            configs[id(config)] = config
            config = config.whole_config if isinstance(config, ConfigView) else None
    return (*parts, *(_settings(config, has_private=True) for config in configs.values()))


def _settings(owner: object, has_private: bool = False) -> str:
    attributes = [(name, type(value) is int if name in INDEX_NAMES else value) for name, value in vars(owner).items()]
    plain = [(name, value) for name, value in attributes if _is_setting(value) and name != "training"]
    return repr([(name, value) for name, value in plain if has_private or not name.startswith("_")])


def _is_setting(value: object) -> bool:
    is_number = isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1)
    return is_number or type(value) in _PLAIN_TYPES
