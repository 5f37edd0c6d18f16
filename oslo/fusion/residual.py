"""Fuses the end of a branch (attention or the MLP) with the residual add and the norm after it.

Those steps belong to three modules, and the block's own `forward` joins them:

    hidden = residual + attention(...)     # attention returns a `DeferredOutput`, and `+` runs the one kernel
    normed = norm(hidden)                  # the norm finds its result in the call context
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from oslo.call_context import current
from oslo.compat.torch_private import child
from oslo.fusion.base import Fused, dropout_rate
from oslo.fusion.norm import FusedNorm
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.norm import add_and_normalize


@dataclass
class DeferredOutput:
    """A branch's output, `dropout(product + bias, p)`, not yet computed. Adding the residual to it computes it all."""

    product: Tensor  # (..., hidden_size)
    bias: Tensor | None  # (hidden_size)
    p: float
    next_norm: FusedNorm | None  # the norm that will read the sum, and that the same kernel therefore computes

    def __add__(self, residual: "Tensor | DeferredOutput") -> Tensor:
        if isinstance(residual, DeferredOutput):  # attention and the MLP in parallel, as in GPT-J
            residual = residual.compute()
        if self.next_norm is None:
            return bias_dropout_add(self.product, self.bias, residual, self.p)
        normed, total = add_and_normalize(self.product, self.bias, residual, self.p, self.next_norm.settings())
        current.precomputed_norm = (self.next_norm, total, normed)
        return total

    __radd__ = __add__

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: object = None
    ) -> Any:
        """`tensor + deferred`. To reach `__radd__`, torch throws a C++ exception, which costs more than the kernel."""
        if function is not Tensor.add or kwargs:
            return NotImplemented
        residual, deferred = args
        return deferred.__add__(residual)

    def compute(self) -> Tensor:
        """The output alone, with no residual."""
        return bias_dropout_add(self.product, self.bias, None, self.p)


class FusedBranch(Fused):
    """The base of the fused attention and the fused MLP."""

    def is_seen_by_block_alone(self) -> bool:
        """Whether the running `FusedBlock` has found that no hook or wrapper will see what this call returns."""
        return any(branch is self for branch, _ in current.deferring_branches)

    def output(self, product: Tensor, bias: Tensor | None, dropout_path: str | None) -> Tensor | DeferredOutput:
        """`dropout(product + bias)`, which is deferred to the residual add if only the block will see it.

        Args:
            product: (..., hidden_size), the output of the branch's last layer, before its bias.
            bias: (hidden_size).
            dropout_path: the name of the branch's dropout module, if it has one.
        """
        p: float | None = 0.0
        if dropout_path:
            dropout = child(self, dropout_path)
            p = dropout_rate(dropout)
        if p is None:  # the dropout is wrapped or hooked
            return dropout(bias_dropout_add(product, bias, None, 0.0))
        for branch, next_norm in current.deferring_branches:
            if branch is self:
                return DeferredOutput(product, bias, p, cast("FusedNorm | None", next_norm))
        return bias_dropout_add(product, bias, None, p)
