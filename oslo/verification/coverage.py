"""How much of a model `fuse()` covers."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from oslo.families import anatomy_of, tiny
from oslo.families.assumptions import argument_names
from oslo.families.block import Block
from oslo.mixers import blocks_of

WHOLE = "whole blocks"


class Coverage(NamedTuple):
    """Counts of a model's blocks. In those that are not whole, norms, linear layers and activations are still fused."""

    blocks: int
    whole: int  # that run by their formula, residual adds included
    obstacle: str | None  # why the first of the others does not

    @property
    def is_whole(self) -> bool:
        return 0 < self.whole == self.blocks

    def __str__(self) -> str:
        """A few words for a table."""
        if self.is_whole:
            return WHOLE
        return "some whole blocks" if self.whole else "by layers"


def coverage(tiny_model: PreTrainedModel) -> Coverage:
    """Runs one batch through a small model that is not sharded, to see which of its blocks follow a formula."""
    blocks = {block.module: block for block in blocks_of(anatomy_of(tiny_model))}
    obstacles = {module: block.obstacle for module, block in blocks.items()}

    def note_arguments(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(argument_names(block), args, strict=False), **kwargs)
        obstacles[block] = obstacles[block] or _unknown_argument(blocks[block], arguments)

    hooks = [block.register_forward_pre_hook(note_arguments, with_kwargs=True) for block in blocks]
    try:
        with tiny.undisturbed(), torch.no_grad():
            tiny_model(**tiny.labelled_batch(tiny_model))
    finally:
        for hook in hooks:
            hook.remove()
    reasons = [reason for reason in obstacles.values() if reason is not None]
    return Coverage(len(blocks), len(blocks) - len(reasons), next(iter(reasons), None))


def _unknown_argument(block: Block, arguments: dict[str, Any]) -> str | None:
    formulas = [*(branch.derived for branch in block.branches), block.whole]
    names = [name for derived in formulas if derived is not None for name in derived.unknown_arguments]
    given = [name for name in names if arguments.get(name) is not None]
    return f"it is given {given[0]}" if given else None
