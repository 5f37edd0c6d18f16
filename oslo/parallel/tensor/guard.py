"""Notices when code outside oslo computes with a sliced weight, as a fused loss does with `lm_head.weight`.

Such code takes this rank's tokens for the whole vocabulary. exposure.py refuses the products that torch computes. A
kernel's cannot be recognised, but its effect can: outside the blocks, all tensor ranks must have the same results and
the same gradients. They compare them whenever code that oslo does not know has had the hidden states.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects
from oslo.nested import tensors_in
from oslo.parallel.tensor.exposure import restore_tags

_TOLERANCE = 1e-5  # a GPU's atomic additions may round differently on two ranks


class _Checksum(NamedTuple):
    """A few numbers by which ranks compare a tensor without sending it."""

    shape: tuple[int, ...]
    total: float  # of the elements, weighted by column so that a permutation shows
    magnitude: float  # the sum of their absolute values

    def matches(self, other: "_Checksum") -> bool:
        tolerance = _TOLERANCE * self.magnitude
        return (
            self.shape == other.shape
            and math.isclose(self.total, other.total, rel_tol=0, abs_tol=tolerance)
            and math.isclose(self.magnitude, other.magnitude, rel_tol=0, abs_tol=tolerance)
        )


def _checksum(tensor: Tensor) -> _Checksum:
    rows = torch.atleast_2d(tensor.detach()).flatten(0, -2).float().nan_to_num(0, 0, 0)
    column_weights = torch.linspace(0.5, 1, rows.shape[-1], device=rows.device)
    total = (rows * column_weights).sum(dtype=torch.float64)
    magnitude = rows.abs().sum(dtype=torch.float64)
    return _Checksum(tuple(tensor.shape), float(total), float(magnitude))


class SliceGuard:
    """Hooks on a tensor-parallel model and on its base model, which compare the ranks around unknown code."""

    def __init__(self, model: PreTrainedModel, axis: Axis, on_direct_call: Callable[..., None]) -> None:
        """`on_direct_call` is a forward hook for when someone calls the base model, and not the model."""
        self._axis = axis
        self._on_direct_call = on_direct_call
        self._is_checked_call = False  # oslo's own `forward` is running, and has compared the ranks' batches
        self._is_known_code = False  # that call runs one of transformers' own heads
        self._has_exposed = False  # unknown code has had the hidden states since the model was last called
        model.base_model.register_forward_hook(self._after_base_model)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._before_base_model, with_kwargs=True)
            model.register_forward_pre_hook(self._before_model)
            model.register_forward_hook(self._after_model, always_call=True)

    @contextmanager
    def checked_call(self, is_known_code: bool) -> Iterator[None]:
        """Surrounds a call whose batch the ranks have compared. If it runs known code, nothing more is compared."""
        self._is_checked_call = True
        self._is_known_code = is_known_code
        try:
            yield
        finally:
            self._is_checked_call = False
            self._is_known_code = False

    def _before_model(self, model: nn.Module, args: object) -> None:
        self._has_exposed = False

    def _before_base_model(self, base: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        """Compares the batches if someone calls the base model directly."""
        if not self._is_checked_call and not self._is_same_on_all_ranks((args, kwargs)):
            raise ValueError(
                f"Ranks {list(self._axis.ranks)} hold parts of one model, but were given different batches. "
                "Shard the data by model.mpu.get_data_parallel_rank()."
            )

    def _after_base_model(self, base: nn.Module, args: object, output: object) -> None:
        """If unknown code gets the hidden states, has its results and its gradient for them compared."""
        if self._is_known_code:
            return
        self._has_exposed = True
        if not self._is_checked_call:
            self._on_direct_call(base, args, output)
        restore_tags()
        hidden = next(tensors_in(output), None)
        if hidden is not None and hidden.ndim > 1 and hidden.requires_grad:
            self._watch_gradient(hidden)

    @torch.compiler.disable
    def _watch_gradient(self, hidden: Tensor) -> None:
        hidden.register_hook(lambda grad: self._require_same(grad, "gradients for the hidden states"))

    def _after_model(self, model: nn.Module, args: object, output: object) -> None:
        """Compares the results. On a rank where `forward` raised it runs with no output, so the others raise here."""
        if self._has_exposed:
            self._has_exposed = False
            self._require_same(output, "results")

    def _require_same(self, value: object, what: str) -> None:
        if not self._is_same_on_all_ranks(value):
            raise RuntimeError(
                f"Tensor ranks {list(self._axis.ranks)} got different {what}. Code outside oslo has probably computed "
                "with a weight such as lm_head.weight, of which each rank holds only a slice. Call the layer instead, "
                "or pass labels and let the model compute the loss, which builds no logits."
            )

    @torch.compiler.disable
    def _is_same_on_all_ranks(self, value: object) -> bool:
        checksums = [_checksum(tensor) for tensor in tensors_in(value)]
        first, *others = all_gather_objects(checksums, self._axis)
        return all(len(first) == len(other) and all(map(_Checksum.matches, first, other)) for other in others)
