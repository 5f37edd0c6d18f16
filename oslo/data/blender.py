"""Mixes datasets in fixed proportions."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch.utils.data import Dataset


class Items(Protocol):
    """A dataset with a length and items by index: torch's, one from `datasets`, or a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class DatasetBlender(Dataset[Any]):
    """Mixes datasets by weight, into one that is as long as all of them together.

    A dataset's items are evenly spaced, so every prefix keeps to the weights: within one item for up to three datasets,
    and within `(1 + weight * datasets) / 2` for more.

    Args:
        datasets: each has a length, and items by index.
        weights: one for each dataset, in any unit. One that is weighted above its length repeats, and one below shows
            only its start. Without weights, each item appears once.
    """

    def __init__(self, datasets: Sequence[Items], weights: Sequence[float] | None = None) -> None:
        self.datasets = list(datasets)
        sizes = [len(dataset) for dataset in self.datasets]
        given = sizes if weights is None else list(weights)
        if len(given) != len(sizes) or not all(0 <= weight < math.inf for weight in given) or not sum(given):
            raise ValueError(
                f"Give a weight of 0 or more to each of the {len(sizes)} datasets, not all 0; not {given}."
            )
        if empty := [index for index, size in enumerate(sizes) if given[index] and not size]:
            raise ValueError(f"Dataset {empty[0]} is empty, but has a weight.")
        self.weights = [weight / sum(given) for weight in given]

        # A dataset's nth item is due at (n + 1/2) / weight. All are listed a little past the end, and sorted by that.
        counts = [math.ceil(weight * (sum(sizes) + len(sizes))) for weight in self.weights]
        due = [(np.arange(count) + 0.5) / weight for count, weight in zip(counts, self.weights, strict=True) if count]
        self._starts = np.cumsum([0, *counts])
        self._order = np.concatenate(due).argsort(kind="stable")[: sum(sizes)]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        listed = self._order[index]
        which = int(self._starts.searchsorted(listed, "right")) - 1
        return self.datasets[which][int(listed - self._starts[which]) % len(self.datasets[which])]
