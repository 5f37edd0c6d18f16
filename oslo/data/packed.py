"""Serves the documents of a token file end to end, in items of one length."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from oslo.data.forms import IGNORED
from oslo.data.token_file import PathPrefix, TokenFile


class DatasetForCausalLM(Dataset[dict[str, Tensor]]):
    """Lays the documents of a pair of token files end to end, and cuts them into items of one length.

    An item is `input_ids`, `attention_mask` and `labels`. Each token is in one, but for a last, partial item.

    The index is two arrays in memory, so ranks write nothing and wait for nobody.

    Args:
        data_name: the path of a `.bin` and `.idx` pair, without the suffix.
        max_seq_length: the tokens in an item.
        binarization_impl: how to read it: "mmap", "lazy" (file reads) or "cached" (in memory).
        split_type: a label for messages.
        start_weight, end_weight: select a fraction of the documents, so that 0-0.8 and 0.8-1 share none.
        seed: shuffles the documents. None keeps the file's order.
        isolate_documents: gives `position_ids` that restart with each document in place of `attention_mask`, and no
            label to a document's first token.
    """

    def __init__(
        self,
        data_name: PathPrefix,
        max_seq_length: int,
        binarization_impl: str = "mmap",
        split_type: str = "train",
        start_weight: float = 0.0,
        end_weight: float = 1.0,
        seed: int | None = None,
        isolate_documents: bool = False,
    ) -> None:
        if not isinstance(max_seq_length, int) or max_seq_length < 1:
            raise ValueError(f"max_seq_length must be a whole number of at least 1, not {max_seq_length!r}.")
        if not 0 <= start_weight < end_weight <= 1:
            raise ValueError(f"The weights must be 0 <= start < end <= 1, not {start_weight} and {end_weight}.")
        self.data_name = os.path.abspath(data_name)
        self.max_seq_length = max_seq_length
        self.split_type = split_type
        self.isolate_documents = isolate_documents
        self._mode = binarization_impl
        self._weights = (start_weight, end_weight)
        self._seed = seed
        self._open()
        if not len(self):
            raise ValueError(
                f"The {split_type} split of {data_name} has {self._edges[-1]} tokens in {len(self._order)} documents, "
                f"which is less than one item of {max_seq_length}. Shorten max_seq_length, or widen the split."
            )

    def _open(self) -> None:
        self._file = TokenFile(self.data_name, self._mode)
        self._order = np.arange(*(round(weight * len(self._file)) for weight in self._weights))
        if self._seed is not None:
            np.random.RandomState(self._seed % 2**32).shuffle(self._order)  # whose stream never changes
        self._edges = np.zeros(len(self._order) + 1, np.int64)
        np.cumsum(np.diff(self._file.edges)[self._order], out=self._edges[1:])

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked builds the index again, which is faster than sending it."""
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_order", "_edges")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __len__(self) -> int:
        return int(self._edges[-1]) // self.max_seq_length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = range(len(self))[index] * self.max_seq_length
        stop = start + self.max_seq_length
        pieces = []
        for place in range(self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop)):
            shift = int(self._file.edges[self._order[place]] - self._edges[place])
            first = max(start, int(self._edges[place]))
            last = min(stop, int(self._edges[place + 1]))
            pieces.append(self._file.read(first + shift, last + shift))
        ids = torch.from_numpy(np.concatenate(pieces, dtype=np.int64))
        if not self.isolate_documents:
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
        positions = torch.from_numpy(np.concatenate([np.arange(len(piece)) for piece in pieces], dtype=np.int64))
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
