"""Before its first use on a GPU, an operation runs once, forward and backward, beside its reference."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from oslo.kernels import activation, cross_entropy, dropout, ngram, norm, rotary, softmax

_THREAD_NAME = "oslo-selfcheck"
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of a result's largest value
_WIDTHS = (328, 37)  # several warps of wide loads; and rows that are not aligned

# The operation, its reference, and tensors for both. Those that require gradients get them compared.
Case = tuple[Callable[..., Any], Callable[..., Any], Sequence[Tensor]]


class _Inputs:
    """Draws tensors in a branch's dtype, and in that of the stream and parameters, which differs under autocast."""

    def __init__(self, device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.narrow, self.wide = partial(self.draw, narrow), partial(self.draw, wide)
        self.seed = torch.tensor(1, device="cpu")

    def draw(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, dtype).requires_grad_()

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device="cpu").to(self.device)


def _norm(new: _Inputs, width: int) -> Iterator[Case]:
    def alone(function: Any, x: Tensor, weight: Tensor) -> Any:
        return function(x, norm.Norm(weight, None, 1e-5, False))

    def joined(function: Any, branch: Tensor, bias: Tensor, residual: Tensor, weight: Tensor, shift: Tensor) -> Any:
        return function(branch, bias, residual, 0.25, norm.Norm(weight, shift, 1e-5, True), new.seed)

    yield (
        partial(alone, norm.normalize),
        partial(alone, norm.normalize_reference),
        [new.wide(9, width), new.wide(width)],
    )
    tensors = [new.narrow(9, width), new.wide(width), new.wide(9, width), new.wide(width), new.wide(width)]
    yield partial(joined, norm.add_and_normalize), partial(joined, norm.add_and_normalize_reference), tensors


def _both(function: Any, reference: Any, *tensors: Tensor, **options: Any) -> Case:
    return partial(function, **options), partial(reference, **options), tensors


def _activation(new: _Inputs, width: int) -> Iterator[Case]:
    pair = activation.bias_activation, activation.bias_activation_reference
    for kind in activation.Activation:
        for halves in (1, 2):
            yield _both(*pair, new.narrow(9, halves * width), new.wide(width), kind=kind, is_gated=halves == 2)


def _dropout(new: _Inputs, width: int) -> Iterator[Case]:
    tensors = new.narrow(9, width), new.wide(width), new.wide(9, width)
    yield _both(dropout.bias_dropout_add, dropout.bias_dropout_add_reference, *tensors, p=0.25, seed=new.seed)


def _rotary(new: _Inputs, width: int) -> Iterator[Case]:
    for is_interleaved in (False, True):
        tensors = new.narrow(2, 3, 3, width), *new.wide(2, 1, 3, width // 16 * 4).detach()
        yield _both(rotary.rotate, rotary.rotate_reference, *tensors, heads=2, is_interleaved=is_interleaved)


def _softmax(new: _Inputs, width: int) -> Iterator[Case]:
    def run(function: Any, x: Tensor, mask: Tensor) -> Any:
        return function(x, 0.5, softmax.Visibility(mask, True, width - 7))

    for mask in (new.integers(3, 2, 1, 3, width) > 0, new.wide(2, 1, 3, width).detach()):
        tensors = new.narrow(2, 2, 3, width), mask
        yield partial(run, softmax.masked_softmax), partial(run, softmax.masked_softmax_reference), tensors


def _cross_entropy(new: _Inputs, width: int) -> Iterator[Case]:
    pair = cross_entropy.head_cross_entropy, cross_entropy.head_cross_entropy_reference
    # Products of such numbers are exact in every dtype, TF32 included, so the logits are the reference's.
    hidden, weight = (new.narrow(rows, 4).detach().mul(2).round().div(2).requires_grad_() for rows in (9, width))
    for soft_cap in (None, 5.0):
        options = {"bias": None, "targets": new.integers(width, 9), "label_smoothing": 0.1, "soft_cap": soft_cap}
        yield _both(*pair, hidden, weight, **options)


def _ngram(new: _Inputs, width: int) -> Iterator[Case]:
    tensors = new.integers(5, 3, width), new.narrow(3, 4).detach()
    yield _both(ngram.block_ngrams, ngram.block_ngrams_reference, *tensors, size=3)


CASES = {
    "norm": _norm,
    "activation": _activation,
    "dropout": _dropout,
    "rotary": _rotary,
    "softmax": _softmax,
    "cross_entropy": _cross_entropy,
    "ngram": _ngram,
}


def _results(function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    output = function(*tensors)
    outputs = list(output) if isinstance(output, tuple) else [output]
    if wanted := [tensor for tensor in tensors if tensor.requires_grad]:
        # Quarters from -1/2 to 1, which every dtype holds exactly.
        weights = [(torch.arange(y.numel(), device=y.device) % 7 / 4 - 0.5).view_as(y).to(y.dtype) for y in outputs]
        outputs += torch.autograd.grad(outputs, wanted, weights)
    return [result.detach().double().nan_to_num(nan=torch.nan, neginf=-100) for result in outputs]


def _check(
    operation: str, device: torch.device, narrow: torch.dtype, wide: torch.dtype, widths: Sequence[int]
) -> str | None:
    new = _Inputs(device, narrow, wide)
    for width in widths:
        for function, reference, tensors in CASES[operation](new, width):
            exact = [
                x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors
            ]
            try:
                results = _results(function, tensors)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # such as no code for this GPU, or a driver older than nvcc
                return f"failed to run ({error})"
            for ours, truth in zip(results, _results(reference, exact), strict=True):
                if not (error_size := (ours - truth).abs().max() / truth.abs().max()) <= _TOLERANCES[narrow]:
                    return f"differs from its reference by {error_size:.1e}"
    return None


@cache
def check_once(
    operation: str, device: torch.device, narrow: torch.dtype, wide: torch.dtype, widths: Sequence[int] = _WIDTHS
) -> str | None:
    # A new thread has none of the caller's modes: autocast, no_grad, or checkpointing's count of saved tensors.
    with ThreadPoolExecutor(1, _THREAD_NAME) as executor:
        return executor.submit(_check, operation, device, narrow, wide, widths).result()


def is_running() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


def fault(operation: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """What is wrong with the operation's kernels for these dtypes, if anything."""
    narrow = min(dtypes, key=lambda dtype: dtype.itemsize)
    found = check_once(operation, device, narrow, torch.float32 if torch.float32 in dtypes else narrow)
    return found and f"the {operation} kernel for {narrow} on {device} {found}"
