"""The pipeline pass: keeps one rank's chunks of a model and puts stubs in place of the rest."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.patches import author_of, class_patch, patch_of
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Partition, records
from oslo.families.anatomy import Anatomy
from oslo.parallel.pipeline.balance import balance
from oslo.parallel.pipeline.positions import share_largest_position
from oslo.parallel.pipeline.stubs import BlockStub, Boundary, Stub, layer_stub, make_remote
from oslo.parallel.pipeline.two_chunks_order import chunk_owners


@dataclass
class Stage:
    """A rank's part of the pipeline: one chunk of consecutive blocks with 1F1B, and two with the other schedules."""

    mesh: Mesh
    schedule: str
    blocks: nn.ModuleList
    chunks: list[range]  # of the whole model
    owners: list[int]  # the pipeline rank of each
    boundary: Boundary
    largest: Any = None  # a layer, and the name of a parameter that has the model's dtype; small ones may be in fp32
    compute_dtype: torch.dtype | None = None  # if it is not that of the stored weights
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
        return self.compute_dtype or getattr(*self.largest).dtype

    def chunk_of(self, block: int) -> int:
        return next(index for index, chunk in enumerate(self.chunks) if block in chunk)

    def empty(self, like: Tensor) -> Tensor:
        """A buffer to receive into."""
        return torch.empty(like.shape, dtype=self.dtype, device=self.mesh.device)

    def zeros(self, elements: int) -> Tensor:
        """What a stage that has failed sends."""
        return torch.zeros(elements, dtype=self.dtype, device=self.mesh.device)

    @contextmanager
    def connected(
        self, enter: Callable[[Tensor, int], Tensor], leave: Callable[[Tensor, int], None], chunk: int | None = None
    ) -> Iterator[None]:
        """While this lasts, the model's `forward` computes this stage, or one chunk of it."""
        boundary = self.boundary
        boundary.enter, boundary.leave, boundary.dtype = enter, leave, self.dtype
        boundary.computed = {*chain(*self.own_chunks)} if chunk is None else {*chain(*self.chunks[chunk : chunk + 1])}
        boundary.crossings = [
            (block, direction)
            for block in range(len(self.blocks))
            for neighbour, direction in ((block - 1, "leave"), (block + 1, "enter"))
            if block not in boundary.computed and neighbour in boundary.computed
        ]
        try:
            yield
        finally:
            boundary.enter = boundary.leave = None
        if boundary.crossings:
            raise ValueError(
                f"The model's forward skipped block {boundary.crossings[0][0]}, where hidden states pass between two "
                "stages. With pipeline stages it must run every block."
            )

    @contextmanager
    def only(self, model: nn.Module, chunk: int) -> Iterator[None]:
        """Puts stubs in place of this stage's other chunks as well: of all, given the number of chunks."""
        others = {path: model.get_submodule(path) for path, (own, _) in self.spare_stubs.items() if own != chunk}
        for path in others:
            model.set_submodule(path, self.spare_stubs[path][1])
        try:
            yield
        finally:
            for path, module in others.items():
                model.set_submodule(path, module)


def check_stack(anatomy: Anatomy) -> nn.ModuleList:
    """The blocks to deal out. Takes the whole model, so that every rank finds the same faults."""
    model = anatomy.model
    if len(anatomy.stacks) != 1:
        raise ValueError(
            f"Pipeline stages need one list of blocks, and {type(model).__name__} has {len(anatomy.stacks)}"
            f"{', as an encoder-decoder' * model.config.is_encoder_decoder}. Use tensor_parallel_size instead."
        )
    (blocks,) = anatomy.stacks.values()
    if sum(len(list(block.parameters())) for block in blocks) != len(list(blocks.parameters())):
        raise ValueError(f"The blocks of {type(model).__name__} share weights. Use tensor_parallel_size instead.")
    obstacles = {
        "cross-attention": getattr(model.config, "add_cross_attention", False),
        "keys and values that blocks share": anatomy.shares_kv,
        "layerdrop": anatomy.has_layerdrop,
    }
    if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
        raise ValueError(f"Pipeline stages do not work with {obstacle}. Use tensor_parallel_size instead.")
    return blocks


