"""`oslo train`: from a config's files to a model in its output folder."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import ConcatDataset
from tqdm import tqdm

from oslo.checkpoint.source import open_weights, read_tokenizer
from oslo.data.packed import DatasetForCausalLM
from oslo.data.records import RecordReader
from oslo.modeling.build import HUB_OPTIONS
from oslo.training import building, checkpoints, logs
from oslo.training.adapter_config import adapter_config
from oslo.training.config import TrainConfig
from oslo.training.dataset import DatasetForTraining
from oslo.training.loops import is_rank_0
from oslo.training.presets import PeftType
from oslo.training.tokenizing import FORMS, KEYS
from oslo.training.trainer import Trainer
from oslo.workers.launch import is_launched, run_on_ranks


def main(config: TrainConfig, resume_from: str | bool | None) -> None:
    """Mistakes are found, files downloaded and records tokenised once, before any rank starts."""
    _be_quiet()
    if Path(config.output_dir).is_file():
        raise NotADirectoryError(f"{config.output_dir} is a file. Give a folder for the output.")
    if Path(config.output_dir).resolve() == Path(config.model).resolve():
        raise ValueError("output_dir is the model's own folder, which the result would replace. Choose another.")
    other = "adapter_config.json" if config.peft_type == PeftType.ALL else "config.json"
    if Path(config.output_dir, other).exists():  # a loader would have to choose between a model and an adapter
        raise ValueError(f"{config.output_dir} has another kind of result, with {other}. Choose another output_dir.")
    if isinstance(resume_from, str):
        checkpoints.find(Path(resume_from))
    logs.destinations(config)
    whole = building.checked_outline(config)
    adapter = None if config.adapter else adapter_config(config, whole)
    limit = building.length_limit(config, whole, getattr(adapter, "num_virtual_tokens", 0))
    hub = {name: value for name, value in config.model_args.items() if name in HUB_OPTIONS}
    tokenizer = read_tokenizer(config.tokenizer, {}) if config.tokenizer else read_tokenizer(config.model, hub)
    if config.tokenizer and tokenizer is None:  # the model may lack one, which token files do not need
        raise ValueError(f"There is no tokenizer at {config.tokenizer}.")
    data = _datasets(config, tokenizer, limit)
    open_weights(config.model, hub, config.model_args.get("variant"), None)

    replica = config.tp_size * config.pp_size
    ranks = replica * (config.dp_size or max(1, torch.cuda.device_count() // replica))
    if is_launched() or ranks == 1:
        _train(config, tokenizer, data, resume_from)
    else:
        print(f"Starting {ranks} ranks...", flush=True)
        run_on_ranks(ranks, _train, config, tokenizer, data, resume_from)


def _be_quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _token_prefix(name: str) -> str | None:
    prefix = re.sub(r"\.(bin|idx)$", "", name)
    return prefix if prefix != name or (os.path.isfile(f"{name}.idx") and not os.path.isfile(name)) else None


def _datasets(config: TrainConfig, tokenizer: Any, limit: int) -> tuple[Any, Any]:
    """To train on, and to evaluate on. If the second is None, the trainer holds some records out."""

    def read(names: list[str], **part: Any) -> Any:
        prefixes = list(map(_token_prefix, names))
        if all(prefixes):
            parts = [DatasetForCausalLM(str(prefix), limit, **part) for prefix in dict.fromkeys(prefixes)]
            return ConcatDataset(parts)
        if any(prefixes):
            raise ValueError("The data has both token files and other files. Give one kind.")
        records = RecordReader(KEYS, config.data_format, config.data_encoding, forms=FORMS).read(names)
        shown = tqdm(records, "Tokenising", unit=" records", delay=2, leave=False, disable=not is_rank_0())
        dataset = DatasetForTraining(shown, tokenizer, limit)
        if not len(dataset):
            raise ValueError(f"{', '.join(names)}: no record has anything to predict within {limit} tokens.")
        return dataset

    if config.eval_data:
        return read(config.data), read(config.eval_data)
    if config.trainset_rate and all(map(_token_prefix, config.data)):  # by document, so that none is in both
        edge = 1 - config.trainset_rate / 100
        return read(config.data, end_weight=edge), read(config.data, split_type="held-out", start_weight=edge)
    return read(config.data), None


def _train(config: TrainConfig, tokenizer: Any, data: tuple[Any, Any], resume_from: str | bool | None) -> None:
    _be_quiet()
    trainer = Trainer(config.build_model(), config, data[0], eval_dataset=data[1], tokenizer=tokenizer)
    if is_rank_0():
        mesh = trainer.model.mpu
        layout = f"tensor x pipeline x data = {mesh.tensor.size} x {mesh.pipeline.size} x {mesh.data.size}"
        print(f"{trainer.total_steps:,} steps of {trainer.global_batch_size} records on {mesh.device.type}, {layout}.")
    trainer.train(resume_from)
    trainer.save_model()
    if is_rank_0():
        config.model_copy(update={"model_args": {k: v for k, v in config.model_args.items() if k != "token"}}).to_file(
            Path(config.output_dir, "train_config.yaml")
        )
        print(f"Saved the {'adapter' if hasattr(trainer.model, 'peft_config') else 'model'} in {config.output_dir}.")
