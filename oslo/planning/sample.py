"""A model in which one block of each kind stands for the others."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from oslo.compat import source
from oslo.compat.mixins import with_mixin
from oslo.parallel.pipeline.stubs import Boundary, Stub
from oslo.planning.simulation import META


class SkippedBlock(Stub):
    """Returns the hidden states that it is given. It has no parameters, and shows the block's other attributes."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__(Boundary(META), block)
        self.tuple_length = source.tuple_length(block)
        self.look_up: Callable[[str], Any] = lambda name: getattr(block, name)  # a function, which no copy follows

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "look_up" not in vars(self):
            return super().__getattr__(name)
        return self.look_up(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = (*args, *kwargs.values())[0]
        return x if self.tuple_length is None else (x, *[None] * (self.tuple_length - 1))


def representatives(blocks: nn.ModuleList) -> list[int]:
    """For each block, the index of the first of its kind. The very first is a kind of its own."""
    kinds = [(not index, _kind(block)) for index, block in enumerate(blocks)]
    return [kinds.index(kind) for kind in kinds]


def _kind(block: nn.Module) -> Hashable:
    """Its shapes and its switches, such as whether it has a window, or leaves its keys for later blocks."""
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    switches = [
        (path, name, value)
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str) and not name.startswith("_")
    ]
    return type(block), *shapes, *switches


def without_blocks(whole: nn.Module, skipped: list[nn.Module], in_tower: list[nn.Module]) -> Any:
    """A copy of a model on the meta device, with stand-ins for those blocks."""
    stand_ins = {id(block): SkippedBlock(block) for block in (*skipped, *in_tower)}
    for block in in_tower:  # transformers records a tower's hidden states by its blocks' class
        stand_ins[id(block)].__class__ = with_mixin(SkippedBlock, type(block))
    return copy.deepcopy(whole, stand_ins)
