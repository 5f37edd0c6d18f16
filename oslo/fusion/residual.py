"""The end of a branch, which one kernel computes with the residual add and the next norm."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from oslo.compat.torch_private import child, is_intercepted
from oslo.families.formula import Residual, value_of
from oslo.fusion.base import dropout_rate
from oslo.fusion.layers import FusedNorm
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.norm import add_and_normalize


class BranchOutput(NamedTuple):
    """`dropout(product + bias, p)`, not yet computed."""

    product: Tensor  # (..., hidden_size)
    bias: Tensor | None = None  # (hidden_size)
    p: float = 0.0

    def compute(self) -> Tensor:
        """The output alone, with no residual."""
        if self.bias is None and not self.p:
            return self.product
        return bias_dropout_add(self.product, self.bias, None, self.p)

    def with_dropout(self, p: float) -> "BranchOutput":
        """The same output after one more dropout."""
        if not p:
            return self
        return BranchOutput(self.compute(), None, p) if self.p else BranchOutput(self.product, self.bias, p)


def add_branch(
    block: nn.Module, output: BranchOutput, around: Residual, stream: Tensor, next_norm: str | None
) -> tuple[Tensor, Tensor]:
    """`total = stream + multiplier * dropout(norm_after(output))`.

    Args:
        block: where the paths start.
        output: what the branch's body gave.
        around: the steps between that and the sum.
        stream: (..., hidden_size), the residual stream.
        next_norm: the norm that reads the total, if one does.

    Returns:
        The total after `next_norm`, and the total itself.
    """
    if around.norm_after is not None:
        output = BranchOutput(child(block, around.norm_after)(output.compute()))
    output = output.with_dropout(dropout_rate(block, around.dropout))
    norm = None if next_norm is None else child(block, next_norm)
    multiplier = value_of(block, around.multiplier, 1.0)
    if multiplier != 1.0:
        total = torch.add(stream, output.compute(), alpha=multiplier)
    elif isinstance(norm, FusedNorm) and not is_intercepted(norm) and norm.follows_formula():
        return add_and_normalize(output.product, output.bias, stream, output.p, norm.settings())
    else:
        total = bias_dropout_add(output.product, output.bias, stream, output.p)
    return total if norm is None else norm(total), total
