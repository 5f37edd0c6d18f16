"""Runs many requests in a call of a model whose attention cannot read pages, such as one with ALiBi.

Each layer gathers the keys and values of the call's requests from their pages, padded on the left. So the model's own
attention runs unchanged, and padding is never stored.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from oslo.inference.lora import Adapters
from oslo.inference.model_runner import CallChunks, PagedRunner
from oslo.inference.request import Chunk, Step
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import SPARE, WHOLE_CONTEXT, Storage
from oslo.transfer import upload

_MOST_PADDING = 4096  # tokens in one call. Beyond about this, a second call costs less than gathering them.


class PaddedRunner(PagedRunner):
    """The rows of a call all have the same number of new tokens.

    Attributes:
        pads_within: the length up to which padding leaves a row's logits alone. A longer call has rows of one length.
        feigned_padding: added to the length that its cache reports, to see whether the model heeds that.
    """

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        super().__init__(model, adapters)
        self.pads_within = math.inf
        self.feigned_padding = 0

    def plan(self, step: Step) -> list[CallChunks]:
        alike = defaultdict(list)
        for chunk in step.chunks:
            adapter = None if self.mixes_adapters else chunk.adapter
            alike[len(chunk.tokens), chunk.scores_prompt, adapter].append(chunk)
        return [call for chunks in alike.values() for call in self._by_length(chunks)]

    def run(self, call: CallChunks) -> Tensor:
        self.storage.copy(copy for chunk in call for copy in chunk.copies)
        length = max(chunk.stop for chunk in call)
        arguments = self.row_arguments(call, [chunk.tokens for chunk in call])
        if any(chunk.stop < length for chunk in call):
            padding = torch.tensor([[length - chunk.stop] for chunk in call])
            arguments["attention_mask"] = upload((torch.arange(length) >= padding).long(), self.device)
        slots = upload(torch.from_numpy(_slots(call, length)), self.device)
        cache = GatheringCache(self.storage, slots, len(call[0].tokens), self.feigned_padding)
        return self.wanted_rows(call, self.call_rows(call, cache=cache, **arguments)["logits"])

    def _by_length(self, chunks: list[Chunk]) -> list[CallChunks]:
        """Keeps long requests apart from short ones, and what a call gathers within the size of one layer's pages."""
        most_tokens = PAGE_TOKENS * self.storage.places[WHOLE_CONTEXT]
        calls: list[CallChunks] = [[]]
        tokens = 0  # of the last call, without padding
        for chunk in sorted(chunks, key=lambda chunk: chunk.stop):
            padded = len(calls[-1]) * chunk.stop
            most_padding = _MOST_PADDING if chunk.stop <= self.pads_within else 0
            if calls[-1] and (padded - tokens > most_padding or padded + chunk.stop > most_tokens):
                calls.append([])
                tokens = 0
            calls[-1].append(chunk)
            tokens += chunk.stop
        return calls


def _slots(call: CallChunks, length: int) -> np.ndarray:
    """(rows, length): `PAGE_TOKENS` times each token's page, plus its place in that. Padding is in the spare page."""
    slots = np.full((len(call), length), SPARE * PAGE_TOKENS, np.int64)
    for row, chunk in zip(slots, call, strict=True):
        firsts = np.multiply(chunk.tables.get(WHOLE_CONTEXT, [SPARE]), PAGE_TOKENS)
        row[-chunk.stop :] = np.add.outer(firsts, np.arange(PAGE_TOKENS)).ravel()[: chunk.stop]
    return slots


class GatheringCache(Cache):
    """The storage as one call of the model sees it.

    Args:
        slots: (rows, length), of each row's tokens.
        new_tokens: how many of those, at the end of each row, the call reads.
    """

    def __init__(self, storage: Storage, slots: Tensor, new_tokens: int, feigned_padding: int) -> None:
        super().__init__(layers=[])
        self._storage = storage
        self._length = slots.shape[1]
        self._new_tokens = new_tokens
        self._feigned_padding = feigned_padding
        self._pages, self._places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        self._updated: set[int] = set()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._updated.add(layer_idx)
        sizes = key_states.shape[1], key_states.shape[3], value_states.shape[3]
        keys, values = self._storage.pages(layer_idx, WHOLE_CONTEXT, *sizes)
        return self._with_earlier(keys, key_states), self._with_earlier(values, value_states)

    def _with_earlier(self, stored: Tensor, new: Tensor) -> Tensor:
        """new: (rows, heads, new tokens, width) -> (rows, heads, length, width)."""
        last = slice(-self._new_tokens, None)
        stored[self._pages[:, last], :, self._places[:, last]] = new.transpose(1, 2).to(stored.dtype)
        return stored[self._pages, :, self._places].transpose(1, 2).to(new.dtype)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._length if layer_idx in self._updated else self._length - self._new_tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.get_query_offset(layer_idx) + self._feigned_padding

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1
