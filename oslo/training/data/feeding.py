"""What a run trains on, what it holds out, and the loader that deals its batches."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from oslo.checkpoint.generation import add_stop_tokens
from oslo.compat.wrapped import model_in
from oslo.data.blender import Items
from oslo.data.packed import DatasetForCausalLM
from oslo.families.vision import image_encoder
from oslo.parallel.data.engine import mesh_of
from oslo.runtime import isolation
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.training import vision
from oslo.training.building import check_added_tokens, length_limit, virtual_tokens
from oslo.training.config import TrainConfig
from oslo.training.data import tokenizer_setup
from oslo.training.data.dataset import DatasetForTraining, hold_out
from oslo.training.data.image_dataset import DatasetWithImages
from oslo.training.data.loader import Collate, ParallelDataLoader, pad_token_of
from oslo.training.data.packing import PackedRecords
from oslo.training.data.parts import parts_of
from oslo.training.data.vocabulary import VocabularyCheck
from oslo.training.state import TrainedModel


@dataclass
class Feed:
    held_out: Items | None  # None if there is nothing to evaluate on
    loader: ParallelDataLoader  # of what is trained on
    notes: list[str]  # for the user to read
    tokenizer: PreTrainedTokenizerBase | None  # with the config's chat template and added tokens; None if there is none


def make_feed(
    model: TrainedModel,
    config: TrainConfig,
    train: Items | None,
    held_out: Items | None,
    may_hold_out: bool,
    collate_fn: Collate | None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
) -> Feed:
    """Prepares the training and held-out data for the trainer.

    It also makes the model's generation config stop at the tokens that the data trains it to stop at.
    With `may_hold_out` and no `held_out`, `config.trainset_rate` percent of `train` is held out. `tokenizer` and
    `loss_fn` are those that the trainer was given.
    """
    base = model_in(model)
    if train is None:
        train = []
    for dataset in (train, held_out):
        _check_settings(dataset, config)
        if any(isinstance(part, DatasetWithImages) for part in parts_of(dataset)):
            vision.check_settings(config)
            if image_encoder(base) is None:
                raise ValueError(
                    f"The data is for images, but {type(base).__name__} takes none. Set images in the config."
                )
    tokenizer = getattr(train, "tokenizer", None) if tokenizer is None else tokenizer
    tokenizer = tokenizer_setup.configured(tokenizer, config)
    if config.add_tokens:
        check_added_tokens(model, base, tokenizer)

    notes = []
    vocabulary = VocabularyCheck(base, loss_fn)
    if isinstance(train, DatasetForTraining):
        train = train.within(length_limit(config, model))
        vocabulary.check_all(train)
        notes.append(f"Data: {train.summary()}.")
    if isinstance(held_out, DatasetForTraining):
        evaluated = held_out.within(length_limit(config, model))
        vocabulary.check_all(evaluated)
        notes.append(f"Evaluation data: {evaluated.summary()}.")
    if base.can_generate():
        for part in parts_of(train):
            add_stop_tokens(base.generation_config, getattr(part, "stop_tokens", ()))
    if held_out is None and may_hold_out and config.trainset_rate:
        train, held_out = hold_out(train, config.trainset_rate, config.seed)
        notes.append(f"{len(held_out):,} are held out for evaluation (trainset_rate={config.trainset_rate:g}).")

    if config.packing:
        check_packing(base, virtual_tokens(model), collate_fn)
    if config.packing and not _is_packed_already(train):
        limit = length_limit(config, model)
        train = PackedRecords(train, limit, config.seed if config.shuffle else None, vocabulary.check_batch)
        records = len(train.records)
        notes.append(f"Packed {records:,} records into {len(train):,} rows of {limit:,} tokens, {train.fill:.1%} full.")
    rows = config.train_micro_batch_size
    pad_token = pad_token_of(model.config)
    loader = ParallelDataLoader(train, rows, config.shuffle, config.seed, False, pad_token, collate_fn, mesh_of(model))
    if not isinstance(train, PackedRecords):
        vocabulary.guard(loader)
    return Feed(held_out, loader, notes, tokenizer)


def check_packing(model: PreTrainedModel, virtual_tokens: int, collate_fn: Collate | None = None) -> None:
    """`model` is the transformers model, which need have no weights."""
    if virtual_tokens:
        raise ValueError("packing does not work with virtual tokens, which only a row's first record would get.")
    if collate_fn:
        raise ValueError("packing makes its own batches, so it does not work with a collate_fn.")
    if not isinstance(task_of(model), CausalLm):
        raise ValueError(f"packing is for causal language models, which this {type(model).__name__} is not.")
    if reason := isolation.fault(model):
        raise ValueError(
            f"This {model.config.model_type} model is not known to keep packed records apart: {reason}. "
            "Leave packing out."
        )


def _is_packed_already(dataset: Items) -> bool:
    parts = parts_of(dataset)
    if not all(isinstance(part, DatasetForCausalLM) for part in parts):
        return False
    if not all(part.isolate_documents for part in parts):
        raise ValueError("With packing, make a DatasetForCausalLM with isolate_documents=True: it packs by itself.")
    return True


def _check_settings(dataset: object, config: TrainConfig) -> None:
    """The config's settings for records cannot be applied to a dataset that is tokenised already."""
    for part in parts_of(dataset):
        if not isinstance(part, DatasetForTraining):
            continue
        if part.tokenizer is not None and (setting := tokenizer_setup.lacks(part.tokenizer, config)):
            raise ValueError(
                f"The config has {setting}, but the dataset was tokenised without. "
                "Make it with the tokenizer from config.build_tokenizer()."
            )
        if config.template_date and part.template_date not in (None, config.template_date):
            raise ValueError(
                f"The config has template_date={config.template_date}, but the dataset was made for "
                f"{part.template_date}. Pass template_date=config.template_date to DatasetForTraining."
            )
        if missing := {*config.ignore_fields} - {*part.ignore_fields}:
            raise ValueError(
                f"The config's ignore_fields has {min(missing)!r}, but the dataset was made without. "
                "Pass ignore_fields=config.ignore_fields to DatasetForTraining."
            )
