"""Deals padded batches out to the replicas, in an order that does not depend on the layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from oslo.data.blender import Items
from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh, data_parallel_place
from oslo.distributed.random import derive_seed
from oslo.distributed.shard import split_evenly
from oslo.families.image_inputs import joined_images
from oslo.runtime.losses.tasks import IGNORED

Collate = Callable[[list[Any]], Mapping[str, Any]]
Check = Callable[[Mapping[str, Any], Any, Sequence[int]], None]  # of a batch, its dataset and its items' indices


def pad_token_of(config: PreTrainedConfig) -> int:
    """Classifiers find a row's end by the config's. To the others, a masked token is nothing."""
    token = getattr(config.get_text_config(), "pad_token_id", None)
    return token if isinstance(token, int) and token >= 0 else 0


def pad(items: Sequence[Mapping[str, Any]], token: int = 0, side: str = "right") -> dict[str, Tensor]:
    """Stacks the items' numbers, and adds an attention mask if they have neither one nor positions.

    Images beside tokens are joined end to end, as a processor gives them, since an item may have any number.
    """
    if not isinstance(items[0], Mapping) or all(isinstance(value, str) for value in items[0].values()):
        raise ValueError("A dataset's items must be dicts of token ids. Put records of text in a DatasetForTraining.")
    images = joined_images(items)
    keys = [key for key, value in items[0].items() if not isinstance(value, str) and key not in images]
    columns = {key: [torch.as_tensor(item[key]) for item in items] for key in keys}
    if "input_ids" in columns and not {"attention_mask", "position_ids"} & columns.keys():
        columns["attention_mask"] = list(map(torch.ones_like, columns["input_ids"]))
    fillers = {"input_ids": token, "labels": IGNORED}
    return images | {
        key: pad_sequence(values, True, fillers.get(key, 0), side) if values[0].ndim else torch.stack(values)
        for key, values in columns.items()
    }


def tokens_in(batch: Mapping[str, Tensor]) -> int:
    """Without padding. In packed rows, that is what follows the last position above 0."""
    if "attention_mask" in batch:
        return int(batch["attention_mask"].sum())
    if "position_ids" in batch and batch["position_ids"].ndim == 2:
        return int((batch["position_ids"].flip(-1).cumsum(-1) > 0).sum())
    return batch["input_ids"].numel() if "input_ids" in batch else len(next(iter(batch.values())))


@dataclass(eq=False, repr=False)
class ParallelDataLoader:
    """Pads records into batches, and gives each replica its share.

    The ranks of one replica get the same batches, and all replicas get equally many.

    The last records are shared out evenly. If there are fewer than replicas, one is repeated. A finished pass starts
    the next epoch, in a new order.

    Args:
        dataset: has a length, and items by index.
        batch_size: for one replica.
        shuffle, seed: whether the order is random, and what decides it together with the epoch.
        drop_last: leaves out the last records if they do not fill a batch on every replica.
        pad_token_id: fills the ends of shorter rows.
        collate_fn: replaces the padding.
        mpu: by default, that of the last model that was built in this process; without one, each rank is a replica.
    """

    dataset: Items
    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    drop_last: bool = False
    pad_token_id: int = 0
    collate_fn: Collate | None = None
    mpu: Mesh | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            kind = type(self.dataset).__name__
            raise TypeError(f"The dataset must have a length and items by index, as a {kind} has not.")
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise ValueError(f"batch_size must be a whole number of at least 1, not {self.batch_size!r}.")
        self.epoch = 0
        self.check: Check | None = None  # what it raises on one replica is raised on all
        self._order: tuple[int, np.ndarray] | None = None  # with its epoch

    @property
    def _place(self) -> tuple[int, int]:
        return (self.mpu.data.rank, self.mpu.data.size) if self.mpu else data_parallel_place()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def steps(self, parts: int = 1) -> int:
        """In an epoch, if each takes so many batches from each replica."""
        whole, rest = divmod(len(self.dataset), self.batch_size * parts * self._place[1])
        return whole + 1 if rest and not self.drop_last else whole

    def step(self, epoch: int, step: int, parts: int = 1) -> list[tuple[dict[str, Any], bool]]:
        """This replica's batches, each with whether it counts: one that only keeps the replicas in step does not."""
        rank, replicas = self._place
        size = self.batch_size * parts * replicas
        indices = self._indices(epoch)[step * size :][:size].tolist()
        shares = [indices[share.start : share.stop] for share in split_evenly(len(indices), parts * replicas)]
        with failing_together(self.mpu.data) if self.check and self.mpu else nullcontext():
            return [(self._batch(share or indices[:1]), bool(share)) for share in shares[rank::replicas]]

    def _indices(self, epoch: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self.dataset))
            if self.shuffle:
                generator = np.random.RandomState(derive_seed(self.seed, epoch) % 2**32)  # whose stream never changes
                generator.shuffle(order)
            self._order = epoch, order
        return self._order[1]

    def _batch(self, indices: list[int]) -> dict[str, Any]:
        items = [self.dataset[index] for index in indices]
        batch = dict(self.collate_fn(items)) if self.collate_fn else pad(items, self.pad_token_id)
        if self.check:
            self.check(batch, self.dataset, indices)
        return batch

    def __len__(self) -> int:
        return self.steps()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch = self.epoch
        for step in range(len(self)):
            yield self.step(epoch, step)[0][0]
        self.epoch = epoch + 1