def check_code(anatomy: Anatomy) -> None:
    """What runs before the blocks, and what a block returns, are read from the source. It must be what really runs."""
    ((path, blocks),) = anatomy.stacks.items()
    steps = path.split(".")
    callers = [anatomy.model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
    patches = [*map(patch_of, callers), *map(class_patch, blocks)]
    if patch := next(filter(None, patches), None):
        raise ValueError(
            f"{patch} is patched, so oslo cannot tell what passes between stages. Remove the patch, or use "
            "tensor_parallel_size instead."
        )
    for module in (*callers, *blocks):
        if author_of(module) is not nn.Module and not source.is_available(module):
            raise ValueError(
                f"Pipeline stages need the source of {type(module).__name__}.forward, and Python cannot find it. "
                "Install its package with the .py files, or use tensor_parallel_size instead."
            )


def keep_stage(anatomy: Anatomy, mesh: Mesh, schedule: str, split: Sequence[int] | None) -> Stage:
    model, blocks, owners = anatomy.model, check_stack(anatomy), chunk_owners(schedule, mesh.pipeline.size)
    edges = accumulate(split or balanced_split(anatomy, len(owners)), initial=0)
    stage = Stage(mesh, schedule, blocks, [range(*pair) for pair in pairwise(edges)], owners, Boundary(mesh.device))
    first, last = ends_of(anatomy)
    embedding, head = anatomy.token_embedding, model.get_output_embeddings()
    if embedding and getattr(head, "weight", None) is embedding.weight and stage.is_first != stage.is_last:
        stage.tied_layer = embedding if stage.is_first else head
        for layer in (embedding, head):
            records(layer)["weight"] = replace(records(layer)["weight"], pipeline=Partition(is_copy=stage.is_last))

    stubs: dict[nn.Module, tuple[int, Stub]] = {}
    for index, block in enumerate(blocks):
        stubs[block] = stage.chunk_of(index), BlockStub(stage.boundary, block, index)
    for chunk, end in ((0, first), (len(owners) - 1, last)):
        for layer, names in end.items():
            if stub := layer_stub(layer, stage.boundary, layer is embedding):
                stubs[layer] = chunk, stub
            elif owners[chunk] != mesh.pipeline.rank:
                make_remote(layer, names, stage.boundary)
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
    path, _, name = max(blocks.named_parameters(), key=lambda item: item[1].numel())[0].rpartition(".")
    share_largest_position(model, stage.boundary)
    stage.largest = blocks.get_submodule(path), name
    return stage


def ends_of(anatomy: Anatomy) -> tuple[dict[nn.Module, list[str]], dict[nn.Module, list[str]]]:
    """The modules whose parameters are used before the blocks, and after them, with the names of those."""
    model, before, inside = anatomy.model, anatomy.before_blocks(), {*check_stack(anatomy).modules()}
    embedding, head = anatomy.token_embedding, model.get_output_embeddings()
    ends: tuple[dict[nn.Module, list[str]], ...] = {}, {}
    for path, module in model.named_modules():
        for name, _ in module.named_parameters(recurse=False) if module not in inside else ():
            is_first = any(f"{path}.{name}.".lstrip(".").startswith(f"{start}.") for start in before)
            ends[module is head or not (is_first or module is embedding)].setdefault(module, []).append(name)
    return ends[0], ends[1]


def balanced_split(anatomy: Anatomy, chunks: int) -> list[int]:
    """By parameter counts, which a layer's arithmetic is in proportion to."""
    head = sum(layer.get_parameter(name).numel() for layer, names in ends_of(anatomy)[1].items() for name in names)
    return balance([sum(p.numel() for p in block.parameters()) for block in check_stack(anatomy)], chunks, head)
