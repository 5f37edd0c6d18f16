"""`oslo train`: from a config's files to a model in its output folder, or to a preview of what it would see."""

import itertools
import os
import re
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import ConcatDataset

from oslo.checkpoint.hub import without
from oslo.data.blender import Items
from oslo.data.packed import DatasetForCausalLM
from oslo.distributed.layout import Layout
from oslo.distributed.once import warn_once_for_job
from oslo.modeling.downloads import download
from oslo.progress import announce
from oslo.runtime.losses.tasks import IGNORED
from oslo.training import building, vision
from oslo.training.adapter_config import adapter_config
from oslo.training.checkpoints import saving, state_file
from oslo.training.config import TrainConfig
from oslo.training.data import tokenizer_setup
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.feeding import check_packing
from oslo.training.data.image_dataset import DatasetWithImages, any_images
from oslo.training.data.token_cache import RecordFiles
from oslo.training.data.vocabulary import VocabularyCheck, origin
from oslo.training.loops import is_rank_0
from oslo.training.presets import PeftType
from oslo.training.reporting import logs
from oslo.training.trainer import Trainer
from oslo.workers.launch import is_launched, run_on_ranks
from oslo.workers.signals import postponing_stop_requests

Tokenizer = transformers.PreTrainedTokenizerBase | None  # token files need none
Records = DatasetForTraining | ConcatDataset
_OPEN, _CLOSE = "⟦", "⟧"
# What a terminal would obey or reorder text by, and the marks themselves.
_UNSHOWN = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{_OPEN}{_CLOSE}]")
_CHARACTER_TOKENS = 4  # at most, as it has at most so many bytes


def main(config: TrainConfig, resume_from: str | bool | None) -> None:
    """Mistakes are found and records tokenised before any rank starts."""
    transformers.logging.set_verbosity_error()
    if Path(config.output_dir).is_file():
        raise NotADirectoryError(f"{config.output_dir} is a file. Give a folder for the output.")
    if Path(config.output_dir).resolve() == Path(config.model).resolve():
        raise ValueError("output_dir is the model's own folder, which the result would replace. Choose another.")
    other = "adapter_config.json" if config.peft_type == PeftType.ALL else "config.json"
    if Path(config.output_dir, other).exists():  # a loader would have to choose between a model and an adapter
        raise ValueError(f"{config.output_dir} has another kind of result, with {other}. Choose another output_dir.")
    if isinstance(resume_from, str):
        state_file.find(Path(resume_from))
    logs.destinations(config)
    config = saving.with_resumed_date(config, resume_from)
    config = _with_images_settled(config)
    if isinstance(resume_from, str):
        config = building.with_resumed_targets(config, building.checked_outline(config), Path(resume_from))
    tokenizer, limit, vocabulary = _examine(config)
    data = _datasets(config, tokenizer, limit)
    for dataset in data:
        vocabulary.check_all(dataset)

    ranks = config.ranks_to_start()
    if is_launched() or ranks == 1:
        _train(config, tokenizer, data, resume_from)
    else:
        download(config.model, building.model_arguments(config))
        config = config.model_copy(update={"model_args": without(config.model_args, "force_download")})
        announce(f"Starting {ranks} ranks")
        timeout = Layout(timeout=config.model_args.get("timeout", Layout.timeout)).timeout
        run_on_ranks(ranks, _train, config, tokenizer, data, resume_from, timeout=timeout)


def preview(config: TrainConfig, count: int) -> None:
    """Prints the first records as the model sees them. It reads no others and no weights, and writes nothing."""
    transformers.logging.set_verbosity_error()
    config = _with_images_settled(config)
    tokenizer, limit, _ = _examine(config)
    if any(map(_token_prefix, config.data)):
        dataset = _read(config, config.data, tokenizer, limit)
    else:
        dataset = _first_records(config, tokenizer, limit, count)
    if not is_rank_0():
        return
    print_preview(dataset, count, tokenizer)
    if isinstance(dataset, DatasetForTraining):
        print(f"\nRead for this preview: {dataset.summary()}.")


def _first_records(config: TrainConfig, tokenizer: Tokenizer, limit: int, count: int) -> DatasetForTraining:
    """At least `count` that have something to predict, if the data has so many."""
    files = RecordFiles(config.data, config.data_format, config.data_encoding)
    taken = count
    while True:
        dataset = _records(config, itertools.islice(files, taken), tokenizer, limit)
        if len(dataset) >= count or len(dataset) + dataset.dropped < taken:
            return dataset
        taken *= 2


def _with_images_settled(config: TrainConfig) -> TrainConfig:
    """For a vision-language model, looks through the data for an image, unless the config says."""
    building.check_source(config)
    names = [name for name in (*config.data, *config.eval_data) if not _token_prefix(name)]
    if config.images is None and names and vision.is_vision_model(config):
        files = RecordFiles(names, config.data_format, config.data_encoding)
        config = config.model_copy(update={"images": any_images(files, config.ignore_fields) or None})
    if config.images:
        vision.check_settings(config)
    return config


def _records(config: TrainConfig, records: Iterable[Any], tokenizer: Tokenizer, limit: int) -> DatasetForTraining:
    options = limit, config.ignore_fields, config.template_date
    if not config.images:
        return DatasetForTraining(records, tokenizer, *options)
    if tokenizer is None:
        raise ValueError(f"Records with images need a tokenizer, and {config.model} has none. Name one in tokenizer.")
    return DatasetWithImages(records, vision.build_processor(config, tokenizer), *options)


