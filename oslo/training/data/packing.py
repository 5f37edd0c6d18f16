"""Packs whole records into rows, by best fit. Position ids that restart keep attention inside each record."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from oslo.data.blender import Items
from oslo.distributed.random import derive_seed
from oslo.runtime.losses.tasks import IGNORED
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.loader import Check, pad
from oslo.training.data.token_store import digest_of


def best_fit(lengths: np.ndarray, capacity: int, order: np.ndarray) -> np.ndarray:
    """Each record's row, by best-fit decreasing: the longest goes first, into the fullest row that has room for it.

    Records of one length are taken in the given order. One that is longer than a row gets a row to itself.
    """
    row_of = np.empty(len(lengths), np.int64)
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of that, in order
    row_count = 0
    for record in order[np.argsort(-lengths[order], kind="stable")]:
        length = int(lengths[record])
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = row_count, capacity
            row_count += 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        row_of[record] = row
        if (left := room - length) > 0:
            if left not in rows_by_room:
                insort(rooms, left)
            rows_by_room.setdefault(left, []).append(row)
    return row_of


class PackedRecords(Dataset[dict[str, Tensor]]):
    """An item is `input_ids`, `position_ids` and `labels`. A record's first token has no label.

    Args:
        records: items of `input_ids` and `labels`, with or without an `attention_mask`.
        seed: decides which records of one length share a row. None takes them in their order.
        check: gets each item of a dataset that has to be read, as a batch of one.

    Attributes:
        fill: the share of the rows' room that tokens take.
        fingerprint: a digest of exactly what the items hold, in their order.
    """

    def __init__(self, records: Items, capacity: int, seed: int | None = None, check: Check | None = None) -> None:
        self.records = records
        self.tokenizer = getattr(records, "tokenizer", None)
        if isinstance(records, DatasetForTraining):
            lengths, fingerprint = records.lengths, records.fingerprint
        else:
            lengths, fingerprint = _measured(records, check)
        order = np.arange(len(lengths))
        if seed is not None:
            np.random.RandomState(derive_seed(seed, "packing") % 2**32).shuffle(order)
        row_of = best_fit(lengths, capacity, order)

        # Rows are numbered by their first records, so that an unshuffled run does not go from long ones to short.
        first_records = np.unique(row_of, return_index=True)[1]
        row_of = np.argsort(np.argsort(first_records))[row_of]
        self._members = np.argsort(row_of, kind="stable").astype("<i8")
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(row_of))]).astype("<i8")
        self.fill = float(lengths.clip(max=capacity).sum()) / max(len(self) * capacity, 1)
        content = fingerprint.encode() + self._members.tobytes() + self._edges.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()

    def __len__(self) -> int:
        return len(self._edges) - 1

    def members(self, index: int) -> list[int]:
        """The indices of the records in a row."""
        index = range(len(self))[index]
        return self._members[self._edges[index] : self._edges[index + 1]].tolist()

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        items = [_unpadded(self.records[member]) for member in self.members(index)]
        ids, labels = (torch.cat([item[name] for item in items]) for name in ("input_ids", "labels"))
        positions = torch.cat([torch.arange(len(item["input_ids"])) for item in items])
        return {"input_ids": ids, "position_ids": positions, "labels": labels.masked_fill(positions == 0, IGNORED)}


def _measured(records: Items, check: Check | None) -> tuple[np.ndarray, str]:
    """The items' lengths, and a digest of them all."""
    lengths = np.empty(len(records), np.int64)
    digest = hashlib.sha256()
    for index in range(len(records)):
        item = _unpadded(records[index])
        if check:
            check(pad([item]), records, [index])
        lengths[index] = len(item["input_ids"])
        digest.update(digest_of(torch.stack([*item.values()], 1).cpu().numpy()).to_bytes(8, "little"))
    return lengths, digest.hexdigest()


def _unpadded(item: Any) -> dict[str, Tensor]:
    if not isinstance(item, Mapping) or not {"input_ids", "labels"} <= item.keys():
        raise ValueError("packing needs items with input_ids and labels. Put records of text in a DatasetForTraining.")
    others = {key for key, value in item.items() if not isinstance(value, str)}
    if others := others - {"input_ids", "labels", "attention_mask"}:
        raise ValueError(f"packing joins input_ids and labels, and cannot keep the items' {min(others)}.")
    ids, labels = (torch.as_tensor(item[name]).long() for name in ("input_ids", "labels"))
    if ids.ndim != 1 or ids.shape != labels.shape:
        raise ValueError("packing needs a label for each token of an item.")
    is_real = torch.as_tensor(item["attention_mask"]).bool() if "attention_mask" in item else slice(None)
    return {"input_ids": ids[is_real], "labels": labels[is_real]}
