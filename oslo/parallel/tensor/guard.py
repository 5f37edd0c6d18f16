"""Notices when code outside oslo computes with a sliced weight, as a fused loss does with `lm_head.weight`.

Such code takes this rank's tokens for the whole vocabulary. It cannot be recognised, but its effect can: outside the
blocks, all tensor ranks must have the same results and the same gradients. They compare them whenever code that oslo
does not know has had the hidden states.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects
from oslo.nested import tensors_in

_TOLERANCE = 1e-5  # a GPU's atomic additions may round differently on two ranks


class _Summary(NamedTuple):
    shape: tuple[int, ...]
    total: float  # weighted by place, so that a permutation shows
    magnitude: float

    def matches(self, other: "_Summary") -> bool:
        close = {"rel_tol": 0.0, "abs_tol": _TOLERANCE * self.magnitude}
        same_total = math.isclose(self.total, other.total, **close)
        return self.shape == other.shape and same_total and math.isclose(self.magnitude, other.magnitude, **close)


def _summary(tensor: Tensor) -> _Summary:
    rows = torch.atleast_2d(tensor.detach()).flatten(0, -2).float().nan_to_num(0, 0, 0)
    weights = torch.linspace(0.5, 1, rows.shape[-1], device=rows.device)
    total = (rows * weights).sum(dtype=torch.float64)
    return _Summary(tuple(tensor.shape), float(total), float(rows.abs().sum(dtype=torch.float64)))


class SliceGuard:
    """Hooks on a model whose layers are divided over tensor ranks, and on its base model."""

    def __init__(self, model: Any, axis: Axis) -> None:
        self._axis = axis
        self._is_checked_call = False  # oslo's own `forward` is running, and has compared the ranks' batches
        self._is_known_code = False  # and it runs one of transformers' heads
        self._has_exposed = False  # the hidden states, since the model was last called
        model.base_model.register_forward_hook(self._after_base_model)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._before_base_model, with_kwargs=True)
            model.register_forward_pre_hook(self._before_model)
            model.register_forward_hook(self._after_model, always_call=True)

    @contextmanager
    def checked_call(self, is_known_code: bool) -> Iterator[None]:
        self._is_checked_call, self._is_known_code = True, is_known_code
        try:
            yield
        finally:
            self._is_checked_call = self._is_known_code = False

    def _before_model(self, model: nn.Module, args: Any) -> None:
        self._has_exposed = False

    def _before_base_model(self, base: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._is_checked_call and not self._is_same_on_all_ranks((args, kwargs)):
            raise ValueError(
                f"Ranks {list(self._axis.ranks)} hold parts of one model, but were given different batches. "
                "Shard the data by model.mpu.get_data_parallel_rank()."
            )

    def _after_base_model(self, base: nn.Module, args: Any, output: Any) -> None:
        if self._is_known_code:
            return
        self._has_exposed = True
        hidden = next(tensors_in(output), None)
        if hidden is not None and hidden.ndim > 1 and hidden.requires_grad:
            self._watch_gradient(hidden)

    @torch.compiler.disable
    def _watch_gradient(self, hidden: Tensor) -> None:
        hidden.register_hook(lambda grad: self._require_same(grad, "gradients for the hidden states"))

    def _after_model(self, model: nn.Module, args: Any, output: Any) -> None:
        """Also runs, with no output, on a rank where `forward` raised. The others then raise here."""
        if self._has_exposed:
            self._has_exposed = False
            self._require_same(output, "results")

    def _require_same(self, value: Any, what: str) -> None:
        if not self._is_same_on_all_ranks(value):
            raise RuntimeError(
                f"Tensor ranks {list(self._axis.ranks)} got different {what}. Code outside oslo has probably computed "
                "with a weight such as lm_head.weight, of which each rank holds only a slice. Call the layer instead, "
                "or pass labels and let the model compute the loss, which builds no logits."
            )

    @torch.compiler.disable
    def _is_same_on_all_ranks(self, value: Any) -> bool:
        first, *others = all_gather_objects(list(map(_summary, tensors_in(value))), self._axis)
        return all(len(first) == len(other) and all(map(_Summary.matches, first, other)) for other in others)
