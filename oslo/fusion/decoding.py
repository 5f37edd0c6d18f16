"""Decodes one token through a whole block in two native calls, since on a CPU Python costs more than the arithmetic.

It applies only while every module of the block is the plain one that the family describes, with no hook. Otherwise the
block's own `forward` runs, over the same kernels. csrc/cpu/decode.h has the native side, `BlockStep`.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat import source
from oslo.compat.torch_private import Snapshot, weights_and_biases
from oslo.compat.transformers_private import attention_implementation
from oslo.families.description import Attention, Mlp
from oslo.fusion.attention import Arguments, FusedAttention
from oslo.fusion.base import argument_names
from oslo.fusion.mlp import ACTIVATIONS, FusedMlp
from oslo.fusion.norm import FusedNorm
from oslo.kernels import attention_entry, native
from oslo.kernels.activation import Activation
from oslo.kernels.attention_entry import AttentionResult
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.matmul import MAX_MATVEC_ROWS
from oslo.kernels.paged_attention import paged_attention


class _BlockShape(NamedTuple):
    """`BlockStep::Shape`, field for field."""

    qkv_layers: int  # one that is packed, or three
    is_gated: bool
    is_parallel: bool  # attention and the MLP read the same norm, as in GPT-J
    is_centered: bool  # LayerNorm, and not RMSNorm
    is_transposed: bool  # the layers are Conv1D
    is_interleaved: bool  # RoPE's pairs
    activation: Activation


class BlockDecoder:
    """What is known in advance about one block, so that each token only has to check that nothing has changed."""

    def __init__(self, block: nn.Module, attention: Attention, mlp: Mlp) -> None:
        attention_paths = [f"{attention.path}.{name}" for name in (*attention.input_layers, attention.out)]
        mlp_paths = [f"{mlp.path}.{name}" for name in (*mlp.columns, mlp.down)]
        paths = [attention.norm, *attention_paths, mlp.norm, *mlp_paths]  # the order that `BlockStep` takes
        self._layers = [block.get_submodule(path) for path in paths if path]
        norms = [block.get_submodule(path) for path in (attention.norm, mlp.norm) if path]
        linear_classes = {type(layer) for layer in self._layers if layer not in norms}

        self._shape = _block_shape(block, attention, mlp, norms, linear_classes)  # None rules the native step out
        self._attention = cast(FusedAttention, block.get_submodule(attention.path))
        self._attention_norm = cast(FusedNorm, norms[0])
        self._mlp_norm = cast(FusedNorm, norms[-1])
        self._argument_names = argument_names(block)
        self._returns_tuple = source.tuple_length(block) is not None
        self._snapshot = Snapshot(block)

    def try_decode(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: Arguments
    ) -> Tensor | tuple[Tensor, None] | None:
        """What `block.forward(*args, **kwargs)` returns, or None if the native step does not cover this call."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or self._shape is None:
            return None
        arguments = dict(zip(self._argument_names, args, strict=False), **kwargs)
        if not self._covers(block, arguments):
            return None
        parameters = weights_and_biases(self._layers)
        if parameters is None:
            return None

        x = arguments["hidden_states"]  # (batch, 1, hidden_size)
        attention = self._attention
        head_dim = getattr(attention, attention.core.head_width)
        cos, sin = attention.rope_tables(arguments)
        step = native.required_library("cpu").BlockStep(self._shape, x, parameters, cos, sin, head_dim)
        qkv_heads = step.heads()
        if not qkv_heads:  # some tensor's shape, stride or dtype does not fit
            return None

        # The first call: the norm, the product for queries, keys and values, and RoPE.
        kv_heads = attention.count_kv_heads(qkv_heads)
        qkv = x.new_empty((x.shape[0], qkv_heads, 1, head_dim))
        step.project(qkv, kv_heads, getattr(self._attention_norm, self._attention_norm.formula.eps))
        q, k, v = qkv.split_with_sizes((qkv_heads - 2 * kv_heads, kv_heads, kv_heads), 1)
        pages = attention.cache_pages(q, k, v, arguments)
        if pages is None:
            k, v = attention.update_cache(k, v, arguments, kwargs)

        # The second call: attention, its output layer, the residual adds and the MLP.
        def finish_block(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
        ) -> AttentionResult:
            y = x.new_empty(x.shape)
            eps = getattr(self._mlp_norm, self._mlp_norm.formula.eps)
            if pages is None:
                step.finish(q, k, v, mask.tensor, y, scale, mask.is_causal, mask.window, eps)
            else:
                step.finish_after_attention(paged_attention(q, k, v, pages, scale, mask).flatten(1), y, eps)
            return y, None

        mask = attention.attention_mask(arguments)
        y, _ = attention_entry.attend(attention, q, k, v, mask, attention.score_scale(), 0.0, finish_block)
        return (y, None) if self._returns_tuple else y

    def _covers(self, block: nn.Module, arguments: Arguments) -> bool:
        """Whether this is one token in each of a few rows on the CPU, with nothing that the step would pass by."""
        x = arguments["hidden_states"]
        if not (x.is_cpu and x.ndim == 3 and 0 < x.shape[0] <= MAX_MATVEC_ROWS and x.shape[1] == 1):
            return False
        mask = arguments.get("attention_mask")
        return (
            not torch.is_autocast_enabled("cpu")
            and not arguments.get("output_attentions")
            and arguments.get("encoder_hidden_states") is None
            and self._snapshot.is_idle_and_unchanged(block)
            and attention_implementation(self._attention.config) in ("sdpa", "eager")
            and (mask is None or (mask.is_cpu and mask.stride(-1) == 1))
            and native.supports("matmul", x)
        )


def _block_shape(
    block: nn.Module, attention: Attention, mlp: Mlp, norms: list[nn.Module], linear_classes: set[type[nn.Module]]
) -> _BlockShape | None:
    """The block as the native step sees it, or None if the step cannot compute it."""
    if attention.core is None or not mlp.activation or mlp.is_packed or not source.is_available(block):
        return None
    if not isinstance(block.get_submodule(attention.path), FusedAttention):
        return None
    if not isinstance(block.get_submodule(mlp.path), FusedMlp):
        return None
    if linear_classes not in ({nn.Linear}, {Conv1D}):  # sharded and adapted layers have classes of their own
        return None
    norm = norms[0]
    if not isinstance(norm, FusedNorm) or norm.formula.adds_one or type(norms[-1]) is not type(norm):
        return None
    activation = ACTIVATIONS.get(type(block.get_submodule(f"{mlp.path}.{mlp.activation}")))
    if activation is None:
        return None

    rotary = attention.core.rotary
    return _BlockShape(
        qkv_layers=len(attention.input_layers),
        is_gated=bool(mlp.gate),
        is_parallel=not mlp.norm,
        is_centered=norm.formula.is_centered,
        is_transposed=linear_classes == {Conv1D},
        is_interleaved=rotary is not None and rotary.is_interleaved,
        activation=activation,
    )
