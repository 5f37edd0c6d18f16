"""Runs an MLP, or a stack of experts, on a few tokens at a time, and again for each tile's backward pass.

Its intermediate activations, the largest of a block, then exist for one tile only. That costs one more forward pass.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oslo import call_context
from oslo.compat.mixins import add_mixin
from oslo.distributed.mesh import Mesh
from oslo.families.block import Block
from oslo.families.feed_forward import Experts, FeedForward


class Tiled(nn.Module):
    """Mixin for a module whose arguments and result are (..., tokens, features), and that treats each token alone."""

    tile_size: int
    mesh: Mesh
    is_stack: bool  # of experts

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Outside the module's hooks, so each tile passes through a tensor-parallel region of its own."""
        inputs = (*args, *kwargs.values())
        tiles = self._count_tiles(inputs[0].shape[:-1].numel())
        if tiles == 1:
            return super().__call__(*args, **kwargs)

        # Under sequence parallelism the ranks gather their tiles, as if those were all the tokens.
        ranks_with_tokens = 0 if call_context.current.split_tokens_in_block is None else self.mesh.tensor.size
        parts = [x.flatten(0, -2).tensor_split(tiles) for x in inputs]
        outputs = [
            checkpoint(self._tile, ranks_with_tokens, inputs[0].ndim, *tile, use_reentrant=False)
            for tile in zip(*parts, strict=True)
        ]
        return torch.cat(outputs).unflatten(0, inputs[0].shape[:-1])

    def _count_tiles(self, tokens: int) -> int:
        tiles = math.ceil(tokens / self.tile_size)
        if not self.is_stack or self.mesh.expert.size == 1:
            return max(tiles, 1)
        # Each tile is an exchange between the expert ranks, whose batches may differ in size.
        most = torch.tensor(tiles, device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, group=self.mesh.expert.group)
        return max(int(most), 1)

    def _tile(self, ranks_with_tokens: int, ndim: int, *tile: Tensor) -> Tensor:
        """Each of `tile` is (tokens, features). The module is given them in `ndim` dimensions, as it expects."""
        tokens = len(tile[0])
        gathered = torch.Size((1, tokens * ranks_with_tokens)) if ranks_with_tokens else None
        with call_context.using(split_tokens_in_block=gathered):
            output = super().__call__(*(x.view(*[1] * (ndim - 2), *x.shape) for x in tile))
        return output.flatten(0, -2)


def _tileable(blocks: Sequence[Block]) -> Iterator[tuple[nn.Module, bool]]:
    """Each stack of experts, and each MLP that is known to treat each token alone, with whether it is a stack."""
    for block in blocks:
        for body in (branch.body for branch in block.walk() if branch.body.count != 0):
            if isinstance(body, Experts) or (isinstance(body, FeedForward) and body.is_plain):
                yield block.module_of(body), isinstance(body, Experts)


def check_tiling(model: nn.Module, blocks: Sequence[Block]) -> None:
    if not any(_tileable(blocks)):
        raise ValueError(
            f"oslo finds no MLP in {type(model).__name__} that it knows to treat each token alone. "
            "Leave mlp_tile_size out."
        )


def tile_mlps(blocks: Sequence[Block], tile_size: int, mesh: Mesh) -> None:
    """Changes the model in place. `tile_size` is the most tokens in a tile."""
    for module, is_stack in _tileable(blocks):
        add_mixin(module, Tiled, tile_size=tile_size, mesh=mesh, is_stack=is_stack)
