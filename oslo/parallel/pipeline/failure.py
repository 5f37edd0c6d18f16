"""Makes a mistake that one stage notices raise on all of them.

The other stages are waiting to send to this one, or to receive from it. So a stage that fails computes nothing more,
but makes the rest of the call's transfers with zeros. At the end of the call, the stages tell each other how it went.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers.utils import ModelOutput

from oslo.distributed.collectives import all_gather, failing_together
from oslo.distributed.meeting import absent_ranks
from oslo.distributed.mesh import computing_ranks, stage_ranks
from oslo.parallel.pipeline.stage import Stage

_PATIENCE = 3.0  # seconds that a rank which stops waits to see the rest of its stage stop too
_FINISHED, _LEFT, _FAILED = range(3)


@dataclass(frozen=True)
class RowShapes:
    """What one row of a batch sends between stages."""

    hidden_elements: int
    output: ModelOutput  # with the shapes of the last stage's, and no losses


class EarlierStageFailed(Exception):
    """Stops a stage that was sent nothing to compute with. The earlier stage's own error is raised in its place."""


class Failure:
    """The first error of one call on this stage.

    Args:
        find_shapes: gives the shapes of the transfers, without the values that may have caused the error. None if
            manifests give them all.
        spans_replicas: whether the replicas communicate during the call, so that none can stop without the others.
    """

    def __init__(self, stage: Stage, find_shapes: Callable[[], RowShapes] | None, spans_replicas: bool) -> None:
        self._stage = stage
        self._spans_replicas = spans_replicas
        self._find_shapes = None if find_shapes is None else functools.cache(find_shapes)
        self.error: Exception | None = None

    def row_shapes(self) -> RowShapes:
        assert self._find_shapes is not None
        return self._find_shapes()

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Keeps an error of the body for the end of the call, if all the ranks of this stage have met one."""
        try:
            yield
        except Exception as error:
            if not self.whole_stage_stops():
                raise
            self.error = error

    def whole_stage_stops(self) -> bool:
        """Whether the ranks that this one computes with are stopping too.

        If not, they are inside a collective, and going on would hang this rank before it prints its error.
        """
        mesh = self._stage.mesh
        ranks = stage_ranks(mesh, mesh.pipeline.rank) if self._spans_replicas else computing_ranks(mesh)
        self._stage.is_out_of_step = bool(absent_ranks(mesh, "stop", ranks, _PATIENCE))
        return not self._stage.is_out_of_step

    def raise_on_all(self, has_left: bool = False) -> None:
        """Ends the call on every stage. With `has_left`, this stage's caller has stopped taking micro-batches."""
        stage = self._stage
        axis = stage.mesh.pipeline
        mine = _LEFT if has_left else _FINISHED
        if self.error:
            mine = _FAILED
        outcomes = set(all_gather(torch.tensor(mine, device="cpu"), axis).tolist())
        if outcomes in ({_FINISHED}, {_LEFT}):
            return
        stage.is_abandoned = False  # one error is enough
        try:
            with failing_together(axis):
                if self.error and not isinstance(self.error, EarlierStageFailed):
                    raise self.error
                if has_left:
                    raise RuntimeError("The loop over micro-batches was left on this stage, and not on all the others.")
        except Exception:
            if not has_left:  # or nobody is there to get the error
                raise
