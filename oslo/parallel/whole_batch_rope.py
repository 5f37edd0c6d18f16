"""Gives every micro-batch, and every context rank's part of a row, the RoPE frequencies of the whole batch.

LongRoPE and dynamic NTK scaling choose their frequencies by the largest position that they are given, which a
part of the batch may not have.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from oslo import call_context
from oslo.compat.mixins import add_mixin


class WholeBatchRope(nn.Module):
    """Mixin for a RoPE module: appends the batch's largest position to each row, and drops it from the tables."""

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        largest = call_context.current.largest_position
        if largest is None:
            return super().forward(x, position_ids, *args, **kwargs)
        length = position_ids.shape[-1]
        extended = torch.cat([position_ids, largest.expand(*position_ids.shape[:-1], 1)], dim=-1)
        tables = super().forward(x, extended, *args, **kwargs)

        def trimmed(table: Tensor) -> Tensor:
            """(..., length + 1, head_dim) -> (..., length, head_dim)."""
            if table.shape[-2] != length + 1:
                raise ValueError(f"oslo cannot find the positions in a RoPE table of the shape {tuple(table.shape)}.")
            return table[..., :length, :].contiguous()

        return trimmed(tables) if isinstance(tables, Tensor) else tuple(map(trimmed, tables))


def install_whole_batch_rope(model: nn.Module) -> None:
    """Adds `WholeBatchRope` to each RoPE module that scales its frequencies."""
    for module in model.modules():
        rope_type = vars(module).get("rope_type", "default")
        rope_types = set(rope_type.values()) if isinstance(rope_type, dict) else {rope_type}
        if rope_types == {"default"}:
            continue
        arguments = list(inspect.signature(module.forward).parameters)
        if len(arguments) > 1 and arguments[1] == "position_ids":
            add_mixin(module, WholeBatchRope)
