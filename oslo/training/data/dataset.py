"""Records for fine-tuning, tokenised once."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from oslo.distributed.random import derive_seed
from oslo.training.data.token_cache import prepare
from oslo.training.data.token_store import TokenStore, digest_of

_MOST_NAMES = 30  # of unused fields, in the summary


class DatasetForTraining(Dataset[Any]):
    """Tokenises records for fine-tuning.

    An item is `input_ids` and `labels`. A slice is a dataset, which shares this one's memory.

    Many records are tokenised on all cores, once for the ranks of a machine, into a cache that a later run reuses.

    Args:
        dataset: records of plain text, of a prompt with its answer, of a chat in any common format, or of tokens.
            docs/records.md lists the forms.
        max_seq_len: longer records lose their end. The trainer applies its config's limit as well.
        ignore_fields: fields to train without, at any depth of a record. One that changes a record's meaning and
            cannot be honoured, such as a video, is refused unless it is listed here.

    Attributes:
        dropped: how many records were left out, because they have nothing to predict, or nothing within the limit.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        tokenizer: Any = None,
        max_seq_len: int | None = None,
        ignore_fields: Iterable[str] = (),
    ) -> None:
        if isinstance(dataset, str | dict):
            raise TypeError(f"DatasetForTraining takes a list of records, not a {type(dataset).__name__}.")
        _check_limit(max_seq_len)
        self.tokenizer = tokenizer
        self.ignore_fields = [ignore_fields] if isinstance(ignore_fields, str) else list(ignore_fields)
        self._store = self._prepare(dataset, max_seq_len)
        # All else about a record stays in the store, which the ranks share.
        rows = self._store.rows
        self._chosen = np.flatnonzero(rows["first_target"] < rows["length"])
        self._limit = max_seq_len or 2**62
        self.dropped = len(rows) - len(self._chosen)

    def _prepare(self, records: Iterable[Any], limit: int | None) -> TokenStore:
        return prepare(records, self.tokenizer, limit, self.ignore_fields)

    def within(self, max_seq_len: int) -> Self:
        """The records cut to that many tokens, without those that then have nothing to predict."""
        _check_limit(max_seq_len)
        shorter = copy.copy(self)
        shorter._limit = min(self._limit, max_seq_len or self._limit)
        shorter._chosen = self._chosen[self._column("first_target") < shorter._limit]
        shorter.dropped += len(self) - len(shorter)
        return shorter

    def _column(self, name: str) -> np.ndarray:
        return self._store.rows[name][self._chosen]

    @property
    def lengths(self) -> np.ndarray:
        """Of the items."""
        return self._column("length").clip(max=self._limit)

    @property
    def truncated(self) -> int:
        """How many records were cut short."""
        return int((self._column("is_cut") | (self._column("length") > self._limit)).sum())

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which these records train a model to stop."""
        return list(self._store.report.stop_tokens)

    @property
    def fingerprint(self) -> str:
        """A digest of exactly the tokens and labels of the items, in their order."""
        digests = self._column("digest")
        for index in np.flatnonzero(self._column("length") > self._limit).tolist():
            digests[index] = digest_of(*self._stored(index))
        return hashlib.sha256(digests.tobytes()).hexdigest()

    def origin(self, index: int) -> str:
        """Where an item's record came from: its file and line, or its number among those that were given."""
        return self._store.origin(self._store.rows[self._chosen[index]])

    def suspects(self, tokens: int, classes: int) -> list[int]:
        """Items that may have a token or a label of `tokens` or more, or a classifier's label of `classes` or more."""
        return np.flatnonzero((self._column("largest") >= tokens) | (self._column("label") >= classes)).tolist()

    def summary(self) -> str:
        """The counts, then a line for the fields that were not used and one for each thing that a template did."""
        lines = [
            f"{len(self):,} records of {self.lengths.sum():,} tokens; {self.truncated:,} were truncated, and "
            f"{self.dropped:,} more were left out for having nothing to predict within the limit."
        ]
        report = self._store.report
        if report.unused:
            names = sorted(report.unused, key=lambda name: (-report.unused[name], name))
            listed = [f"{name!r} ({report.unused[name]:,})" for name in names[:_MOST_NAMES]]
            rest = f", and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"Fields that are not used, with their numbers of records: {', '.join(listed)}{rest}.")
        lines += [f"{count:,} records {remark}" for remark, count in sorted(report.remarks.items())]
        return "\n".join(lines).removesuffix(".")

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | Sequence) or np.ndim(index):
            part = copy.copy(self)
            part._chosen = self._chosen[index if isinstance(index, slice) else np.array(index, int)]
            part.dropped = 0
            return part
        pairs, label = self._stored(int(index))
        ids = torch.from_numpy(pairs[:, 0].astype(np.int64))
        labels = torch.from_numpy(pairs[:, 1].astype(np.int64)) if label < 0 else torch.tensor(label)
        return {"input_ids": ids, "labels": labels}

    def _stored(self, index: int) -> tuple[np.ndarray, int]:
        """An item's (length, 2) ids and labels, and a classifier's label or -1."""
        row = self._store.rows[self._chosen[index]]
        start = int(row["start"])
        return self._store.tokens[start : start + min(int(row["length"]), self._limit)], int(row["label"])


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"max_seq_len must be at least 1, not {limit}.")


def hold_out(dataset: Any, percent: float, seed: int) -> tuple[Any, Any]:
    """What is left to train on, and a random part to evaluate on. Both keep the dataset's order."""
    order = np.random.RandomState(derive_seed(seed, "held out") % 2**32).permutation(len(dataset))
    held, kept = map(np.sort, np.split(order, [int(len(dataset) * percent / 100)]))
    if isinstance(dataset, DatasetForTraining):
        return dataset[kept], dataset[held]
    return Subset(dataset, kept.tolist()), Subset(dataset, held.tolist())
