"""Tells whether a norm or an activation has a kernel, by running its own `forward` on a few numbers.

What runs is a stand-in with the module's class and small CPU weights, so the module may be sharded or have no weights.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import stand_in
from oslo.families.answer import ask
from oslo.kernels.closeness import is_close


@dataclass(frozen=True)
class NormFormula:
    """Which variant of LayerNorm or RMSNorm a module computes."""

    eps: str  # the name of the attribute that holds epsilon
    is_centered: bool = False  # it subtracts the mean: LayerNorm, and not RMSNorm
    adds_one: bool = False  # it scales by 1 + weight
    widens: bool = True  # a 16-bit input and an fp32 weight give an fp32 result


def _fixed_randn(*shape: int) -> Tensor:
    """Normal numbers in fp32 on the CPU. They depend only on the shape, and come from none of the caller's streams."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _probe_input(features: int) -> Tensor:
    """(2, 3, features), with rows small enough for an epsilon to show, and rows large enough for a clamp to."""
    scales = torch.tensor([1e-3, 1, 1e3], device="cpu")
    return _fixed_randn(2, 3, features) * scales[:, None]


def _try_forward(module: nn.Module, x: Tensor) -> Tensor | None:
    """The module's output, or None unless it takes one tensor and gives one."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        output = ask(module.forward, x).finding
    return output if isinstance(output, Tensor) else None


def _gives(module: nn.Module, x: Tensor, expected: Tensor) -> bool:
    """Whether the module's output is as expected, with each row judged at its own scale."""
    output = _try_forward(module, x)
    if output is None or output.shape != expected.shape:
        return False
    return all(map(is_close, output.flatten(0, -2), expected.flatten(0, -2)))


def computes(module: nn.Module, formula: Callable[[Tensor], Tensor]) -> bool:
    """Whether the module has no parameters and computes `formula`, an elementwise function such as an activation."""
    if list(module.parameters()):
        return False
    x = _probe_input(64)
    probe = stand_in(module, original_classes(type(module))[0])
    return _gives(probe, x, formula(x))


def norm_formula(module: nn.Module) -> NormFormula | None:
    """The norm over the last dimension that the module computes, or None if it computes anything else."""
    cls = original_classes(type(module))[0]
    if cls is nn.LayerNorm and isinstance(module, nn.LayerNorm):
        return NormFormula("eps", is_centered=True) if len(module.normalized_shape) == 1 else None

    eps_names = [name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)]
    parameters = dict(module.named_parameters())
    shapes = {tuple(parameter.shape) for parameter in parameters.values()}
    if not eps_names or list(parameters) not in ([], ["weight"], ["weight", "bias"]) or list(module.children()):
        return None
    if any(getattr(module, name, None) is not None for name in {"weight", "bias"} - parameters.keys()):
        return None  # a kernel would take a mere buffer of that name for the norm's own
    if len(shapes) > 1 or any(len(shape) != 1 or shape[0] == 0 for shape in shapes):
        return None

    (features,) = shapes.pop() if shapes else (4,)  # any width will do for a norm with no weight
    x = _probe_input(features)
    values = dict(zip(parameters, _fixed_randn(2, features), strict=False))
    probe = stand_in(module, cls, **values)
    eps = getattr(module, eps_names[0])
    for is_centered, adds_one in itertools.product((False, True), repeat=2):
        normed = F.layer_norm(x, (features,), eps=eps) if is_centered else F.rms_norm(x, (features,), eps=eps)
        expected = normed * (values.get("weight", 1) + adds_one) + (values.get("bias", 0) if is_centered else 0)
        if not _gives(probe, x, expected):
            continue
        output_for_bf16 = _try_forward(probe, x.bfloat16())
        if output_for_bf16 is not None:
            return NormFormula(eps_names[0], is_centered, adds_one, widens=output_for_bf16.dtype == torch.float32)
    return None
