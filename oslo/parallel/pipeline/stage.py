"""What one rank holds of a pipeline, and how a schedule makes the model's `forward` compute just that."""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo import call_context
from oslo.call_context import StageCall
from oslo.distributed.axis import Axis
from oslo.distributed.mesh import Mesh
from oslo.parallel.pipeline.cuts import joined
from oslo.parallel.pipeline.stubs import Boundary, Stub


@dataclass
class Stage:
    """A rank's part of the pipeline: one chunk of consecutive blocks with 1F1B, and two with the other schedules.

    Attributes:
        stacks: the model's lists of blocks, with stubs in place of those that other ranks hold.
        is_plain: whether the hidden states are all that travels, and have one shape everywhere. See sharing.py.
        chunks: the blocks of each chunk of the whole model.
        owners: the pipeline rank that holds each chunk.
        boundary: the state that the stubs share.
        largest_weight: a layer and the name of its parameter. It has the model's dtype; small ones may be in fp32.
        compute_dtype: the dtype of the hidden states, if it is not that of the stored weights.
        spare_stubs: by path, the chunk of each module that this rank holds, and a stub that can take its place.
        tied_layer: this stage's layer whose weight other stages hold too.
        tied_twins: its other layers with that weight, as an encoder-decoder has.
        tied_axis: the stages that hold it.
        loop: the loop over the micro-batches of the last training call.
        is_abandoned: whether the caller left that loop before its end.
        is_out_of_step: whether this rank stopped in the middle of a call and the other ranks did not.
    """

    mesh: Mesh
    schedule: str
    stacks: list[nn.ModuleList]
    is_plain: bool
    chunks: list[range]
    owners: list[int]
    boundary: Boundary
    largest_weight: tuple[nn.Module, str] = field(init=False)
    compute_dtype: torch.dtype | None = None
    spare_stubs: dict[str, tuple[int, Stub]] = field(default_factory=dict)
    tied_layer: nn.Module | None = None
    tied_twins: list[nn.Module] = field(default_factory=list)
    tied_axis: Axis | None = None
    loop: weakref.ref[Generator[Any, None, None]] | None = None
    is_abandoned: bool = False
    is_out_of_step: bool = False

    @property
    def blocks(self) -> nn.ModuleList:
        """All of them, with an encoder's before its decoder's."""
        return joined(self.stacks)

    @property
    def is_first(self) -> bool:
        return self.owners[0] == self.mesh.pipeline.rank

    @property
    def is_last(self) -> bool:
        return self.owners[-1] == self.mesh.pipeline.rank

    @property
    def last_rank(self) -> int:
        """The global rank of the stage that has the head."""
        return self.mesh.pipeline.ranks[self.owners[-1]]

    @property
    def own_chunks(self) -> list[range]:
        return [chunk for chunk, rank in zip(self.chunks, self.owners, strict=True) if rank == self.mesh.pipeline.rank]

    @property
    def tied_weight(self) -> Tensor | None:
        """The weight of `tied_layer`."""
        return getattr(self.tied_layer, "weight", None)

    @property
    def no_chunk(self) -> int:
        """An index that no chunk has, for a forward pass on stubs alone."""
        return len(self.chunks)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of everything that travels between stages, losses aside."""
        layer, name = self.largest_weight
        return self.compute_dtype or getattr(layer, name).dtype

    def chunk_of(self, block: int) -> int:
        return next(index for index, chunk in enumerate(self.chunks) if block in chunk)

    def sum_over_tied(self, gradient: Tensor) -> None:
        """Adds up the tied weight's gradient in place. Call it on every stage that has a `tied_layer`."""
        assert self.tied_axis is not None
        dist.all_reduce(gradient, group=self.tied_axis.group)

    def empty(self, like: Tensor) -> Tensor:
        """A buffer to receive into."""
        return torch.empty(like.shape, dtype=self.dtype, device=self.mesh.device)

    def zeros(self, elements: int) -> Tensor:
        """What a stage that has failed sends."""
        return torch.zeros(elements, dtype=self.dtype, device=self.mesh.device)

    def cuts_in(self, span: range) -> list[int]:
        """The first block of each chunk that receives something when these blocks run."""
        return [chunk.start for chunk in self.chunks if span.start < chunk.start <= span.stop]

    @contextmanager
    def connected(
        self,
        enter: Callable[[Tensor, int], Tensor],
        leave: Callable[[Tensor, int], object],
        chunk: int | None = None,
        span: range | None = None,
    ) -> Iterator[StageCall]:
        """In the body, the model's `forward` computes this stage, or one chunk of it.

        Args:
            enter: gets a placeholder and the index of the stub before the chunk, and returns the hidden states.
            leave: gets the hidden states and the index of the stub after the chunk.
            chunk: the chunk to compute. None computes all of this rank's, and `no_chunk` runs stubs alone.
            span: the blocks that the `forward` calls, if it is only an encoder's or a decoder's.
        """
        span = span or range(self.chunks[-1].stop)
        chunks = self.own_chunks if chunk is None else self.chunks[chunk : chunk + 1]
        computed = set(chain(*chunks))
        call = StageCall(self.boundary, enter, leave, computed, span=span)
        self.boundary.dtype = self.dtype
        with call_context.using(stage_call=call):
            yield call
        for block in self.cuts_in(span):
            is_edge = (block in computed) != (block - 1 in computed)
            if is_edge and block not in call.crossed:
                stub = block - 1 if block in computed else block
                raise ValueError(
                    f"The model's forward skipped block {stub}, where hidden states pass between two stages. With "
                    "pipeline stages it must run every block."
                )

    @contextmanager
    def only(self, model: nn.Module, chunk: int) -> Iterator[None]:
        """In the body, stubs replace this rank's other chunks too. With `no_chunk`, they replace them all."""
        others = {path: model.get_submodule(path) for path, (own, _) in self.spare_stubs.items() if own != chunk}
        for path in others:
            model.set_submodule(path, self.spare_stubs[path][1])
        try:
            yield
        finally:
            for path, module in others.items():
                model.set_submodule(path, module)
