"""Derives a formula once for all the modules that are built alike."""

from collections.abc import Callable, Hashable

import numpy as np
from torch import Tensor, nn

from oslo.compat.config_view import ConfigView
from oslo.compat.linear import feature_counts, is_linear
from oslo.compat.mixins import original_classes
from oslo.compat.patches import author_of, class_patch, package_of
from oslo.families.answer import Answer, Finding, must_run
from oslo.families.assumptions import INDEX_NAMES, overrides_method
from oslo.families.harness import remembered

_PLAIN_TYPES = (bool, int, float, str, tuple, list, dict, type(None))


def recall(question: Hashable, module: nn.Module, derivation: Callable[[], Finding]) -> Answer[Finding]:
    """What the derivation finds for the module, which may be sharded or have no weights."""
    if any(map(overrides_method, module.modules())):
        return Answer("no", "a method of one of its modules is patched")

    def trial() -> Finding:
        with must_run(f"{original_classes(type(module))[0].__name__} needs more than a formula's arguments and layers"):
            return derivation()

    return remembered((question, _fingerprint(module)), trial)


def runs_library_code(module: nn.Module, *other_packages: str) -> bool:
    """Whether the module's `forward` is as transformers, torch or one of the other packages wrote it."""
    return package_of(author_of(module)) in ("transformers", "torch", *other_packages) and class_patch(module) is None


def foreign_part(module: nn.Module, *other_packages: str) -> str | None:
    """Says which module runs someone else's code, among those that a trace would look into. None if none does."""
    for part in module.modules():
        if (part is module or list(part.children())) and not runs_library_code(part, *other_packages):
            return f"{original_classes(type(part))[0].__name__} does not run transformers' own code"
    return None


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
