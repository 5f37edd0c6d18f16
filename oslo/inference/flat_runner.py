"""Runs all of a step's chunks in one pass over the model: as one row of tokens, with no padding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo import call_context
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import CallChunks, PagedRunner
from oslo.inference.request import Step
from oslo.kernels.paged_attention import FlatTokens
from oslo.mixers.flat.cache import FlatCache, FlatMask, Piece, StateSlots
from oslo.mixers.flat.storage import SPARE, STATES
from oslo.runtime.masks import by_layer_type
from oslo.transfer import upload


class FlatInputs(NamedTuple):
    """A call's tensors. They are views of one buffer, which reaches the device in one copy.

    Attributes:
        token_ids: (tokens).
        wanted: the tokens whose logits are needed. It names the last if none are.
    """

    buffer: Tensor
    token_ids: Tensor
    wanted: Tensor
    tokens: FlatTokens
    tables: dict[int, Tensor]
    slots: StateSlots | None


class FlatRunner(PagedRunner):
    """For models whose attention goes through `attention_entry`, and whose recurrences have a formula.

    Attributes:
        divides_logits: whether a tensor rank computes only those of its own tokens.
        reported_length: as in `FlatCache`.
    """

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        super().__init__(model, adapters)
        self.divides_logits = False
        self.reported_length = 0

    def plan(self, step: Step) -> list[CallChunks]:
        calls = defaultdict(list)
        for chunk in sorted(step.chunks, key=lambda chunk: (len(chunk.tokens) > 1, chunk.start < chunk.prompt_length)):
            calls[None if self.mixes_adapters else chunk.adapter].append(chunk)
        return list(calls.values())

    def run(self, call: CallChunks) -> Tensor:
        self.prepare(call)
        logits = self.compute(self.inputs(call), self.pieces(call))
        return logits[: sum(chunk.wanted_logits for chunk in call)]

    def prepare(self, call: CallChunks) -> None:
        """What comes before `compute`."""
        self.storage.copy(copy for chunk in call for copy in chunk.copies)
        self.adapters.select([chunk.adapter for chunk in call for _ in chunk.tokens])

    def compute(self, inputs: FlatInputs, pieces: Sequence[Piece]) -> Tensor:
        """The logits of `inputs.wanted`. On a GPU it never waits for the device."""
        cache = FlatCache(self.storage, inputs.tokens, inputs.tables, inputs.slots, pieces)
        cache.reported_length = self.reported_length
        arguments: dict[str, Any] = {"input_ids": inputs.token_ids[None], "cache": cache}
        if "attention_mask" in self.argument_names:
            arguments["attention_mask"] = by_layer_type(self.model.config, partial(FlatMask.of, cache))
        if "position_ids" in self.argument_names:
            arguments["position_ids"] = inputs.tokens.positions[None]
        wants_all = len(inputs.wanted) == len(inputs.token_ids)
        if not wants_all and "logits_to_keep" in self.argument_names:
            arguments["logits_to_keep"] = inputs.wanted
        with call_context.using(divides_logits=self.divides_logits):
            logits = self.call_model(**arguments)["logits"][0]
        return logits if wants_all or "logits_to_keep" in arguments else logits[inputs.wanted]

    def inputs(self, call: CallChunks, table_width: int | None = None) -> FlatInputs:
        """`table_width` is by default that of the longest request."""
        counts = [len(chunk.tokens) for chunk in call]
        offsets = list(accumulate(counts, initial=0))
        ends = zip(call, offsets[1:], strict=True)
        wanted = [token for chunk, end in ends for token in range(end - chunk.wanted_logits, end)]
        chunks = np.repeat(np.arange(len(call)), counts)
        positions = np.arange(offsets[-1]) + np.subtract([chunk.start for chunk in call], offsets[:-1])[chunks]
        token_ids = [token for chunk in call for token in chunk.tokens]
        pools = [pool for pool in self.storage.places if pool != STATES]
        tables = [_tables(call, pool, table_width) for pool in pools]
        by_token = _state_slots(call, offsets, chunks, positions) if STATES in self.storage.places else []

        arrays = [token_ids, wanted or [offsets[-1] - 1], offsets, chunks, positions, *tables, *by_token]
        buffer = upload(torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64)), self.device)
        parts = buffer.split([np.size(array) for array in arrays])
        on_device = {pool: part.view(len(call), -1) for pool, part in zip(pools, parts[5:], strict=False)}
        slots = StateSlots(*parts[-3:]) if by_token else None
        return FlatInputs(buffer, parts[0], parts[1], FlatTokens(*parts[2:5]), on_device, slots)

    def pieces(self, call: CallChunks) -> list[Piece]:
        """The answers' next tokens are one. Any other chunk is cut at each snapshot, and where its prompt ends."""
        return list(_pieces(call)) if STATES in self.storage.places else []


def _tables(call: CallChunks, pool: int, width: int | None) -> np.ndarray:
    rows = [chunk.tables.get(pool, ()) for chunk in call]
    tables = np.full((len(rows), width or max(1, *map(len, rows))), SPARE)
    for table, row in zip(tables, rows, strict=True):
        table[: len(row)] = row
    return tables


def _state_slots(call: CallChunks, offsets: list[int], chunks: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """The fields of `StateSlots`."""
    snapshots = np.full(len(positions), SPARE)
    for chunk, offset in zip(call, offsets, strict=False):
        for length, slot in chunk.snapshots.items():
            snapshots[offset + length - 1 - chunk.start] = slot
    slots, prompt_lengths = np.array([(chunk.state, chunk.prompt_length) for chunk in call])[chunks].T
    return [slots, snapshots, positions >= prompt_lengths]


def _pieces(call: CallChunks) -> Iterator[Piece]:
    offset = 0
    for is_answer in (True, False):
        rows = [one for one in call if len(one.tokens) == 1 and (one.start >= one.prompt_length) == is_answer]
        if rows:
            yield Piece(slice(offset, offset + len(rows)), len(rows), is_answer, any(one.snapshots for one in rows))
            offset += len(rows)
    for chunk in call[offset:]:
        cuts = {length for length in (*chunk.snapshots, chunk.prompt_length) if chunk.start < length < chunk.stop}
        for start, stop in pairwise([chunk.start, *sorted(cuts), chunk.stop]):
            yield Piece(slice(offset, offset + stop - start), 1, start >= chunk.prompt_length, stop in chunk.snapshots)
            offset += stop - start
