"""Records for fine-tuning, tokenised once."""

import copy
import datetime
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter, methodcaller
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset
from transformers import PreTrainedTokenizerBase

from oslo.data.blender import Items
from oslo.data.chat_template import today
from oslo.distributed.random import derive_seed
from oslo.training.data.token_cache import RecordFiles, prepare
from oslo.training.data.token_store import TokenStore, digest_of

_MOST_NAMES = 30  # of unused fields, in the summary


class DatasetForTraining(Dataset[Any]):
    """Tokenises records for fine-tuning.

    An item is `input_ids` and `labels`. A slice is a dataset, which shares this one's memory. A chat gives
    several items if its template rewrites earlier turns, so that each turn is trained as it would be generated.

    Many records are tokenised on all cores, once for the ranks of a machine, into a cache that a later run reuses.

    Args:
        dataset: records of plain text, of a prompt with its answer, of a chat in any common format, or of tokens.
            docs/data.md lists the forms.
        tokenizer: the model's. Records of tokens need none.
        max_seq_len: longer records lose their end. The trainer applies its config's limit as well.
        ignore_fields: fields to train without, at any depth of a record. One that changes a record's meaning and cannot
            be honoured, such as a video, is refused unless it is listed here.
        template_date: what a chat template takes for today's date. By default it is today, and the trainer changes it
            to that of a run which it resumes.

    Attributes:
        dropped: how many records were left out, because they have nothing to predict, or nothing within the limit.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_seq_len: int | None = None,
        ignore_fields: Iterable[str] = (),
        template_date: datetime.date | str | None = None,
    ) -> None:
        if isinstance(dataset, str | dict):
            raise TypeError(f"DatasetForTraining takes a list of records, not a {type(dataset).__name__}.")
        _check_limit(max_seq_len)
        self.tokenizer = tokenizer
        self.ignore_fields = [ignore_fields] if isinstance(ignore_fields, str) else list(ignore_fields)
        self._first_limit = max_seq_len
        self._fill(dataset, datetime.date.fromisoformat(str(template_date)) if template_date else today())
        is_read_once = isinstance(dataset, Iterator) or (isinstance(dataset, RecordFiles) and dataset.has_pipe)
        may_change_date = self.template_date and not template_date and not is_read_once
        self._records = dataset if may_change_date else None

    def _fill(self, records: Iterable[Any], date: datetime.date) -> None:
        self._store = self._prepare(records, self._first_limit, date)
        # All else about a record stays in the store, which the ranks share.
        rows = self._store.rows
        self._chosen = np.flatnonzero(rows["first_target"] < rows["length"])
        self._limit = self._first_limit or 2**62
        self._selections: tuple[Any, ...] = ()  # the calls that lead from the whole dataset to this one
        self.dropped = len(rows) - len(self._chosen)

    def _prepare(self, records: Iterable[Any], limit: int | None, date: datetime.date) -> TokenStore:
        return prepare(records, self.tokenizer, limit, self.ignore_fields, date)

    @property
    def template_date(self) -> datetime.date | None:
        """None unless the chat template reads the date."""
        date = self._store.report.date
        return datetime.date.fromisoformat(date) if date else None

    @property
    def differs_from_first_release(self) -> bool:
        """Whether oslo 0.1 may have made other items of the records. It divided no chat, and noted no date."""
        return bool(self.template_date or self._store.rows["part"].any())

    def on_date(self, date: datetime.date) -> Self:
        """As it would have been on that day. It stays as it is if it was given a date, or cannot be read again."""
        if self._records is None or date == self.template_date:
            return self
        remade = copy.copy(self)
        remade._fill(self._records, date)
        for selection in self._selections:
            remade = selection(remade)
        return remade

    def _selected(self, selection: Any) -> Self:
        part = copy.copy(self)
        if self._records is not None:
            part._selections += (selection,)
        return part

    def within(self, max_seq_len: int) -> Self:
        """The records cut to that many tokens, without those that then have nothing to predict."""
        _check_limit(max_seq_len)
        shorter = self._selected(methodcaller("within", max_seq_len))
        shorter._limit = min(self._limit, max_seq_len or self._limit)
        shorter._chosen = self._chosen[self._column("first_target") < shorter._limit]
        shorter.dropped += len(self) - len(shorter)
        return shorter

    def last_sequences(self) -> Self:
        """One item for each record: of a chat that gives several, the last."""
        last = self._selected(methodcaller("last_sequences"))
        is_followed = np.diff(self.record_numbers, append=-1) == 0
        is_followed[:-1] &= np.diff(self._column("part")) > 0  # as against the same item twice
        last._chosen = self._chosen[~is_followed]
        return last

    @property
    def record_numbers(self) -> np.ndarray:
        """For each item, its record's place among those that were given."""
        return np.cumsum(self._store.rows["part"] == 0)[self._chosen] - 1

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
        """Describes what became of the records.

        Returns:
            The counts, then a line for the fields that were not used and one for each thing that a template did.
        """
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
            part = self._selected(itemgetter(index))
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


def _record_numbers(dataset: Any) -> np.ndarray:
    """For each item, a number that it shares with the other sequences of its record."""
    if isinstance(dataset, DatasetForTraining):
        return dataset.record_numbers
    if isinstance(dataset, Subset):
        return _record_numbers(dataset.dataset)[np.array(dataset.indices, int)]
    if isinstance(dataset, ConcatDataset):
        parts = dataset.datasets
        return np.concatenate([_record_numbers(part) * len(parts) + index for index, part in enumerate(parts)])
    return np.arange(len(dataset))


def hold_out(dataset: Any, percent: float, seed: int) -> tuple[Items, Items]:
    """What is left to train on, and a random part to evaluate on. Both keep the dataset's order.

    The sequences of a chat stay together, since each has the answers of those before it.
    """
    numbers = _record_numbers(dataset)
    records = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
    order = np.random.RandomState(derive_seed(seed, "held out") % 2**32).permutation(len(records))
    is_held = np.isin(numbers, records[order[: int(len(records) * percent / 100)]])
    held, kept = np.flatnonzero(is_held), np.flatnonzero(~is_held)
    if isinstance(dataset, DatasetForTraining):
        return dataset[kept], dataset[held]
    return Subset(dataset, kept.tolist()), Subset(dataset, held.tolist())
