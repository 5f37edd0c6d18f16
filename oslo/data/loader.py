"""An endless stream of batches that can be resumed."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from oslo.data.sampler import DistributedProxySampler, start_epoch
from oslo.distributed.random import derive_seed, seeded


class InfiniteDataLoader(Iterator[Any]):
    """Starts the loader's next epoch whenever one ends. Its state counts batches that were taken, not prefetched."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch = 0
        self._taken = 0
        self._batches: Iterator[Any] | None = None
        batch_sampler = getattr(loader, "batch_sampler", None)
        self._sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
        self._batch_size = 1 if batch_sampler is None else getattr(batch_sampler, "batch_size", None)
        self._parts = loader, getattr(loader, "dataset", None), batch_sampler, self._sampler
        generators = (getattr(part, "generator", None) for part in self._parts)
        self._seed = next(
            (g for g in generators if isinstance(g, torch.Generator)), torch.default_generator
        ).initial_seed()
        if hasattr(self._sampler, "generator"):
            # Its own, since a loader with lasting workers draws from a shared one in its first epoch only.
            self._sampler.generator = torch.Generator()  # type: ignore[union-attr]

    def __next__(self) -> Any:
        while True:
            self._batches = self._batches or self._start()
            for batch in self._batches:
                self._taken += 1
                return batch
            if not self._taken:
                raise ValueError(
                    f"The loader gives no batch in epoch {self.epoch}. Its dataset is empty, is smaller than one batch "
                    "with drop_last, or can be read only once."
                )
            self.epoch = self.epoch + 1
            self._taken = 0
            self._batches = None

    def _start(self) -> Iterator[Any]:
        seed = derive_seed(self._seed, self.epoch)
        skipped = self._taken
        for part in self._parts:
            start_epoch(part, self.epoch, seed)
        if isinstance(self._sampler, DistributedProxySampler):
            served, skipped = (skipped * self._batch_size, 0) if self._batch_size else (0, skipped)
            self._sampler.load_state_dict(self._sampler.state_dict() | {"served": served})
        with seeded(seed, torch.device("cpu")):  # a shuffling loader draws its order by its first batch
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
        return itertools.islice(itertools.chain(first, batches), skipped, None)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": self._taken, "seed": self._seed, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With a `DistributedProxySampler`, it goes straight to the place. Other loaders read their way there."""
        if state["settings"] != self._settings():
            raise ValueError(
                f"This state is of a loader with {state['settings']}, and this one has {self._settings()}."
            )
        self.epoch = state["epoch"]
        self._taken = state["taken"]
        self._seed = state["seed"]
        self._batches = None

    def _settings(self) -> dict[str, Any]:
        """What decides which items the batches that were taken held."""
        sampling = {name: getattr(self._sampler, name, None) for name in ("num_replicas", "seed")}
        items = len(self._sampler) if hasattr(self._sampler, "__len__") else None  # type: ignore[arg-type]
        return {"batch_size": self._batch_size, "items": items, **sampling}
