"""The one entry to attention.

    mixers/attention/fused.py   a fused attention module                 -+->  attend  ->  a backend
    attention_interface.py      transformers' own `forward`, in a module -+
                                that is fused or split by head

Only the native step in oslo/decoding passes it by, for new tokens over a cache.

What must happen around every attention belongs in `attend`, and is then written once: an all-to-all that trades
tokens for heads (Ulysses), or the choice of a variable-length or paged kernel.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.torch_private import LazyTensor
from oslo.kernels.attention import attention
from oslo.kernels.attention_mask import AttentionMask, CausalMask
from oslo.kernels.attention_weights import attention_with_weights

AttentionResult = tuple[Tensor, Tensor | None]  # the output, and the weights if the backend has them
AttentionFunction = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionMask, float, float], AttentionResult]


class SplitRowsMask(LazyTensor):
    """A mask that only holds a rule, for a block that is not given all the keys, or chooses among them."""

    def over_whole_rows(self, backend: AttentionFunction) -> AttentionFunction:
        """The backend for this rank's queries, over the keys on all the ranks or in the cache."""
        raise NotImplementedError


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float,
    dropout_p: float,
    backend: AttentionFunction,
    causal_if_unmasked: bool = False,
) -> AttentionResult:
    """`dropout(softmax(q @ k.T * scale + mask), dropout_p) @ v`, over the heads that this rank holds.

    Args:
        module: the attention module that is running.
        q: (batch, heads, queries, head_dim), after RoPE.
        k: (batch, kv_heads, keys, head_dim), after RoPE, and with the cache's keys in front.
        v: (batch, kv_heads, keys, head_dim), likewise.
        mask: the keys that each query sees. Its tensor may be a `CausalMask` or a `SplitRowsMask`.
        scale: the factor of the scores.
        dropout_p: the dropout probability of the weights; 0 outside training.
        backend: computes the result from the arguments above.
        causal_if_unmasked: transformers' rule for SDPA, by which a causal module with no mask tensor is causal from
            the first key on.

    Returns:
        The output, (batch, queries, heads, head_dim); and the weights, (batch, heads, queries, keys), or None.
    """
    if isinstance(mask.tensor, SplitRowsMask):
        return mask.tensor.over_whole_rows(backend)(module, q, k, v, mask, scale, dropout_p)
    if isinstance(mask.tensor, CausalMask):
        mask = _from_rule(mask.tensor, mask, backend, causal_if_unmasked)
    if causal_if_unmasked and not mask.is_causal and mask.tensor is None and q.shape[2] > 1:
        mask = mask._replace(is_causal=True)
        queries = q.shape[2]
        if k.shape[2] > queries:  # a static cache, whose later slots are still empty
            k, v = k[:, :, :queries], v[:, :, :queries]
    return backend(module, q, k, v, mask, scale, dropout_p)


def _from_rule(
    rule: CausalMask, mask: AttentionMask, backend: AttentionFunction, causal_if_unmasked: bool
) -> AttentionMask:
    """Replaces a mask's `CausalMask` by what the backend takes. Only the fused one takes windows and documents."""
    has_padding = rule.documents is not None and rule.documents.is_padding is not None
    # Padding on the left gets zeros. Under an additive mask it gets the mean of all values, unless a sink takes it all.
    if backend is fused_backend and not (has_padding and rule.is_floating_point() and mask.sinks is None):
        windows = [window for window in (mask.window, rule.window) if window]
        return mask._replace(tensor=None, is_causal=True, window=min(windows, default=0), documents=rule.documents)
    return mask._replace(tensor=None if rule.is_plain and causal_if_unmasked else rule.value())


def fused_backend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
) -> AttentionResult:
    """The kernel that stores no score matrix, and so gives no weights."""
    width = v.shape[-1]
    if width == k.shape[-1]:
        return attention(q, k, v, scale, mask, dropout_p), None
    # The kernels take one width, and latent attention has two. Zeros add nothing to a score.
    widest = max(width, k.shape[-1])
    q, k, v = (x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (q, k, v))
    return attention(q, k, v, scale, mask, dropout_p)[..., :width], None


def weights_backend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
) -> AttentionResult:
    """Builds the weights with the softmax kernel, and returns them too."""
    return attention_with_weights(q, k, v, scale, mask, dropout_p)
