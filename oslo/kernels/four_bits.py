"""Widens a matrix of 4-bit codes on a CPU, into pooled memory.

bitsandbytes can only widen into a new tensor there, whose page faults take ten times as long as the arithmetic.
"""

import torch
from torch import Tensor

from oslo.kernels import buffers, native

_BLOCK_UNIT = 16  # values in the widest vector


def widen(codes: Tensor, scales: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`table[code] * its block's scale`, or None if the kernel does not take these tensors.

    Args:
        codes: uint8, (rows, columns / 2), with the first of each pair in the upper half.
        scales: fp32, (rows, blocks in a row).
        table: fp32, (16).
        dtype: of the result, which is (rows, columns).
    """
    rows, columns = len(codes), 2 * codes.shape[1]
    if not codes.is_cpu or not codes.numel() or len(scales) != rows or columns % (_BLOCK_UNIT * scales.shape[1]):
        return None
    if (codes.dtype, scales.dtype, table.dtype, table.shape) != (torch.uint8, torch.float32, torch.float32, (16,)):
        return None
    values = buffers.empty(codes, (rows, columns), dtype)
    if not native.supports("matmul", values):
        return None
    native.launch("widen_four_bits", (codes.contiguous(), scales.contiguous(), table.contiguous()), (values,))
    return values
