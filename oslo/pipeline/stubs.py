"""Stand-ins for the modules that other stages own.

transformers' `forward` runs from start to end on every stage, so that it builds masks, positions, the cache and its
output object as usual. The stubs give it tensors of the right shape for almost nothing.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from oslo.modules.linear import is_linear, matrix


@dataclass
class Boundary:
    """What happens to the hidden states where a stage's own blocks begin and end. Set for the length of a call."""

    # Both also get the index of the block on the other side.
    enter: Callable[[Tensor, int], Tensor] | None = None  # given a placeholder, returns that block's output
    leave: Callable[[Tensor, int], None] | None = None  # given that block's input
    computed: Container[int] = ()  # the blocks that this call runs
    dtype: torch.dtype = torch.float32  # the model's, which may have been cast since the stubs were made


class Stub(nn.Module):
    """For a layer that keeps the shape of its input."""

    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary = boundary

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x


class EmbeddingStub(Stub):
    def __init__(self, boundary: Boundary, rows: int, width: int) -> None:
        super().__init__(boundary)
        self.rows, self.width = rows, width

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A real lookup, so that an index out of range fails here too and not on the first stage alone.
        table = x.new_zeros(1, 1, dtype=self.boundary.dtype).expand(self.rows, 1)
        return F.embedding(x, table).expand(*x.shape, self.width)


class LinearStub(Stub):
    def __init__(self, boundary: Boundary, width: int) -> None:
        super().__init__(boundary)
        self.width = width

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return x.new_zeros((), dtype=dtype).expand(*x.shape[:-1], self.width)


def layer_stub(layer: nn.Module, boundary: Boundary) -> Stub:
    if isinstance(layer, nn.Embedding):
        return EmbeddingStub(boundary, layer.num_embeddings, layer.embedding_dim)
    return LinearStub(boundary, len(matrix(layer))) if is_linear(layer) else Stub(boundary)


class BlockStub(Stub):
    def __init__(self, boundary: Boundary, index: int, returns_tuple: bool) -> None:
        super().__init__(boundary)
        self.index, self.returns_tuple = index, returns_tuple

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        enter, leave = self.boundary.enter, self.boundary.leave
        if enter is None or leave is None:
            raise RuntimeError("This rank holds one stage of the model. Call the model itself, not a part of it.")
        for value in (*args, *kwargs.values()):
            if isinstance(value, Cache):
                # Masks and positions are sized from cache layers that this stage may not own.
                filler = x.new_zeros(len(x), 1, x.shape[1], 1)
                value.update(filler, filler, self.index)
        if self.index - 1 in self.boundary.computed:
            leave(x, self.index)
            x = x.detach()
        if self.index + 1 in self.boundary.computed:
            x = enter(x, self.index)
        return (x, None) if self.returns_tuple else x
