"""Asks a model that is in training for an answer, and leaves the training as it was."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from oslo.checkpoint import generation
from oslo.distributed.random import seeded
from oslo.runtime.losses.tasks import IGNORED
from oslo.training import precision
from oslo.training.building import positions
from oslo.training.config import TrainConfig
from oslo.training.state import TrainedModel


@contextmanager
def evaluating(model: TrainedModel, config: TrainConfig, seed: int) -> Iterator[None]:
    """Leaves each module's mode, and the caller's random streams, as they were."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), seeded(seed, model.device), precision.autocast(config, model.eval()):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def prompt_room(model: TrainedModel, new_tokens: int) -> int:
    if (room := positions(model) - new_tokens) < 1:
        raise ValueError(f"This model has {positions(model)} positions, which leaves none for {new_tokens} new tokens.")
    return room


def prompts_and_answers(
    batch: dict[str, Tensor], tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int] = ()
) -> Iterator[tuple[list[int], list[int]]]:
    """The answer is the last run of labels, through its first stop token. A plain text is a prompt with no answer."""
    masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    for ids, labels, mask in zip(batch["input_ids"], batch.get("labels", batch["input_ids"]), masks, strict=True):
        ids = ids[mask]
        is_target = labels[mask] != IGNORED
        start = max(((is_target[1:] & ~is_target[:-1]).nonzero() + 1).flatten().tolist(), default=0)
        if ids[:start].tolist() not in ([], [tokenizer.bos_token_id]):
            answer = ids[start:][is_target[start:]].tolist()
            length = next((place + 1 for place, token in enumerate(answer) if token in stop_tokens), len(answer))
            yield ids[:start].tolist(), answer[:length]
        else:
            yield (ids[:-1] if len(ids) > 1 and ids[-1].item() == tokenizer.eos_token_id else ids).tolist(), []


def generation_settings(
    model: TrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    given: GenerationConfig | Mapping[str, Any] | None,
    stop_tokens: Collection[int] = (),
) -> dict[str, Any]:
    """Arguments of `generate`: greedy and short, unless `given` says otherwise."""
    if isinstance(given, GenerationConfig):
        given = {key: value for key, value in given.to_diff_dict().items() if key != "transformers_version"}
    ends = [*generation.stop_tokens(model.generation_config), tokenizer.eos_token_id, *stop_tokens]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    defaults = {"do_sample": False, "eos_token_id": ends or None, "pad_token_id": (ends or [0])[0]}
    return {"max_new_tokens": 32, **defaults, **(given or {}), "num_return_sequences": 1, "use_cache": True}
