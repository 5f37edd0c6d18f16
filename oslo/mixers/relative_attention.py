"""Transformer-XL's relative attention, as in XLNet. It has parameters in place of layers, and adds its own residual.

heads_output = rel_attn_core(h @ q, h @ k, h @ v, positions @ r)    head by head, for one stream or two
output = post_attention(h, heads_output)                            norm(h + dropout(heads_output @ o))
"""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.distributed import random
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import scale_gradient, sum_gradients, sum_parts
from oslo.distributed.shard import Partition, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Mismatch
from oslo.families.block import Mixer, Share, State


@dataclass(frozen=True, kw_only=True)
class RelativeAttention(Mixer):
    """Each of its own parameters is (..., heads, head_dim)."""

    unit = "attention heads"
    state = State.BY_TOKEN

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        if not hasattr(module, "rel_attn_core") or not hasattr(module, "post_attention"):
            return None
        shapes = {parameter.shape[-2:] for parameter in module.parameters(recurse=False)}
        if [len(shape) for shape in shapes] != [2]:
            return None
        heads, head_dim = shapes.pop()
        return cls(path=path, count=heads, flops_per_key=6 * heads * head_dim)  # two kinds of score, and the values

    def derive(self, holder: nn.Module) -> NoReturn:
        raise Mismatch("relative attention has no formula")

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        heads = split_evenly(self.count or 0, axis.size)[axis.rank]
        add_mixin(module, RelativeHeads, tensor_axis=axis, n_head=len(heads))
        tensors = {name: Partition(one.ndim - 2, (heads,)) for name, one in module.named_parameters(recurse=False)}
        return Share({}, range(0), inside=(), tensors=tensors)


class RelativeHeads(nn.Module):
    """Mixin for relative attention that computes this rank's heads. It has Megatron's f and g itself."""

    name_prefix = ""  # the module keeps the name of its class
    tensor_axis: Axis
    o: nn.Parameter
    dropout: nn.Dropout
    layer_norm: nn.LayerNorm

    def forward(self, h: Tensor, g: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        """The content stream and the query stream, each (length, batch, hidden_size)."""
        streams = [x if x is None else sum_gradients(x, self.tensor_axis) for x in (h, g)]
        return super().forward(*streams, *args, **kwargs)

    def rel_attn_core(self, queries: Tensor, *args: Any, **kwargs: Any) -> Any:
        compute = super().rel_attn_core  # type: ignore[misc]
        if not self.training:
            return compute(queries, *args, **kwargs)
        # Heads need dropout masks of their own, and the ranks must go on drawing the same ones afterwards.
        with random.seeded(random.derive_seed(random.draw_seed(), self.tensor_axis.rank), queries.device):
            return compute(queries, *args, **kwargs)

    def post_attention(self, h: Tensor, heads_output: Tensor, residual: bool = True) -> Tensor:
        """heads_output: (length, batch, this rank's heads, head_dim) -> (length, batch, hidden_size)."""
        axis = self.tensor_axis
        y = self.dropout(sum_parts(torch.einsum("lbnd,hnd->lbh", heads_output, self.o), axis))
        if residual:
            y = y + scale_gradient(h, 1 / axis.size)  # every rank has its whole gradient, and f adds those up
        return self.layer_norm(y)