def _examine(config: TrainConfig) -> tuple[Tokenizer, int, VocabularyCheck]:
    """What the data needs to know, from the model's config: the tokenizer, a record's most tokens, the vocabulary."""
    whole = building.checked_outline(config)
    adapter = None if config.adapter else adapter_config(config, whole)
    reserved = getattr(adapter, "num_virtual_tokens", 0)
    if config.packing:
        check_packing(whole, reserved)
    tokenizer = tokenizer_setup.build_tokenizer(config)
    if size := building.grown_vocabulary(config, whole, tokenizer):
        whole.resize_token_embeddings(size, mean_resizing=False)
    return tokenizer, building.length_limit(config, whole, reserved), VocabularyCheck(whole)


def _token_prefix(name: str) -> str | None:
    prefix = re.sub(r"\.(bin|idx)$", "", name)
    return prefix if prefix != name or (os.path.isfile(f"{name}.idx") and not os.path.isfile(name)) else None


def _read(config: TrainConfig, names: list[str], tokenizer: Tokenizer, limit: int, **part: Any) -> Records:
    """`part` selects documents of token files."""
    prefixes = list(map(_token_prefix, names))
    if all(prefixes):
        options: dict[str, Any] = part | {"isolate_documents": config.packing}
        return ConcatDataset([DatasetForCausalLM(str(prefix), limit, **options) for prefix in dict.fromkeys(prefixes)])
    if any(prefixes):
        raise ValueError("The data has both token files and other files. Give one kind.")
    files = RecordFiles(names, config.data_format, config.data_encoding)
    dataset = _records(config, files, tokenizer, limit)
    if not len(dataset):
        raise ValueError(f"{', '.join(names)}: no record has anything to predict within {limit} tokens.")
    return dataset


def _datasets(config: TrainConfig, tokenizer: Tokenizer, limit: int) -> tuple[Records, Records | None]:
    """To train on, and to evaluate on. If the second is None, the trainer holds some records out."""
    read = partial(_read, config, tokenizer=tokenizer, limit=limit)
    if config.eval_data:
        return read(config.data), read(config.eval_data)
    if config.trainset_rate and all(map(_token_prefix, config.data)):  # by document, so that none is in both
        edge = 1 - config.trainset_rate / 100
        return read(config.data, end_weight=edge), read(config.data, split_type="held-out", start_weight=edge)
    return read(config.data), None


def _train(
    config: TrainConfig, tokenizer: Tokenizer, data: tuple[Records, Records | None], resume_from: str | bool | None
) -> None:
    transformers.logging.set_verbosity_error()
    warn_once_for_job()
    announce(f"Loading {config.model}")
    trainer = Trainer(config.build_model(), config, data[0], eval_dataset=data[1], tokenizer=tokenizer)
    if is_rank_0():
        unit = "rows" if config.packing else "records"
        print(f"{trainer.total_steps:,} steps of {trainer.global_batch_size} {unit}.")
    trainer.train(resume_from)
    with postponing_stop_requests():  # or an earlier run's config could be left beside this run's model
        announce("Saving the result")
        trainer.save_model()
        if is_rank_0():
            stored = config.model_copy(update={"model_args": without(config.model_args, "token")})
            stored.to_file(Path(config.output_dir, "train_config.yaml"))
    if is_rank_0():
        print(f"Saved the {'adapter' if hasattr(trainer.model, 'peft_config') else 'model'} in {config.output_dir}.")


def print_preview(dataset: Items, count: int, tokenizer: Tokenizer) -> None:
    _show(f"Trained tokens are between {_OPEN} and {_CLOSE}.")
    for index in range(_items_of_first(dataset, count)):
        item = dataset[index]
        ids = item["input_ids"].tolist()
        labels = item["labels"]
        is_trained = [False] * len(ids)
        if labels.ndim:
            is_trained[1:] = (labels[1:] != IGNORED).tolist()  # nothing predicts the first
        label = "" if labels.ndim else f", with the label {int(labels)}"
        _show(f"\n{_as_text(origin(dataset, index))}: {len(ids):,} tokens, {sum(is_trained):,} trained{label}")
        _show(_marked(ids, is_trained, tokenizer))


def _items_of_first(dataset: Items, count: int) -> int:
    """How many items the first `count` records give."""
    if not isinstance(dataset, DatasetForTraining):
        return min(count, len(dataset))
    records = itertools.groupby(dataset.record_numbers)
    return sum(len(list(items)) for _, items in itertools.islice(records, count))


def _marked(ids: list[int], is_trained: list[bool], tokenizer: Tokenizer) -> str:
    """Each run is decoded after the one before it, on which its first space depends."""
    pieces = []
    context = shown = end = 0  # the tokens from `context` to `shown` are the last that gave any text
    for trained, run in itertools.groupby(is_trained):
        end += len(list(run))
        reached = _whole_characters(ids, context, shown, end, tokenizer)
        before = _decoded(ids[context:shown], tokenizer)
        piece = _as_text(_decoded(ids[context:reached], tokenizer)[len(before) :])
        pieces.append(f"{_OPEN}{piece}{_CLOSE}" if trained else piece)
        if reached > shown:
            context, shown = shown, reached
    return "".join(pieces)


def _whole_characters(ids: list[int], context: int, start: int, end: int, tokenizer: Tokenizer) -> int:
    """Where to end the run from `start`, so that a character which it shares with the next run goes to that one."""
    candidates = range(end, max(end - _CHARACTER_TOKENS, start - 1), -1) if end < len(ids) else ()
    return next((stop for stop in candidates if not _decoded(ids[context:stop], tokenizer).endswith("\ufffd")), end)


def _decoded(ids: list[int], tokenizer: Tokenizer) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _as_text(text: str) -> str:
    return _UNSHOWN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
