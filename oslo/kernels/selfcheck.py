"""Before its first use on a GPU, an operation runs once, forward and backward, beside its reference in float64.

This file knows no operation. Each one declares its own cases with `cases_for`, under the name that it gives to
`native.supports`, which calls `find_fault`.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from oslo.kernels.closeness import difference

_THREAD_NAME = "oslo-selfcheck"
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # relative to a result's largest value
_ROW_LENGTHS = (328, 37)  # several warps of vector loads; and rows that are not aligned

Operation = Callable[..., Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class KernelCase:
    """`fused(*tensors, **options)` must equal `reference(*tensors, **options)`, and so must the tensors' gradients."""

    fused: Operation
    reference: Operation
    tensors: Sequence[Tensor]
    options: Mapping[str, object] = field(default_factory=dict)


class KernelInputs:
    """Draws a case's tensors from a generator of its own, so that the check leaves the user's random stream alone."""

    def __init__(self, device: torch.device, activation_dtype: torch.dtype, parameter_dtype: torch.dtype) -> None:
        self._device = device
        self._activation_dtype = activation_dtype
        self._parameter_dtype = parameter_dtype
        self._generator = torch.Generator().manual_seed(0)
        self.dropout_seed = torch.tensor(1, device="cpu")

    def activation(self, *shape: int) -> Tensor:
        """In the dtype of a matrix product's output."""
        return self._normal(shape, self._activation_dtype)

    def parameter(self, *shape: int) -> Tensor:
        """In the dtype of the parameters and the residual stream, which stay in fp32 under autocast."""
        return self._normal(shape, self._parameter_dtype)

    def halves(self, *shape: int) -> Tensor:
        """Multiples of 1/2. Their products are exact in every dtype, TF32 included, so a head's logits are too."""
        return self.activation(*shape).detach().mul(2).round().div(2).requires_grad_()

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu").to(self._device)

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._device, dtype).requires_grad_()


CaseMaker = Callable[
    [KernelInputs, int], Iterator[KernelCase]
]  # the integer is the length of the rows that the kernel is to see
CASES: dict[str, CaseMaker] = {}


def cases_for(operation: str) -> Callable[[CaseMaker], CaseMaker]:
    """Decorates the function that makes an operation's cases."""

    def declare(make_cases: CaseMaker) -> CaseMaker:
        CASES[operation] = make_cases
        return make_cases

    return declare


def find_fault(operation: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """What is wrong with the operation's kernels for tensors of these dtypes, or None if nothing is."""
    if operation not in CASES:
        return f"the {operation} kernel has no self-check"
    activation_dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
    parameter_dtype = torch.float32 if torch.float32 in dtypes else activation_dtype
    fault = check_once(operation, device, activation_dtype, parameter_dtype)
    return None if fault is None else f"the {operation} kernel for {activation_dtype} on {device} {fault}"


def is_running() -> bool:
    """Whether the caller is a case of the check, which must reach the kernel that it checks."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


@cache
def check_once(
    operation: str,
    device: torch.device,
    activation_dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    row_lengths: Sequence[int] = _ROW_LENGTHS,
) -> str | None:
    """Runs the operation's cases, and describes the first that fails."""

    def check() -> str | None:
        draw = KernelInputs(device, activation_dtype, parameter_dtype)
        # A GPU has one autograd thread, and it may be the one that is waiting for this check: a two-chunk pipeline
        # schedule runs its forward passes there. So the backward passes must run here.
        with torch.autograd.set_multithreading_enabled(False):
            for row_length in row_lengths:
                for case in CASES[operation](draw, row_length):
                    if fault := _run_case(case, _TOLERANCES[activation_dtype]):
                        return fault
        return None

    # A new thread has none of the caller's modes: autocast, no_grad, or checkpointing's count of saved tensors.
    with ThreadPoolExecutor(1, _THREAD_NAME) as executor:
        return executor.submit(check).result()


def _run_case(case: KernelCase, tolerance: float) -> str | None:
    try:
        results = _outputs_and_gradients(case.fused, case.tensors, case.options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # such as no code for this GPU, or a driver older than nvcc
        return f"failed to run ({error})"

    expected = _outputs_and_gradients(case.reference, [_in_float64(x) for x in case.tensors], case.options)
    for result, truth in zip(results, expected, strict=True):
        relative_error = difference(result, truth)
        if relative_error > tolerance:
            return f"differs from its reference by {relative_error:.1e}"
    return None


def _in_float64(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _outputs_and_gradients(
    operation: Operation, tensors: Sequence[Tensor], options: Mapping[str, object]
) -> list[Tensor]:
    output = operation(*tensors, **options)
    results = list(output) if isinstance(output, tuple) else [output]
    differentiable = [tensor for tensor in tensors if tensor.requires_grad]
    if differentiable:
        results += torch.autograd.grad(results, differentiable, [_output_gradient(y) for y in results])
    return results


def _output_gradient(y: Tensor) -> Tensor:
    """Quarters from -1/2 to 1, which every dtype holds exactly."""
    quarters = torch.arange(y.numel(), device=y.device) % 7 / 4 - 0.5
    return quarters.view_as(y).to(y.dtype)
