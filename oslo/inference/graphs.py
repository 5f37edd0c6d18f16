"""Replays decoding steps as CUDA graphs, since the host takes longer to launch their kernels than a GPU to run them.

A call in which each chunk is the next token of an answer is padded to one of a few shapes. Each shape is captured when
it first comes, and is used only if it then gives what the eager step gives.
"""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from oslo.distributed.collectives import all_gather_objects
from oslo.families.answer import in_one_line
from oslo.inference.flat_runner import FlatInputs, FlatRunner
from oslo.inference.model_runner import IDLE, CallChunks, ModelRunner
from oslo.kernels.closeness import difference
from oslo.parallel.data.choice import engine_of
from oslo.runtime import capture
from oslo.runtime.state import ParallelModel
from oslo.transfer import upload

_PADDING = IDLE._replace(samples=True)  # so that every row has logits, however many are padding
_NARROWEST_TABLE = 128  # pages. Each step uploads whole tables, so they are not as wide as the longest context
_TRIAL_ROWS = 4  # whose recurrent states the check keeps copies of


class _Shape(NamedTuple):
    """All that a graph knows of a call. The rest is in its inputs."""

    rows: int
    table_width: int
    has_snapshots: bool


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: FlatInputs
    logits: Tensor

    def replay(self, inputs: FlatInputs) -> Tensor:
        self.inputs.buffer.copy_(inputs.buffer)
        self.graph.replay()
        return self.logits


def runs_calls(runner: ModelRunner) -> Callable[[CallChunks], Tensor]:
    """`runner.run`, by graphs where the device has them. It lasts until the runner's storage is resized."""
    if not capture.has_graphs(runner.device) or os.environ.get("OSLO_CUDA_GRAPHS") == "0":
        return runner.run
    if reason := why_never(runner):
        warn_of_no_graphs(runner.model, reason)
        return runner.run
    return DecodingGraphs(cast(FlatRunner, runner)).run


def why_never(runner: ModelRunner) -> str | None:
    model = cast(ParallelModel, runner.model)
    if not isinstance(runner, FlatRunner):
        return "it takes no flat batches"
    if model._has_fsdp or (model.mpu is not None and engine_of(model).partitions_weights):
        return "FSDP2 or ZeRO 3 holds its weights"
    if model.mpu is not None and model.mpu.pipeline.size > 1:
        return "it has pipeline stages"
    if model.mpu is not None and model.mpu.expert.size > 1:
        return "it has expert ranks"
    return None


def warn_of_no_graphs(model: nn.Module, reason: str) -> None:
    warnings.warn(f"{type(model).__name__} decodes without CUDA graphs, since {reason}.", stacklevel=1)


class DecodingGraphs:
    """The ranks of a replica get the same calls, so they capture together. If one cannot, none does."""

    def __init__(self, runner: FlatRunner) -> None:
        self._runner = runner
        self._pool: capture.GraphPool | None = capture.GraphPool(runner.device)  # None once a capture has failed
        self._graphs: dict[_Shape, _Graph] = {}
        self._has_met_adapters = False

    def run(self, call: CallChunks) -> Tensor:
        """As `FlatRunner.run`, but the logits last only until the next call of answers' tokens."""
        runner = self._runner
        if self._pool is None or not self._takes(call):
            return runner.run(call)
        padded = _padded(call, _padded_rows(len(call)))
        shape = _Shape(len(padded), _table_width(call), any(chunk.snapshots for chunk in call))
        runner.prepare(padded)
        inputs = runner.inputs(padded, shape.table_width)
        if shape not in self._graphs and (fault := self._add_graph(self._pool, shape, padded)):
            warn_of_no_graphs(runner.model, fault)
            self._pool = None
            self._graphs.clear()
            return runner.compute(inputs, runner.pieces(padded))[: len(call)]
        return self._graphs[shape].replay(inputs)[: len(call)]

    def _takes(self, call: CallChunks) -> bool:
        if not all(len(chunk.tokens) == 1 and chunk.start >= chunk.prompt_length and chunk.samples for chunk in call):
            return False
        has_adapters = any(chunk.adapter is not None for chunk in call)
        if has_adapters and not self._has_met_adapters:
            self._has_met_adapters = True
            warn_of_no_graphs(self._runner.model, "a request has an adapter. Steps with no such request still use them")
        return not has_adapters

    def _add_graph(self, pool: capture.GraphPool, shape: _Shape, padded: CallChunks) -> str | None:
        """Returns why it cannot. It captures on idle rows and checks on others, so a value that is baked in shows."""
        runner = self._runner
        trial = [chunk for chunk in padded[:_TRIAL_ROWS] if chunk is not _PADDING]
        idle, real = (runner.inputs(_padded(call, shape.rows), shape.table_width) for call in ([], trial))
        compute = partial(runner.compute, pieces=runner.pieces(padded))
        obstacles: list[str] = []

        def watched() -> Tensor:
            with capture.finding_obstacles() as found:
                logits = compute(real)
            obstacles.extend(found)
            return logits

        compute(idle)  # what happens only once may wait: the kernels' self-checks, tuning, and making the storage
        expected = self._outcome(trial, watched)
        if fault := self._of_any_rank(obstacles[0] if obstacles else None):
            return fault

        try:
            captured, logits = pool.capture(partial(compute, idle))
        except Exception as error:
            return self._of_any_rank(f"its capture failed ({in_one_line(error)})")
        if fault := self._of_any_rank(None):  # a replay would wait for the rank that has no graph
            return fault

        graph = self._graphs[shape] = _Graph(captured, idle, logits)
        found = self._outcome(trial, partial(graph.replay, real))
        gap = max(difference(*pair, norm=2) for pair in zip(found, expected, strict=True))
        tolerance = 1e-4 if runner.storage.dtype == torch.float32 else 5e-2  # atomic additions come in any order
        return self._of_any_rank(None if gap <= tolerance else f"a graph differs from the eager step by {gap:.1e}")

    def _outcome(self, trial: CallChunks, step: Callable[[], Tensor]) -> list[Tensor]:
        """The chunks' logits and recurrent states after the step, which is then undone.

        What it has written to pages and snapshots stays, and the real step writes there again.
        """
        states = self._runner.storage.all_states()
        slots = upload(torch.tensor([chunk.state for chunk in trial], device="cpu"), self._runner.device)
        before = [tensor[slots] for tensor in states]
        try:
            results = step()[: len(trial)], *(tensor[slots] for tensor in states)
        finally:
            for tensor, rows in zip(states, before, strict=True):
                tensor[slots] = rows
        return [result.nan_to_num(0, 0, 0) for result in results]  # one request's overflow is no fault of the graph

    def _of_any_rank(self, fault: str | None) -> str | None:
        mesh = cast(ParallelModel, self._runner.model).mpu
        return fault if mesh is None else next(filter(None, all_gather_objects(fault, mesh.replica)), None)


def _padded(call: CallChunks, rows: int) -> CallChunks:
    return call + [_PADDING] * (rows - len(call))


def _padded_rows(count: int) -> int:
    """1, 2, 4, 8, 16, 32, 48, 64, 96, 128... Few rows cost no less than a few more, since the weights set the pace."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 32 < count <= power * 3 // 4 else power


def _table_width(call: CallChunks) -> int:
    longest = max((len(table) for chunk in call for table in chunk.tables.values()), default=0)
    width = _NARROWEST_TABLE
    while width < longest:
        width *= 4
    return width
