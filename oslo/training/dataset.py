"""Records for fine-tuning, tokenised once."""

import copy
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from oslo.data.records import Record
from oslo.distributed.random import derive_seed
from oslo.families.tasks import IGNORED
from oslo.training.tokenizing import RecordTokenizer


class DatasetForTraining(Dataset[Any]):
    """An item is `input_ids` and `labels`. A slice is a dataset, which shares this one's memory.

    Args:
        dataset: records of the forms `{"text"}`, `{"input", "output"}` (with a loss on the output alone),
            `{"messages"}` (by the chat template, with a loss on the assistant's turns) or `{"tokens", "labels"}`.
        max_seq_len: longer records lose their end. The trainer applies its config's limit as well.

    Attributes:
        truncated: how many records were cut short.
        dropped: how many were left out, because they have nothing to predict, or nothing within the limit.
    """

    def __init__(self, dataset: Iterable[Any], tokenizer: Any = None, max_seq_len: int | None = None) -> None:
        if isinstance(dataset, str | dict):
            raise TypeError(f"DatasetForTraining takes a list of records, not a {type(dataset).__name__}.")
        self.tokenizer, tokens_of = tokenizer, RecordTokenizer(tokenizer)
        ids, labels, rows = array("i"), array("i"), []
        for number, record in enumerate(dataset):
            try:
                new_ids, new_labels = tokens_of(record.fields if isinstance(record, Record) else record)
            except ValueError as error:
                cause = str(error)
                raise (
                    record.error(cause) if isinstance(record, Record) else ValueError(f"Record {number}: {cause}")
                ) from None
            label, new_labels = (new_labels, new_ids) if isinstance(new_labels, int) else (-1, new_labels)
            # Nothing predicts a row's first token.
            first = next((i for i, one in enumerate(new_labels) if label >= 0 or (i and one != IGNORED)), len(new_ids))
            rows.append((len(ids), len(new_ids), len(new_ids), first, label))
            ids.extend(new_ids)
            labels.extend(new_labels)
        self._ids, self._labels = np.array(ids, np.int32), np.array(labels, np.int32)
        columns = [(name, np.int64) for name in ("start", "length", "whole_length", "first_target", "label")]
        self._rows, self.dropped = np.array(rows, columns), 0
        self._cut(max_seq_len)

    def _cut(self, limit: int | None) -> None:
        if limit is not None and limit < 1:
            raise ValueError(f"max_seq_len must be at least 1, not {limit}.")
        rows = self._rows.copy()
        rows["length"] = rows["length"].clip(max=limit or 2**62)
        self._rows = rows[rows["first_target"] < rows["length"]]
        self.dropped += len(rows) - len(self._rows)

    def within(self, max_seq_len: int) -> Self:
        shorter = copy.copy(self)
        shorter._cut(max_seq_len)
        return shorter

    @property
    def truncated(self) -> int:
        return int((self._rows["length"] < self._rows["whole_length"]).sum())

    def summary(self) -> str:
        return (
            f"{len(self):,} records of {self._rows['length'].sum():,} tokens; {self.truncated:,} were truncated, and "
            f"{self.dropped:,} more were left out for having nothing to predict within the limit"
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | Sequence) or np.ndim(index):
            part = copy.copy(self)
            part._rows, part.dropped = self._rows[index if isinstance(index, slice) else np.array(index, int)], 0
            return part
        start, length, _, _, label = self._rows[int(index)].item()
        ids, labels = (torch.from_numpy(values[start : start + length]).long() for values in (self._ids, self._labels))
        return {"input_ids": ids, "labels": labels if label < 0 else torch.tensor(label)}


def hold_out(dataset: Any, percent: float, seed: int) -> tuple[Any, Any]:
    """What is left to train on, and a random part to evaluate on. Both keep the dataset's order."""
    order = np.random.RandomState(derive_seed(seed, "held out") % 2**32).permutation(len(dataset))
    held, kept = map(np.sort, np.split(order, [int(len(dataset) * percent / 100)]))
    if isinstance(dataset, DatasetForTraining):
        return dataset[kept], dataset[held]
    return Subset(dataset, kept.tolist()), Subset(dataset, held.tolist())
