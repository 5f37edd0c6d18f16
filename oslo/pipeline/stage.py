"""The pipeline pass: keeps one rank's chunks of a model and puts stubs in place of the rest."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import records
from oslo.families.description import Family
from oslo.pipeline.balance import balance
from oslo.pipeline.plan import chunk_owners
from oslo.pipeline.stubs import BlockStub, Boundary, Stub, layer_stub


@dataclass
class Stage:
    """A rank's part of the pipeline: one chunk of consecutive blocks with 1F1B, and two with the other schedules."""

    mesh: Mesh
    schedule: str
    blocks: nn.ModuleList
    chunks: list[range]  # of the whole model
    owners: list[int]  # the pipeline rank of each
    boundary: Boundary = field(default_factory=Boundary)
    spare_stubs: dict[str, tuple[int, Stub]] = field(default_factory=dict)  # for its own modules, with their chunks
    tied_layer: Any = None  # this stage's layer whose weight the other end of the pipeline holds too
    loop: weakref.ref[Generator[Any, None, None]] | None = None  # of the last training call
    is_abandoned: bool = False  # the caller left that loop before its end
    is_out_of_step: bool = False  # and the other ranks did not

    @property
    def is_first(self) -> bool:
        return self.owners[0] == self.mesh.pipeline.rank

    @property
    def is_last(self) -> bool:
        return self.owners[-1] == self.mesh.pipeline.rank

    @property
    def last_rank(self) -> int:
        """In the world: the one that has the head."""
        return self.mesh.pipeline.ranks[self.owners[-1]]

    @property
    def own_chunks(self) -> list[range]:
        return [chunk for chunk, rank in zip(self.chunks, self.owners, strict=True) if rank == self.mesh.pipeline.rank]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of everything that travels between stages, losses aside."""
        return next(self.blocks.parameters()).dtype

    def chunk_of(self, block: int) -> int:
        return next(index for index, chunk in enumerate(self.chunks) if block in chunk)

    def empty(self, like: Tensor) -> Tensor:
        """A buffer to receive into."""
        return torch.empty(like.shape, dtype=self.dtype, device=self.mesh.device)

    @contextmanager
    def connected(
        self, enter: Callable[[Tensor, int], Tensor], leave: Callable[[Tensor, int], None], chunk: int | None = None
    ) -> Iterator[None]:
        """While this lasts, the model's `forward` computes this stage, or one chunk of it."""
        boundary = self.boundary
        boundary.enter, boundary.leave, boundary.dtype = enter, leave, self.dtype
        boundary.computed = {*self.chunks[chunk]} if chunk is not None else {*chain(*self.own_chunks)}
        try:
            yield
        finally:
            boundary.enter = boundary.leave = None

    @contextmanager
    def only(self, model: nn.Module, chunk: int) -> Iterator[None]:
        """Puts stubs in place of this stage's other chunk as well."""
        others = {path: model.get_submodule(path) for path, (own, _) in self.spare_stubs.items() if own != chunk}
        for path in others:
            model.set_submodule(path, self.spare_stubs[path][1])
        try:
            yield
        finally:
            for path, module in others.items():
                model.set_submodule(path, module)


def keep_stage(model: PreTrainedModel, family: Family, mesh: Mesh, schedule: str, split: Sequence[int] | None) -> Stage:
    blocks, owners = family.block_list(model), chunk_owners(schedule, mesh.pipeline.size)
    edges = accumulate(split or balanced_split(model, family, len(owners)), initial=0)
    stage = Stage(mesh, schedule, blocks, [range(*pair) for pair in pairwise(edges)], owners)

    first, last = _ends(model, family)
    embedding, head = first[0], model.get_output_embeddings()
    if head is not None and head.weight is embedding.weight and stage.is_first != stage.is_last:
        stage.tied_layer = embedding if stage.is_first else head
        for layer in (embedding, head):
            records(layer)["weight"] = replace(records(layer)["weight"], stage_copy=stage.is_last)

    stubs: dict[nn.Module, tuple[int, Stub]] = {}
    for index, block in enumerate(blocks):
        stubs[block] = stage.chunk_of(index), BlockStub(stage.boundary, index, family.block_returns_tuple)
    for layer in first + last:
        stubs[layer] = 0 if layer in first else len(owners) - 1, layer_stub(layer, stage.boundary)
    for path, module in [(path, module) for path, module in model.named_modules() if module in stubs]:
        chunk, stub = stubs[module]
        if owners[chunk] == mesh.pipeline.rank:
            stage.spare_stubs[path] = chunk, stub
            continue
        if stage.tied_layer is not None and module in (embedding, head):
            # Under both of its names on both stages, so that code which freezes or groups it by name treats the two
            # copies alike.
            stub.weight, records(stub)["weight"] = module.weight, records(module)["weight"]
        model.set_submodule(path, stub.train(model.training))
    return stage


def _ends(model: PreTrainedModel, family: Family) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers with parameters that come before the blocks, and after them."""
    first = [model.base_model.get_submodule(path) for path in family.embeddings]
    others = {*family.block_list(model).modules(), *first}
    return first, [module for module in model.modules() if list(module.parameters(False)) and module not in others]


def balanced_split(model: PreTrainedModel, family: Family, chunks: int) -> list[int]:
    blocks = family.block_list(model)
    return balance(len(blocks), chunks, _size(_ends(model, family)[1]) / _size([blocks[0]]))


def _size(modules: list[nn.Module]) -> int:
    """The parameter count, which a layer's arithmetic is in proportion to."""
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
