"""Each kernel on large inputs, beside PyTorch's operations and, on a GPU where it is installed, Liger-Kernel.

A row's bytes are the sizes of the tensors that its kernels read and write. On a GPU it needs only torch.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import harness
import machine
import torch
from each_kernel_cases import GROUPS, Case
from torch import Tensor

from oslo.kernels import (
    matmul,
    native,
)


def passes(function: Callable[..., Any], inputs: list[Tensor], is_whole: bool) -> dict[str, Callable[[], Any]]:
    def outputs() -> tuple[Tensor, ...]:
        result = function(*inputs)
        return result if isinstance(result, tuple) else (result,)

    if not any(x.requires_grad for x in inputs):
        return {"": outputs}
    kept = outputs()
    grads, wanted = [torch.randn_like(y) for y in kept], [x for x in inputs if x.requires_grad]
    if is_whole:
        return {", both passes": lambda: torch.autograd.grad(outputs(), wanted, grads)}
    return {", forward": outputs, ", backward": lambda: torch.autograd.grad(kept, wanted, grads, retain_graph=True)}


def launched_by(run: Callable[[], Any], device: torch.device) -> tuple[list[str], int]:
    """The native kernels that run, and the bytes of their arguments."""
    spy = mock.Mock(wraps=native.library(device.type), is_cuda=device.type == "cuda")
    with mock.patch.object(native, "library", lambda device_type: spy):
        run()
    calls = [call for call in spy.method_calls if call[0].islower() and call[0] != "set_target"]
    tensors = [x for call in calls for x in call.args if isinstance(x, Tensor)]
    return sorted({call[0] for call in calls}), sum(
        x.untyped_storage().nbytes() if 0 in x.stride() else x.nbytes for x in tensors
    )


def measure(case: Case, is_whole: bool, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    device, functions = torch.device(options.device), {"oslo": case.ours, "eager": case.eager}
    if case.liger and device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        functions["Liger"] = partial(case.liger, importlib.import_module("liger_kernel.transformers.functional"))
    sides = {side: passes(function, case.inputs, is_whole) for side, function in functions.items()}
    for suffix, ours in sides["oslo"].items():
        kernels, size = launched_by(ours, device)
        runs = {side: found[suffix] for side, found in sides.items()} | {"copy": machine.copier(device, size)}
        rounds = [
            {side: harness.timed(run, device)[0] for side, run in runs.items()}
            for _ in range(options.warm_up + options.rounds)
        ][options.warm_up :]
        ratios = {side: statistics.median(times[side] / times["oslo"] for times in rounds) for side in runs}
        seconds = statistics.median(times["oslo"] for times in rounds)
        row = {"kernels": kernels, "ms": 1e3 * seconds, **{f"against {side}": ratios[side] for side in list(sides)[1:]}}
        yield (
            case.name + suffix,
            row if is_whole else row | {"GB/s": size / seconds / 1e9, "of bandwidth": ratios["copy"]},
        )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=16384, help="a multiple of 64")
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 64")
    parser.add_argument("--groups", nargs="+", default=list(GROUPS), choices=GROUPS, help="of kernels")
    options = parser.parse_args()
    if options.kept_heap:
        parser.error(f"this benchmark runs in one process, so start it with {harness.KEPT_HEAP} in the environment")
    torch.set_num_threads(options.threads)
    new = partial(torch.randn, dtype=harness.DTYPES[options.dtype], device=options.device, requires_grad=True)
    rows = {}
    # The product's row is for the native routine, whether or not this CPU would be given it.
    with mock.patch.object(matmul, "prefers_native", lambda dtype: True):
        for group in options.groups:
            for case in GROUPS[group](new, options.rows, options.width):
                rows.update(measure(case, group != "element-wise", options))
    formats = {"ms": "{:.2f}", "GB/s": "{:.1f}", "of bandwidth": "{:.0%}", "against eager": "{:.2f}x"}
    harness.report(
        __file__, options, rows, formats | ({"against Liger": "{:.2f}x"} if options.device == "cuda" else {})
    )


if __name__ == "__main__":
    main()
