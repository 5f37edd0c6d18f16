"""What a run trains on, what it holds out, and the loader that deals its batches."""

from dataclasses import dataclass
from typing import Any

from oslo.training.building import length_limit
from oslo.training.dataset import DatasetForTraining, hold_out
from oslo.training.loader import Collate, ParallelDataLoader, pad_token_of
from oslo.training.options import TrainOptions


@dataclass
class Feed:
    train: Any
    held_out: Any  # None if there is nothing to evaluate on
    loader: ParallelDataLoader
    notes: list[str]  # for the user to read


def make_feed(
    model: Any, config: TrainOptions, train: Any, held_out: Any, may_hold_out: bool, collate_fn: Collate | None
) -> Feed:
    """With `may_hold_out` and no `held_out`, `config.trainset_rate` percent of `train` is held out."""
    notes = []
    if train is None:
        train = []
    if isinstance(train, DatasetForTraining):
        train = train.within(length_limit(config, model))
        notes.append(f"Data: {train.summary()}.")
    if held_out is None and may_hold_out and config.trainset_rate:
        train, held_out = hold_out(train, config.trainset_rate, config.seed)
        notes.append(f"{len(held_out):,} are held out for evaluation (trainset_rate={config.trainset_rate:g}).")
    rows, pad_token = config.train_micro_batch_size, pad_token_of(model.config)
    loader = ParallelDataLoader(train, rows, config.shuffle, config.seed, False, pad_token, collate_fn, model.mpu)
    return Feed(train, held_out, loader, notes)
