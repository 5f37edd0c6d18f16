"""Deals a data loader's batches to the replicas, so that together they get the batches of one process.

No record is repeated to fill the last global batch of an epoch. A replica for which nothing is left there gets a
filler batch, since it must still take part in the step, and its results are left out.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderStateMixin, SkipBatchSampler, prepare_data_loader
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, Sampler
from transformers.trainer_pt_utils import LengthGroupedSampler, find_batch_size

from oslo.compat.mixins import add_mixin


def for_replica(loader: DataLoader, accelerator: Accelerator, needs_even_batches: bool) -> Any:
    """This replica's loader. Every rank of the replica reads the same batches from it."""
    if hasattr(loader, "gradient_state"):  # it is prepared already
        return loader
    config = accelerator.dataloader_config
    if isinstance(loader.dataset, IterableDataset) and not needs_even_batches:
        if config.split_batches and accelerator.num_processes > 1:
            raise ValueError(
                "split_batches does not work on an iterable dataset with a parallel model. Leave it out, and divide "
                "the batch size by the number of replicas."
            )
        return ReplicaStream(loader, accelerator)

    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        split_batches=config.split_batches,
        put_on_device=True,
        rng_types=list(accelerator.rng_types),
        dispatch_batches=False,
        even_batches=needs_even_batches,
        use_seedable_sampler=config.use_seedable_sampler,
        data_seed=config.data_seed,
        non_blocking=config.non_blocking,
    )
    if (shard := _shard_in(prepared)) is not None and not needs_even_batches:
        add_mixin(shard, _EndsWithFiller)
    return prepared


def ends_with_filler(loader: Any) -> bool:
    """For a loader that has read its last batch: whether that is a filler."""
    return getattr(loader if isinstance(loader, ReplicaStream) else _shard_in(loader), "ends_with_filler", False)


def _shard_in(loader: Any) -> BatchSamplerShard | None:
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        while isinstance(sampler, SkipBatchSampler):
            sampler = sampler.batch_sampler
        if isinstance(sampler, BatchSamplerShard):
            return sampler
    return None


class _EndsWithFiller(BatchSamplerShard):
    """For a shard without `even_batches`. It has as many batches as the first replica's."""

    ends_with_filler = False

    def set_epoch(self, epoch: int) -> None:
        """In a resumed epoch, accelerate does not reach the samplers through the wrapper that skips batches."""
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def __len__(self) -> int:
        if self.split_batches or self.drop_last:
            return super().__len__()
        return math.ceil(len(self.batch_sampler) / self.num_processes)

    def __iter__(self) -> Iterator[list[int]]:
        self.ends_with_filler = False
        count = 0
        indices = [0]
        for indices in super().__iter__():
            count += 1
            yield indices
        if count < len(self):
            self.ends_with_filler = True
            yield indices


class ReplicaStream(DataLoaderStateMixin):
    """For an iterable dataset. Every rank reads all the batches and keeps its replica's, so all see where they end."""

    def __init__(self, loader: DataLoader, accelerator: Accelerator, skipped: int = 0) -> None:
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.gradient_state = GradientState()
        self.ends_with_filler = False
        self._loader = loader
        self._accelerator = accelerator
        self._skipped = skipped

    def skipping(self, batches: int) -> "ReplicaStream":
        return ReplicaStream(self._loader, self._accelerator, batches)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        rounded = math.floor if self._loader.drop_last else math.ceil
        return rounded(len(self._loader) / self._accelerator.num_processes) - self._skipped

    def _global_batches(self) -> Iterator[list[Any]]:
        """Each is a list with a batch for each replica. The last may be shorter."""
        batches = iter(self._loader)
        replicas = self._accelerator.num_processes
        while group := list(islice(batches, replicas)):
            if len(group) == replicas or not self._loader.drop_last:
                yield group

    def __iter__(self) -> Iterator[Any]:
        replica = self._accelerator.process_index
        groups = islice(self._global_batches(), self._skipped, None)
        self.begin()
        self.ends_with_filler = False
        upcoming = next(groups, None)
        while (group := upcoming) is not None:
            upcoming = next(groups, None)
            if upcoming is None:
                self.end_of_dataloader = True
                self.ends_with_filler = replica >= len(group)
                self.remainder = sum(find_batch_size(batch) or 0 for batch in group)
            batch = group[0 if self.ends_with_filler else replica]
            yield send_to_device(batch, self._accelerator.device, non_blocking=self._accelerator.non_blocking)
        self.end()


class GroupedByEpoch(Sampler[int]):
    """Groups by length over the global batch, in an order that depends on the seed and the epoch alone.

    The Trainer's sampler draws from the global generator, whose state depends on the layout and is lost on resuming.
    """

    def __init__(self, sampler: LengthGroupedSampler, replicas: int, seed: int) -> None:
        self._lengths = sampler.lengths
        self._batch_size = sampler.batch_size * replicas
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return iter(LengthGroupedSampler(self._batch_size, lengths=self._lengths, generator=generator))
