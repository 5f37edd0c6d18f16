"""Tells whether a module computes a formula that has a kernel, by running its own `forward` on a few numbers."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import stand_in
from oslo.families.description import Mlp


@dataclass(frozen=True)
class NormFormula:
    eps: str  # the attribute
    is_centered: bool = False
    adds_one: bool = False  # to its weight
    widens: bool = True  # its result to its weight's dtype


def _numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


def _rows(width: int) -> Tensor:
    """Small enough for an epsilon to show, and large enough for a clamp."""
    return _numbers(2, 3, width) * torch.tensor([1e-3, 1, 1e3], device="cpu")[:, None]


def _result(module: nn.Module, x: Tensor) -> Tensor | None:
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            y = module.forward(x)
    except (RuntimeError, TypeError, ValueError, AttributeError):
        return None  # it needs more than a formula would
    return y if isinstance(y, Tensor) else None


def _agree(y: Tensor | None, expected: Tensor) -> bool:
    if y is None or y.shape != expected.shape:
        return False
    return bool(((y - expected).abs().amax(-1) <= 1e-5 * expected.abs().amax(-1)).all())


def computes(module: nn.Module, formula: Callable[[Tensor], Tensor]) -> bool:
    """For a module that works on each element alone."""
    x = _rows(64)
    return not list(module.parameters()) and _agree(
        _result(stand_in(module, original_classes(type(module))[0]), x), formula(x)
    )


def norm_formula(module: Any) -> NormFormula | None:
    cls = original_classes(type(module))[0]
    if cls is nn.LayerNorm:
        return NormFormula("eps", is_centered=True) if len(module.normalized_shape) == 1 else None
    eps = next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if eps is None or list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not shapes["weight"][0]:
        return None
    x, weight = _rows(*shapes["weight"]), _numbers(*shapes["weight"])
    probe, normed = stand_in(module, cls, weight=weight), F.rms_norm(x, weight.shape, eps=getattr(module, eps))
    for adds_one in (False, True):
        if _agree(_result(probe, x), normed * (weight + adds_one)) and (y := _result(probe, x.bfloat16())) is not None:
            return NormFormula(eps, adds_one=adds_one, widens=y.dtype == weight.dtype)
    return None


class _Product(nn.Module):
    def __init__(self, outputs: int, inputs: int, shift: float = 0) -> None:
        super().__init__()
        self.weight = _numbers(outputs, inputs) + shift

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


def with_formula(mlp: Mlp, module: nn.Module) -> Mlp:
    """Names the activation and the dropout, if the module is the formula in `Mlp`."""
    children: dict[str, Any] = dict(module.named_children())
    dropouts = [name for name, child in children.items() if isinstance(child, nn.Dropout)]
    others = [name for name in children if name not in (*mlp.columns, mlp.down, *dropouts)]
    if len(others) != 1 or len(dropouts) > 1 or list(children[others[0]].parameters()):
        return mlp
    layers: dict[str, Any] = {mlp.down: _Product(4, 6), others[0]: nn.Softplus()}
    layers |= dict.fromkeys(dropouts, _Product(4, 4))
    layers |= {name: _Product(6 + 6 * mlp.is_packed, 4, shift) for name, shift in zip(mlp.columns, itertools.count())}

    x = _rows(4)
    first, *second = torch.cat([layers[name](x) for name in mlp.columns], -1).split(6, -1)
    expected = layers[mlp.down](F.softplus(first) * (second[0] if second else 1))
    expected = layers[dropouts[0]](expected) if dropouts else expected
    probe = stand_in(module, original_classes(type(module))[0], **layers)
    if not _agree(_result(probe, x), expected):
        return mlp
    return replace(mlp, activation=others[0], dropout=next(iter(dropouts), None))
