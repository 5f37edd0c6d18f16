"""torch's variable-length flash attention, whose arguments differ between releases."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

_LARGEST_HEAD_DIM = 256
_HEAD_DIM_MULTIPLE = 8


@functools.cache
def _arguments() -> frozenset[str]:
    return frozenset(inspect.signature(varlen.varlen_attn).parameters)


def has_kernel(x: Tensor) -> bool:
    """Whether flash attention runs in this tensor's dtype on its device. The meta device stands for a GPU."""
    if x.dtype not in (torch.bfloat16, torch.float16):
        return False
    if not x.is_cuda:
        return x.is_meta
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return is_built and torch.cuda.get_device_capability(x.device) >= (8, 0)


def supports(q: Tensor, k: Tensor) -> bool:
    """Takes the queries and the keys, each (batch, its heads, length, head_dim)."""
    needed = {"scale", "window_size"}
    if q.shape[1] != k.shape[1]:
        needed.add("enable_gqa")
    head_dim = q.shape[-1]
    fits = head_dim <= _LARGEST_HEAD_DIM and head_dim % _HEAD_DIM_MULTIPLE == 0
    return fits and has_kernel(q) and needed <= _arguments()


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, scale: float, window: int
) -> Tensor:
    """q, k, v: (tokens, its heads, head_dim) -> (tokens, heads, head_dim). A `window` of 0 is none."""
    grouping: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    earlier_keys = window - 1  # -1 is torch's value for all of them
    output = varlen.varlen_attn(
        q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=(earlier_keys, 0), **grouping
    )
    assert isinstance(output, Tensor)
    return output
