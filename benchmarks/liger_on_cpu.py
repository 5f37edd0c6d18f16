"""Lets Liger's kernels run in Triton's interpreter, under TRITON_INTERPRET=1. That checks a benchmark's code only."""

from typing import Any

import numpy as np
import torch


def prepare() -> None:
    """Fills the gaps between Triton 3.6's interpreter and its compiler."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def convert_floats_too(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    def patch_loop_bounds_too(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # as numpy 2.4 requires

    interpreter._implicit_cvt = convert_floats_too
    interpreter._patch_lang_tensor = patch_loop_bounds_too
    interpreter.InterpretedFunction.run = torch.compiler.disable(interpreter.InterpretedFunction.run)
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)  # in place of CUDA's math library
