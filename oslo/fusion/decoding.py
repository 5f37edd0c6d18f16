"""Decodes one token through a whole block in two native calls, since on a CPU Python costs more than the arithmetic.

It applies only while every module of the block is the plain one that the family describes, with no hook. Otherwise the
block's own `forward` runs, over the same kernels.
"""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from oslo.compat import source
from oslo.compat.torch_private import Snapshot, weights_and_biases
from oslo.compat.transformers_private import attention_implementation
from oslo.families.description import Attention, Mlp
from oslo.fusion.attention import FusedAttention
from oslo.fusion.base import argument_names
from oslo.fusion.mlp import ACTIVATIONS, FusedMlp
from oslo.fusion.residual import FusedNorm
from oslo.kernels import native
from oslo.kernels.matmul import FEW_ROWS


class Decoder:
    def __init__(self, block: nn.Module, attention: Attention, mlp: Mlp) -> None:
        paths = [attention.norm, *(f"{attention.path}.{name}" for name in (*attention.input_layers, attention.out))]
        paths += [mlp.norm, *(f"{mlp.path}.{name}" for name in (mlp.gate, mlp.up, mlp.down) if name)]
        self.layers: list[Any] = [block.get_submodule(path) for path in paths if path]
        self.norms: list[Any] = [block.get_submodule(path) for path in (attention.norm, mlp.norm) if path]
        self.attention: Any = block.get_submodule(attention.path)
        self.argument_names, self.returns_tuple = argument_names(block), source.tuple_length(block) is not None
        self.snapshot = Snapshot(block)

        kinds = {type(layer) for layer in self.layers if layer not in self.norms}
        activation = (
            ACTIVATIONS.get(type(block.get_submodule(f"{mlp.path}.{mlp.activation}"))) if mlp.activation else None
        )
        self.is_possible = (
            attention.core is not None
            and source.is_available(block)
            and not mlp.is_packed
            and activation is not None
            and kinds in ({nn.Linear}, {Conv1D})
            and isinstance(self.attention, FusedAttention)
            and isinstance(block.get_submodule(mlp.path), FusedMlp)
            and all(isinstance(norm, FusedNorm) and type(norm) is type(self.norms[0]) for norm in self.norms)
            and not self.norms[0].formula.adds_one
        )
        if self.is_possible and attention.core:
            is_interleaved = bool(attention.core.rotary and attention.core.rotary.is_interleaved)
            flags = bool(mlp.gate), not mlp.norm, self.norms[0].formula.is_centered, kinds == {Conv1D}, is_interleaved
            self.shape = len(attention.input_layers), *flags, activation  # BlockStep::Shape in csrc/cpu/decode.h

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or None if this is not such a call."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not self.is_possible:
            return None
        given = dict(zip(self.argument_names, args, strict=False), **kwargs)
        x, mask, attention = given["hidden_states"], given.get("attention_mask"), self.attention
        if not (x.is_cpu and x.ndim == 3 and 0 < x.shape[0] <= FEW_ROWS and x.shape[1] == 1):
            return None
        if (
            torch.is_autocast_enabled("cpu")
            or given.get("output_attentions")
            or given.get("encoder_hidden_states") is not None
            or not self.snapshot.is_idle_and_unchanged(block)
            or attention_implementation(attention.config) not in ("sdpa", "eager")
            or not (mask is None or (mask.is_cpu and mask.stride(-1) == 1))
            or not native.supports("matmul", x)
            or (layers := weights_and_biases(self.layers)) is None
        ):
            return None

        core, first, last = attention.core, self.norms[0], self.norms[-1]
        width, (cos, sin) = getattr(attention, core.head_width), attention.tables(given) or (None, None)
        step = native.library("cpu").BlockStep(self.shape, x, layers, cos, sin, width)
        if not (heads := step.heads()):
            return None
        packed, y = x.new_empty((x.shape[0], heads, 1, width)), x.new_empty(x.shape)
        key_heads = attention.key_heads_among(heads)
        step.project(packed, key_heads, getattr(first, first.formula.eps))
        q, k, v = packed.split_with_sizes((heads - 2 * key_heads, key_heads, key_heads), 1)
        k, v = attention.with_cached(k, v, given, kwargs)
        band = (False, 0) if core.window is None else (True, core.window(attention))
        step.finish(q, k, v, mask, y, attention.score_scale(), *band, getattr(last, last.formula.eps))
        return (y, None) if self.returns_tuple else y
