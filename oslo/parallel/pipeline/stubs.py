"""Stand-ins for the modules that other stages own.

transformers' `forward` runs from start to end on every stage, so that it builds masks, positions, the cache and its
output object as usual. The stubs give it tensors of the right shape for almost nothing.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from oslo.call_context import StageCall, current
from oslo.compat import source
from oslo.compat.linear import is_linear, matrix
from oslo.compat.mixins import add_mixin
from oslo.distributed.shard import records
from oslo.kernels.arguments import autocast_dtype


@dataclass
class Boundary:
    """What the stubs of one model share."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # the model's at its last call. It may have been cast since the stubs were made
    has_lent_zeros: bool = False  # an embedding's stub has been called outside a call of the model
    standing_call: StageCall | None = None  # what the stubs follow outside any

    @classmethod
    def passing_through(cls, device: torch.device) -> Self:
        """For stubs that only skip their blocks, in a model that has no stages."""
        return cls(device, standing_call=StageCall(None, enter=lambda x, _: x, leave=lambda *_: None))

    @property
    def call(self) -> StageCall | None:
        """This thread's pass through the model, if it is in one."""
        call = current.stage_call
        return call if call is not None and call.boundary is self else self.standing_call

    @property
    def computed(self) -> Container[int]:
        """The blocks that the present pass runs."""
        return () if self.call is None else self.call.computed


class RemoteModule(nn.Module):
    """During a call, shows zeros that take no memory in place of parameters that another stage holds."""

    boundary: Boundary
    absent: dict[str, torch.Size]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in vars(self).get("absent", ()) or self.boundary.call is None:
                raise
        return torch.zeros((), dtype=self.boundary.dtype, device=self.boundary.device).expand(self.absent[name])


def make_remote(module: nn.Module, names: list[str], boundary: Boundary) -> None:
    """Drops the named parameters of a module that no stub imitates. Its own `forward` then runs on zeros."""
    absent = {name: module.get_parameter(name).shape for name in names}
    for name in names:
        delattr(module, name)
        del records(module)[name]
    add_mixin(module, RemoteModule, boundary=boundary, absent=absent)


class Stub(RemoteModule):
    """Replaces a layer that keeps the shape of its input. It copies the layer's plain settings, such as its sizes."""

    def __init__(self, boundary: Boundary, original: nn.Module) -> None:
        super().__init__()
        for name, value in (*vars(type(original)).items(), *vars(original).items()):
            if isinstance(value, int | float | str | None) and not name.startswith("_"):
                vars(self)[name] = value
        self.boundary = boundary
        self.absent = {name: parameter.shape for name, parameter in original.named_parameters(recurse=False)}

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x


class EmbeddingStub(Stub):
    """Replaces an embedding: ids of shape (...) -> zeros of shape (..., embedding_dim)."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        num_embeddings, embedding_dim = self.absent["weight"]
        if self.boundary.call is None:
            self.boundary.has_lent_zeros = True
        # A real lookup, so that an index out of range fails here too and not on the first stage alone.
        found = F.embedding(x, x.new_zeros(1, 1, dtype=self.boundary.dtype).expand(num_embeddings, 1))
        return found.new_zeros(*x.shape, embedding_dim)  # not a view, as some models scale it in place


class LinearStub(Stub):
    """Replaces a linear layer: (..., in_features) -> zeros of shape (..., out_features), which take no memory."""

    def __init__(self, boundary: Boundary, original: nn.Module) -> None:
        super().__init__(boundary, original)
        self._out_features = len(matrix(original))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x.new_zeros((), dtype=autocast_dtype(x) or x.dtype).expand(*x.shape[:-1], self._out_features)


def layer_stub(layer: nn.Module, boundary: Boundary, takes_tokens: bool) -> Stub | None:
    """The stub for an embedding, a linear layer or a norm outside the blocks. None for any other module."""
    if list(layer.children()):
        return None
    if type(layer) is nn.Embedding or takes_tokens:
        return EmbeddingStub(boundary, layer)
    if is_linear(layer):
        return LinearStub(boundary, layer)
    return Stub(boundary, layer) if "Norm" in type(layer).__name__ else None


class BlockStub(Stub):
    """Replaces a block. Just after this stage's blocks it sends the hidden states on, and just before it receives."""

    def __init__(self, boundary: Boundary, original: nn.Module, index: int) -> None:
        super().__init__(boundary, original)
        self.index = index
        self.tuple_length = source.tuple_length(original)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        x = arguments[0]  # the hidden states: (batch, length, hidden_size)
        call = self.boundary.call
        if call is None:
            raise RuntimeError("This rank holds one stage of the model. Call the model itself, not a part of it.")
        call.elements = x.numel()
        for value in arguments:
            if isinstance(value, Cache):
                self._count_tokens(value, x)
        if self.index - 1 in call.computed:
            call.leave(x, self.index)
            call.crossed.add(self.index)
            x = x.detach()
        if self.index + 1 in call.computed:
            x = call.enter(x, self.index)
            call.crossed.add(self.index + 1)
        if self.tuple_length is None:
            return x
        other_outputs = [None] * (self.tuple_length - 1)
        return (x, *other_outputs)

    def _count_tokens(self, cache: Cache, x: Tensor) -> None:
        """Grows this block's cache layer by `x`'s tokens, since masks and positions may be sized from its length."""
        cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        layer = cache.layers[self.index] if self.index < len(cache.layers) else None
        filler = x.new_zeros(len(x), 1, x.shape[1], 1)  # (batch, one head, length, a head_dim of 1)
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            for state in range(layer.number_of_states):
                cache.update_conv_state(filler[..., 0], self.index, state, conv_kernel_size=1)
        if isinstance(layer, CacheLayerMixin) or (layer is None and cache.layer_class_to_replicate):
            cache.update(filler, filler, self.index)
