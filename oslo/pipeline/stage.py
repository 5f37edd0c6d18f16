"""The pipeline pass: keeps one stage of a model and puts stubs in place of the rest."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import records
from oslo.families.description import Family
from oslo.pipeline.balance import balance
from oslo.pipeline.stubs import BlockStub, Boundary, layer_stub


@dataclass
class Stage:
    mesh: Mesh
    boundary: Boundary
    blocks: nn.ModuleList
    tied_layer: nn.Module | None  # this stage's layer whose weight the other end of the pipeline holds too
    loop: weakref.ref[Generator[Any, None, None]] | None = None  # of the last training call
    is_abandoned: bool = False  # the caller left that loop before its end

    @property
    def is_first(self) -> bool:
        return self.mesh.is_pipeline_first_stage()

    @property
    def is_last(self) -> bool:
        return self.mesh.is_pipeline_last_stage()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of everything that travels between stages, losses aside."""
        return next(self.blocks.parameters()).dtype

    def empty(self, like: Tensor) -> Tensor:
        """A buffer to receive into."""
        return torch.empty(like.shape, dtype=self.dtype, device=self.mesh.device)

    @contextmanager
    def connected(self, enter: Callable[[Tensor], Tensor], leave: Callable[[Tensor], None]) -> Iterator[None]:
        """While this lasts, the model's `forward` computes this stage."""
        self.boundary.enter, self.boundary.leave, self.boundary.dtype = enter, leave, self.dtype
        try:
            yield
        finally:
            self.boundary.enter = self.boundary.leave = None


def keep_stage(model: PreTrainedModel, family: Family, mesh: Mesh, split: Sequence[int] | None) -> Stage:
    blocks, boundary = family.block_list(model), Boundary()
    first, last = _ends(model, family)
    counts = split or balanced_split(model, family, mesh.pipeline.size)
    start = sum(counts[: mesh.pipeline.rank])
    owned = range(start, start + counts[mesh.pipeline.rank])
    for index in range(len(blocks)):
        if index not in owned:
            blocks[index] = BlockStub(boundary, index, owned, family.block_returns_tuple).train(model.training)

    embedding, head = first[0], model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    mine = first if mesh.is_pipeline_first_stage() else last if mesh.is_pipeline_last_stage() else []
    tied_layer = next((layer for layer in (embedding, head) if is_tied and layer in mine), None)
    if tied_layer is not None and tied_layer is head:
        for layer in (embedding, head):
            records(layer)["weight"] = replace(records(layer)["weight"], stage_copy=True)

    for path, layer in list(model.named_modules()):
        if layer in first + last and layer not in mine:
            stub = layer_stub(layer, boundary).train(model.training)
            if tied_layer is not None and layer in (embedding, head):
                # Under both of its names on both stages, so that code which freezes or groups it by name treats
                # the two copies alike.
                stub.weight, records(stub)["weight"] = layer.weight, records(layer)["weight"]
            model.set_submodule(path, stub)
    return Stage(mesh, boundary, blocks, tied_layer)


def _ends(model: PreTrainedModel, family: Family) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers with parameters that come before the blocks, and after them."""
    first = [model.base_model.get_submodule(path) for path in family.embeddings]
    others = {*family.block_list(model).modules(), *first}
    return first, [module for module in model.modules() if list(module.parameters(False)) and module not in others]


def balanced_split(model: PreTrainedModel, family: Family, stages: int) -> list[int]:
    blocks = family.block_list(model)
    return balance(len(blocks), stages, _size(_ends(model, family)[1]) / _size([blocks[0]]))


def _size(modules: list[nn.Module]) -> int:
    """The parameter count, which a layer's arithmetic is in proportion to."""
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
