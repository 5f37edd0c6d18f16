"""The self-check's cases for the head's cross entropy."""

from collections.abc import Iterator

from torch import Tensor

from oslo.kernels import selfcheck
from oslo.kernels.cross_entropy import head_cross_entropy, head_cross_entropy_reference


@selfcheck.cases_for("cross_entropy")
def _self_check_cases(draw: selfcheck.Inputs, vocab_size: int) -> Iterator[selfcheck.Case]:
    def halves(rows: int) -> Tensor:
        """Multiples of 1/2. Their products are exact in every dtype, TF32 included, so both get the same logits."""
        return draw.activation(rows, 4).detach().mul(2).round().div(2).requires_grad_()

    hidden, weight = halves(9), halves(vocab_size)
    for soft_cap in (None, 5.0):
        options = {"bias": None, "targets": draw.integers(vocab_size, 9), "label_smoothing": 0.1, "soft_cap": soft_cap}
        yield selfcheck.Case(head_cross_entropy, head_cross_entropy_reference, [hidden, weight], options)
