"""Fuses the end of a branch with the residual add and the norm after it, which the block's own `forward` does."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from oslo.compat.torch_private import child, is_intercepted, is_output_watched
from oslo.families.probes import NormFormula
from oslo.fusion.base import Fused, dropout_rate
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.norm import Norm, add_and_normalize, normalize


class Handover(threading.local):
    """What a module is told for the length of one call, on one thread. It is not copied or saved."""

    is_open = False  # to a branch: nobody but the block will see its result, which may therefore be a `Pending`
    norm: Any = None  # to a branch: the norm that follows its residual add
    ready: tuple[Tensor, Tensor] | None = None  # to a norm: its result, and the input that it is for

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Handover, ()


class FusedNorm(Fused):
    weight: nn.Parameter | None
    formula: NormFormula
    handover: Handover

    def settings(self) -> Norm:
        formula, weight = self.formula, self.weight
        bias: Any = self.bias if formula.is_centered else None
        scales = 1 + weight.float() if weight is not None and formula.adds_one else weight
        return Norm(scales, bias, getattr(self, formula.eps), formula.is_centered, formula.widens)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())  # classes name it differently
        ready = self.handover.ready
        return ready[0] if ready is not None and ready[1] is x else normalize(x, self.settings())


@dataclass
class Pending:
    """`dropout(product + bias)`, not yet computed. Adding the residual to it runs one kernel for all of that."""

    product: Tensor
    bias: Tensor | None
    p: float = 0.0
    norm: FusedNorm | None = None

    def __add__(self, residual: "Tensor | Pending") -> Tensor:
        if isinstance(residual, Pending):  # attention and MLP side by side
            residual = residual.compute()
        if self.norm is None:
            return bias_dropout_add(self.product, self.bias, residual, self.p)
        ready = add_and_normalize(self.product, self.bias, residual, self.p, self.norm.settings())
        self.norm.handover.ready = ready
        return ready[1]

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        """`tensor + pending`. To reach `__radd__`, torch throws a C++ exception, which costs more than the kernel."""
        return args[1].__add__(args[0]) if function is Tensor.add and not kwargs else NotImplemented

    def compute(self) -> Tensor:
        return bias_dropout_add(self.product, self.bias, None, self.p)


class FusedBranch(Fused):
    """Attention or an MLP."""

    handover: Handover

    def end(self, product: Tensor, bias: Tensor | None, dropout_path: str | None) -> Tensor | Pending:
        dropout = child(self, dropout_path) if dropout_path else None
        p = 0.0 if dropout is None else dropout_rate(dropout)
        result = Pending(product, bias, p or 0.0, self.handover.norm)
        if dropout is not None and p is None:
            return dropout(result.compute())
        return result if self.handover.is_open else result.compute()


class FusedBlock(Fused):
    """Runs the block's own `forward`, with its branches allowed to leave their ends to the residual add."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name
    branches: tuple[tuple[str, str | None], ...]  # the path of each, and of the norm that follows it
    decoder: Callable[..., Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (decoded := self.decoder(self, args, kwargs)) is not None:
            return decoded
        opened = []
        for path, norm_path in self.branches:
            module, is_hidden = self, True
            for name in path.split("."):
                module = child(module, name)
                is_hidden = is_hidden and not is_output_watched(module)
            if is_hidden and isinstance(module, FusedBranch):
                norm = child(self, norm_path) if norm_path else None
                module.handover.is_open = True
                module.handover.norm = norm if isinstance(norm, FusedNorm) and not is_intercepted(norm) else None
                opened.append(module.handover)
        try:
            return super().forward(*args, **kwargs)
        finally:
            for handover in opened:
                if handover.norm is not None:
                    handover.norm.handover.ready = None
                handover.is_open, handover.norm = False, None
