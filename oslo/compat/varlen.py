"""torch's variable-length flash attention, by the two operators beneath `varlen_attn`.

Those are the same in every release, and take grouped heads. The function's arguments differ between releases, and its
backward pass cannot be given another log-sum-exp, which sinks need.

q: (queries, heads, head_dim); k and v: (keys, kv_heads, head_dim), with the sequences laid end to end.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_HEAD_DIM = 256
_HEAD_DIM_MULTIPLE = 8


class Sequences(NamedTuple):
    """Attention is causal within each. Its last query stands at its last key."""

    query_offsets: Tensor  # (sequences + 1), in int32
    key_offsets: Tensor
    most_queries: int
    most_keys: int


def has_kernel(x: Tensor) -> bool:
    """Whether flash attention runs in this tensor's dtype on its device. The meta device stands for a GPU."""
    if x.dtype not in (torch.bfloat16, torch.float16):
        return False
    if not x.is_cuda:
        return x.is_meta
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return is_built and torch.cuda.get_device_capability(x.device) >= (8, 0)


def takes_heads(head_dim: int) -> bool:
    """Whether flash attention has a kernel for heads of that size."""
    return head_dim <= _LARGEST_HEAD_DIM


def supports(q: Tensor) -> bool:
    head_dim = q.shape[-1]
    return takes_heads(head_dim) and head_dim % _HEAD_DIM_MULTIPLE == 0 and has_kernel(q)


def _options(scale: float, window: int) -> dict[str, float]:
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}  # -1 stands for all earlier keys


def forward(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, window: int) -> tuple[Tensor, Tensor]:
    """The output, like `q`, and the log-sum-exp of each query's scores, (heads, queries). A `window` of 0 is none."""
    operator = torch.ops.aten._flash_attention_forward
    output, log_sum_exp, *_ = operator(q, k, v, *sequences, 0.0, not window, False, **_options(scale, window))
    return output, log_sum_exp


def backward(
    doutput: Tensor, saved: tuple[Tensor, ...], sequences: Sequences, scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `saved` has those three, the output and the log-sum-exp."""
    dropout_state = doutput.new_empty(2, dtype=torch.uint64), doutput.new_empty(0, dtype=torch.float32)  # unread
    operator = torch.ops.aten._flash_attention_backward
    return operator(doutput, *saved, *sequences, 0.0, not window, *dropout_state, **_options(scale, window))
