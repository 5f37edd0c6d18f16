"""Attention by PyTorch's kernels, which is the path of every GPU. It makes no tensor of (length, length) of its own.

    the call                                                         runs in
    16 bits, with documents, a window, sinks or earlier keys         variable-length flash attention
    plainly causal, or with the caller's own mask                    SDPA
    documents or a window, in fp32 or with dropout                   SDPA, tile by tile
    a soft cap, or 16-bit heads too wide for flash attention         plain operations, tile by tile
    sinks, where flash attention does not run                        likewise

A tile is a few queries. Its mask and its scores are made again in the backward pass. The arguments are those of
`attention.attention`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oslo.compat import varlen
from oslo.kernels import native
from oslo.kernels.arguments import wide_dtype
from oslo.kernels.attention_mask import AttentionMask, causal_band, within_band
from oslo.kernels.attention_weights import attention_with_weights
from oslo.kernels.softmax import masked_softmax, masked_softmax_reference
from oslo.kernels.varlen_attention import takes_varlen, varlen_attention

_MOST_QUERIES, _FEWEST_QUERIES = 512, 16  # in a tile
_MOST_WIDE_QUERIES = 2048  # with fewer, the host cannot keep up with the products of a few wide heads
_MOST_SCORES = 1 << 26  # in a tile that stores them
_TILES_ON_SHAPES = 3  # that run on the meta device, as for a plan: the last ones, which see the most keys
# cuDNN builds a plan for each new shape, which takes tens of milliseconds. Lengths that are multiples of this are few.
_CUDNN_LENGTH_MULTIPLE = 128
_LONG_ROW = 2048  # tokens, from which cuDNN gains more than padding to such a length costs

_Attend = Callable[[Tensor, Tensor, Tensor, AttentionMask], Tensor]


def attention_in_torch(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0) -> Tensor:
    """Returns (batch, queries, heads, head_dim)."""
    if takes_varlen(q, k, mask, p):
        return varlen_attention(q, k, v, scale, mask)
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    # For heads of 512, SDPA has only a kernel whose backward pass takes ten times as long as the products.
    is_wide = queries > _FEWEST_QUERIES and varlen.has_kernel(q) and not varlen.takes_heads(head_dim)
    if is_wide or mask.softcap or mask.sinks is not None or _would_mislead_sdpa(mask, q, keys, p):
        if mask.is_causal and mask.tensor is not None and mask.tensor.is_floating_point():
            # A query that sees no key weights those outside the band too, but their scores get no gradient.
            if not q.is_cpu:  # a CPU gets here only after another warning
                native.warn_of_fallback("attention stores its scores, since it has a band and an additive mask")
            return _with_scores(scale, p, q, k, v, mask)
        fitting = _MOST_SCORES // max(batch * heads * keys, 1) // _FEWEST_QUERIES * _FEWEST_QUERIES
        size = min(max(fitting, _FEWEST_QUERIES), _MOST_WIDE_QUERIES if is_wide else _MOST_QUERIES)
        return _by_tiles(partial(_with_scores, scale, p), q, k, v, mask, size)
    has_band = mask.is_causal and (0 < mask.window < keys or queries != keys)
    if queries > _MOST_QUERIES and (has_band or mask.documents is not None):
        return _by_tiles(partial(_with_repeated_heads, scale, p), q, k, v, mask, _MOST_QUERIES)
    return _sdpa(q, k, v, scale, *_sdpa_mask(mask.with_dense_documents(), q, keys), p)


def _would_mislead_sdpa(mask: AttentionMask, q: Tensor, keys: int, p: float) -> bool:
    """Whether gradients are wanted under an additive mask that leaves some query with no key, as left padding does.

    SDPA keeps each row's log-sum-exp for the backward pass. Beside the lowest number, that loses the count of keys, so
    the gradients of such a row are that many times too large.
    """
    may_train = torch.is_grad_enabled() or p > 0  # a reentrant checkpoint's two passes must draw the same dropout
    if not may_train or mask.tensor is None or not mask.tensor.is_floating_point():
        return False
    if torch.compiler.is_compiling():  # a graph cannot look at the values
        return True
    added, _ = _sdpa_mask(mask, q, keys)
    assert added is not None
    return bool((added.amax(-1) < torch.finfo(added.dtype).min / 2).any())


def _with_scores(scale: float, p: float, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    softmax = masked_softmax if mask.sinks is None else masked_softmax_reference  # the kernel takes no sinks
    output, _ = attention_with_weights(q, k.to(q.dtype), v.to(q.dtype), scale, mask, p, softmax=softmax)
    return output


def _with_repeated_heads(scale: float, p: float, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    """One head of each group has too few of a tile's queries to fill a GPU, and the copies last only for the tile."""
    k, v = (x.to(q.dtype).repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return _sdpa(q, k, v, scale, *_sdpa_mask(mask, q, k.shape[2]), p)


def _by_tiles(attend: _Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, size: int) -> Tensor:
    """Attends with `size` queries at a time, each over the keys that they may see."""
    queries = q.shape[2]
    if queries <= size:
        return attend(q, k, v, mask)

    def attend_tile(start: int, tile: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, own_mask = mask.for_tile(range(start, start + tile.shape[2]), queries, k.shape[2], q.device)
        return attend(tile, k[:, :, keys], v[:, :, keys], own_mask)

    k, v = k.to(wide_dtype(k)), v.to(wide_dtype(v))  # in which the tiles' gradients add up
    tiles = list(enumerate(q.split(size, dim=2)))
    skipped = tiles[:-_TILES_ON_SHAPES] if q.is_meta else []
    outputs = [tile.new_empty(len(tile), size, tile.shape[1], v.shape[3]) for _, tile in skipped]
    for index, tile in tiles[len(skipped) :]:
        outputs.append(checkpoint(attend_tile, index * size, tile, k, v, use_reentrant=False))
    return torch.cat(outputs, dim=1)


def _sdpa_mask(mask: AttentionMask, q: Tensor, keys: int) -> tuple[Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal`. It takes one or the other, and puts the first query at the first key."""
    tensor = None if mask.tensor is None else torch.atleast_2d(mask.tensor)
    if tensor is not None and tensor.dtype not in (torch.bool, q.dtype):
        lowest = max(torch.finfo(tensor.dtype).min, torch.finfo(q.dtype).min)
        tensor = tensor.clamp(min=lowest).to(q.dtype)
    if not mask.is_causal:
        return tensor, False

    queries = q.shape[2]
    has_window = 0 < mask.window < keys
    if not has_window and queries == 1:  # it stands at the last key, and sees them all
        return tensor, False
    if not has_window and queries == keys and tensor is None:
        return None, True
    return within_band(tensor, causal_band(queries, keys, mask.window, q.device)), False


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, attn_mask: Tensor | None, is_causal: bool, p: float) -> Tensor:
    """`F.scaled_dot_product_attention`, with no copy of a grouped head. Returns (batch, queries, heads, head_dim)."""
    batch, heads, queries, head_dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    has_mask_by_head = attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1
    # Of SDPA's fast kernels, only flash attention and cuDNN's take grouped heads.
    is_flash = attn_mask is None and q.dtype != torch.float32 and varlen.takes_heads(head_dim)
    if is_flash and is_causal and (lacking := _lacking_for_cudnn(q)):  # no query sees the keys that are added
        q, k, v = (F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, lacking)).transpose(1, 2) for x in (q, k, v))

    with _cudnn_only_for_common_lengths(q.shape[2], k.shape[2]):
        if group == 1 or is_flash:
            output = F.scaled_dot_product_attention(q, k, v, attn_mask, p, is_causal, scale=scale, enable_gqa=group > 1)
            return output.transpose(1, 2)[:, :queries]

        if queries == 1 and not is_causal:  # a KV head's query heads become its queries, so the cache is read once
            if attn_mask is not None and has_mask_by_head:
                attn_mask = attn_mask.reshape(-1, kv_heads, group, attn_mask.shape[-1])
            folded = q.reshape(batch, kv_heads, group, head_dim)
            output = F.scaled_dot_product_attention(folded, k, v, attn_mask, p, scale=scale)
            return output.reshape(batch, 1, heads, head_dim)

        outputs = []
        for member, own_q in enumerate(q.unflatten(1, (kv_heads, group)).unbind(2)):  # one head of each group at a time
            own_mask = attn_mask[..., member::group, :, :] if attn_mask is not None and has_mask_by_head else attn_mask
            output = F.scaled_dot_product_attention(own_q, k, v, own_mask, p, is_causal, scale=scale)
            outputs.append(output.transpose(1, 2))
        return torch.stack(outputs, dim=3).flatten(2, 3)


def _lacking_for_cudnn(q: Tensor) -> int:
    """The tokens by which to pad a long row."""
    if q.is_cpu or torch.compiler.is_compiling() or q.shape[2] < _LONG_ROW:
        return 0
    return -q.shape[2] % _CUDNN_LENGTH_MULTIPLE if torch.backends.cuda.cudnn_sdp_enabled() else 0


@contextmanager
def _cudnn_only_for_common_lengths(queries: int, keys: int) -> Iterator[None]:
    """Each decoded token, and nearly each padded batch, has a new shape. A compiled graph's shapes are fixed."""
    is_common = queries == keys and keys % _CUDNN_LENGTH_MULTIPLE == 0
    if torch.compiler.is_compiling() or is_common or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
