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
from oslo.parallel.pipeline.handover import Handover, cross_skipped_cuts
from oslo.parallel.pipeline.sharing import StackSharing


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
    """Replaces a linear layer: (..., in_features) -> zeros of shape (..., out_features).

    After the blocks, where they may be logits, they take no memory. Before them, a model may add to them in place.
    """

    def __init__(self, boundary: Boundary, original: nn.Module, is_after_blocks: bool) -> None:
        super().__init__(boundary, original)
        self._out_features = len(matrix(original))
        self._is_after_blocks = is_after_blocks

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        zeros = x.new_zeros((), dtype=autocast_dtype(x) or x.dtype).expand(*x.shape[:-1], self._out_features)
        return zeros if self._is_after_blocks else zeros.contiguous()


def layer_stub(layer: nn.Module, boundary: Boundary, takes_tokens: bool, is_after_blocks: bool) -> Stub | None:
    """The stub for an embedding, a linear layer or a norm outside the blocks. None for any other module."""
    if list(layer.children()):
        return None
    if type(layer) is nn.Embedding or takes_tokens:
        return EmbeddingStub(boundary, layer)
    if is_linear(layer):
        return LinearStub(boundary, layer, is_after_blocks)
    return Stub(boundary, layer) if "Norm" in type(layer).__name__ else None


class BlockStub(Stub):
    """Replaces a block. Just after this stage's blocks it sends the hidden states on, and just before it receives.

    Args:
        index: of the block among all the model's.
        offset: how many blocks the stacks before its own have.
        handover: None if the blocks share nothing.
        shadow: has the block's other attributes and children, for a model's `forward` that reads or sets them.
    """

    def __init__(
        self,
        boundary: Boundary,
        original: nn.Module,
        index: int,
        offset: int = 0,
        handover: Handover | None = None,
        shadow: nn.Module | None = None,
    ) -> None:
        super().__init__(boundary, original)
        self.index = index
        self.tuple_length = source.tuple_length(original)
        self.handover = handover
        self._sharing = StackSharing() if handover is None else handover.sharing
        self._is_first_of_stack = index == offset
        self._cache_layers = _cache_layers(original) or [index - offset]
        vars(self)["_shadow"] = shadow  # which is no child

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if vars(self).get("_shadow") is None or name.startswith("__") or self.boundary.call is None:
                raise
        return getattr(self._shadow, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        x = values[0]  # the hidden states: (batch, length, hidden_size)
        call = self.boundary.call
        if call is None:
            raise RuntimeError("This rank holds one stage of the model. Call the model itself, not a part of it.")
        if call.boundary is not None and self.index <= call.last_stub:
            raise ValueError(f"The model's forward came back to block {self.index}. With stages, each runs only once.")
        call.last_stub = self.index
        call.elements = x.numel()
        for value in values:
            if isinstance(value, Cache):
                self._count_tokens(value, x)
        handover = self.handover
        arguments = {} if handover is None else handover.by_name(args, kwargs)
        ends_stack = handover is not None and handover.ends_stack

        if self._sharing.skips_blocks:
            x = cross_skipped_cuts(call, x, self.index - 1)
        if self.index - 1 in call.computed and not self._is_first_of_stack:
            if handover is not None:
                handover.collect(call, arguments)
            call.cross_out(x, self.index)
            x = x.detach()
        if self.index + 1 in call.computed:
            x = call.cross_in(x, self.index + 1)
            if ends_stack:
                call.shared = {}
        elif ends_stack:
            x = torch.zeros_like(x)  # a later chunk fills it, so it must not be the caller's own input
        if self.tuple_length is None:
            return x
        return (x, *(arguments.get(self._sharing.echoes.get(slot, "")) for slot in range(1, self.tuple_length)))

    def _count_tokens(self, cache: Cache, x: Tensor) -> None:
        """Grows this block's cache layers by `x`'s tokens, since masks and positions may be sized from their length."""
        cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        sharing = self._sharing
        rows, length = x.shape[sharing.token_dim - 1 : sharing.token_dim + 1]
        filler = x.new_zeros(rows, 1, length // sharing.streams, 1)  # one head, and a head_dim of 1
        for index in self._cache_layers:
            layer = cache.layers[index] if index < len(cache.layers) else None
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                for state in range(layer.number_of_states):
                    cache.update_conv_state(filler[..., 0], index, state, conv_kernel_size=1)
            if isinstance(layer, CacheLayerMixin) or (layer is None and cache.layer_class_to_replicate):
                cache.update(filler, filler, index)


def _cache_layers(block: nn.Module) -> list[int]:
    """Those of a block whose parts name several, as one with two attentions does. Otherwise none."""
    parts = (module for module in block.modules() if module is not block)
    named = {index for part in parts if isinstance(index := vars(part).get("layer_idx"), int)}
    return sorted(named) if len(named) > 1 else []


class ReceivingBlock(nn.Module):
    """Mixin for a stage's own blocks. It goes in front of any that splits the tokens."""

    name_prefix = ""  # the module keeps the name of its class
    handover: Handover
    boundary: Boundary
    index_in_stages: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.boundary.call
        if call is None:
            return super().__call__(*args, **kwargs)
        if self.handover.sharing.skips_blocks:
            cross_skipped_cuts(call, (*args, *kwargs.values())[0], self.index_in_stages)
        if call.shared:
            arguments = self.handover.restored(call, self.handover.by_name(args, kwargs))
            args = (*(arguments[name] for name in self.handover.names[: len(args)]), *args[len(self.handover.names) :])
            kwargs = {name: arguments[name] for name in kwargs}
        result = super().__call__(*args, **kwargs)
        if not self.handover.ends_stack:
            return result
        call.shared = {}
        following = self.index_in_stages + 1
        if following in call.computed:
            return result
        is_tuple = isinstance(result, tuple)
        hidden = result[0] if is_tuple else result
        call.cross_out(hidden, following)
        hidden = torch.zeros_like(hidden)  # a placeholder from here on, which a later chunk may fill
        return (hidden, *result[1:]) if is_tuple else hidden
