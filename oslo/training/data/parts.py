"""Looks through a `Subset`, a `ConcatDataset` or a `DatasetBlender`, at the datasets that it draws its items from."""

import copy
import datetime
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from oslo.data.blender import DatasetBlender
from oslo.training.data.dataset import DatasetForTraining


def parts_of(dataset: object) -> list[Any]:
    if isinstance(dataset, Subset):
        return parts_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset | DatasetBlender):
        return [part for inner in dataset.datasets for part in parts_of(inner)]
    return [dataset]


def template_dates(*datasets: object) -> set[datetime.date]:
    """Those that chat templates have written into their records."""
    parts = (part for dataset in datasets for part in parts_of(dataset) if isinstance(part, DatasetForTraining))
    return {part.template_date for part in parts if part.template_date}


def on_date(dataset: Any, date: datetime.date | None) -> Any:
    """The dataset as it would have been made on that day, as far as it can be made again."""
    if date is None or template_dates(dataset) <= {date}:
        return dataset
    if isinstance(dataset, DatasetForTraining):
        return dataset.on_date(date)
    remade = copy.copy(dataset)
    if isinstance(dataset, Subset):
        remade.dataset = on_date(dataset.dataset, date)
    else:
        remade.datasets = [on_date(inner, date) for inner in dataset.datasets]
    if isinstance(remade, ConcatDataset):
        remade.cumulative_sizes = remade.cumsum(remade.datasets)
    return remade


def truncated_and_dropped(dataset: object) -> tuple[int, int]:
    """How many of its records lost their end, and how many more were left out."""
    if isinstance(dataset, Subset) and isinstance(dataset.dataset, DatasetForTraining):
        dataset = dataset.dataset[list(dataset.indices)]
    if isinstance(dataset, DatasetForTraining):
        return dataset.truncated, dataset.dropped
    if not isinstance(dataset, Subset | ConcatDataset | DatasetBlender):
        return 0, 0
    inner = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
    truncated, dropped = zip(*map(truncated_and_dropped, inner), strict=True)
    return sum(truncated), sum(dropped)
