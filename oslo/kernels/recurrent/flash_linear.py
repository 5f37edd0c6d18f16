"""The operations on a GPU, as calls into flash-linear-attention.

Importing this file imports that package and Triton, so it is imported only once a GPU needs it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_4_0, TRITON_ABOVE_3_7_1
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oslo.kernels.arguments import without_autocast
from oslo.kernels.recurrent.backends import as_state, in_one_dtype

FlaOperation = Callable[..., tuple[Tensor, Tensor | None]]

# These releases of Triton, which include torch 2.11's, miscompile one backward kernel for an H100. The package raises.
LACKS_GRADIENT_OF_HEADS_DECAY = IS_NVIDIA_HOPPER and TRITON_ABOVE_3_4_0 and not TRITON_ABOVE_3_7_1


class FlatDocuments(NamedTuple):
    """The documents of a batch whose rows are laid end to end. A row's first token always begins one."""

    edges: Tensor  # (documents + 1), the package's `cu_seqlens`
    edges_on_host: Tensor
    first: Tensor  # (batch): the index of each row's first document
    last: Tensor  # (batch)


_documents = WeakIdKeyDictionary()  # by `starts`


def _documents_of(starts: Tensor) -> FlatDocuments:
    """Waits for the device once for each `starts`, which all the layers of a model's call share."""
    if starts not in _documents:
        with torch.inference_mode(False):  # the package caches nothing that it derives from an inference tensor
            begins = starts.to("cpu", copy=True)
            begins[:, 0] = True
            edges = F.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=begins.numel())
            counts = begins.sum(1)
            ends = counts.cumsum(0)
            on_device = [x.to(starts.device, non_blocking=True) for x in (edges, ends - counts, ends - 1)]
        _documents[starts] = FlatDocuments(on_device[0], edges, *on_device[1:])
    return _documents[starts]


@torch.compiler.disable
def _by_document(
    function: FlaOperation, tokens: dict[str, Tensor], starts: Tensor | None, state: Tensor | None, returns_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Calls a function of the package, which takes packed documents as one row, and has a state for each of them."""
    function = partial(function, output_final_state=returns_state)
    if starts is None:
        with without_autocast(next(iter(tokens.values()))):
            return function(**tokens, initial_state=state)

    documents = _documents_of(starts)
    if state is not None:
        continued = state.masked_fill(starts[:, 0].view(-1, *[1] * (state.ndim - 1)), 0)
        state = state.new_zeros(len(documents.edges) - 1, *state.shape[1:]).index_copy(0, documents.first, continued)
    row = {name: x.flatten(0, 1)[None] for name, x in tokens.items()}
    with without_autocast(starts):
        output, state = function(
            **row, initial_state=state, cu_seqlens=documents.edges, cu_seqlens_cpu=documents.edges_on_host
        )
    return output[0].unflatten(0, starts.shape), None if state is None else state.index_select(0, documents.last)


def _is_decoding(x: Tensor, starts: Tensor | None) -> bool:
    """Whether the package's token-by-token kernels will do. Some of them have no gradient, and do not say so."""
    return x.shape[1] == 1 and starts is None and not torch.is_grad_enabled()


def _as_trainable(log_decay: Tensor, key_width: int) -> Tensor:
    """A decay for each head, (batch, length, heads). Where that has no gradient, the same for each of its channels."""
    if log_decay.ndim == 3 and LACKS_GRADIENT_OF_HEADS_DECAY and torch.is_grad_enabled():
        return log_decay[..., None].expand(-1, -1, -1, key_width)
    return log_decay


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    starts: Tensor | None,
    state: Tensor | None,
    returns_state: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule or, with a decay for each channel, KDA."""
    log_decay = _as_trainable(log_decay.float(), key.shape[-1])
    if log_decay.ndim == 3:
        function = fused_recurrent_gated_delta_rule if _is_decoding(value, starts) else chunk_gated_delta_rule
    else:
        function = fused_recurrent_kda if _is_decoding(value, starts) else chunk_kda
    query, key, value = in_one_dtype(query, key, value)
    tokens = {"q": query, "k": key, "v": value, "g": log_decay, "beta": beta}
    return _by_document(partial(function, use_qk_l2norm_in_kernel=True), tokens, starts, as_state(state), returns_state)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    *,
    starts: Tensor | None,
    state: Tensor | None,
    returns_state: bool,
) -> tuple[Tensor, Tensor | None]:
    """The scan is the package's linear attention with a decay for each head, which needs B and C for each head too."""
    log_decay = _as_trainable(dt.float() * A, B.shape[-1])
    function = fused_recurrent_simple_gla if _is_decoding(x, starts) else chunk_simple_gla
    if log_decay.ndim == 4:
        function = chunk_gla
    x, B, C = in_one_dtype(x, B, C)
    keys, queries = (vectors.repeat_interleave(x.shape[2] // B.shape[2], dim=2) for vectors in (B, C))
    tokens = {"q": queries, "k": keys, "v": (dt[..., None] * x).to(x.dtype), "g": log_decay}
    function = partial(function, scale=1.0, state_v_first=True)
    output, state = _by_document(function, tokens, starts, as_state(state), returns_state)
    return output if D is None else torch.addcmul(output, D[:, None].to(x.dtype), x), state


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, group_size: int, gates_first: bool, activation: str
) -> Tensor:
    """The sigmoid must come after the norm, and have a weight that the groups share."""
    if not gates_first and len(weight) == group_size:
        groups = (tensor.unflatten(-1, (-1, group_size)) for tensor in (x, gate))
        return rms_norm_gated(*groups, weight, None, activation, eps=eps).flatten(-2)
    weight = weight.repeat(x.shape[-1] // len(weight))
    return rmsnorm_fn(x, weight, None, z=gate, eps=eps, group_size=group_size, norm_before_gate=not gates_first)
