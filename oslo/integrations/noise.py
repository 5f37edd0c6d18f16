"""Gives NEFTune's noise the size that it has in one process.

transformers draws it from [-m, m], with m = alpha / sqrt(length x hidden_size), and takes the length from what the
embedding is given. That is a part of each row on a context rank, and a replica's own padding on a replica.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from transformers import DataCollatorWithFlattening, Trainer

from oslo import call_context
from oslo.distributed.collectives import all_gather


@contextmanager
def scaling_noise(trainer: Trainer) -> Iterator[None]:
    """In the body, the embedding's alpha makes up for the difference in length."""
    model = trainer.accelerator.engine.model
    embedding = None if trainer.neftune_noise_alpha is None else model.get_input_embeddings()
    if embedding is None or not hasattr(embedding, "neftune_noise_alpha"):
        yield
        return
    alpha = embedding.neftune_noise_alpha
    # One process would then put all the replicas' documents in one row.
    is_flattened = getattr(trainer, "padding_free", False) or isinstance(
        trainer.data_collator, DataCollatorWithFlattening
    )
    global_lengths: dict[int, int] = {}  # by the replica's

    def exchange_lengths(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is not None and torch.is_grad_enabled():  # replicas need not generate equally often
            own = torch.tensor(0 if trainer.accelerator.has_filler else ids.shape[-1], device="cpu")
            lengths = all_gather(own, trainer.accelerator.engine.mesh.data)
            global_lengths[ids.shape[-1]] = int(lengths.sum() if is_flattened else lengths.max())

    def set_alpha(module: nn.Module, args: Any) -> None:
        seen = args[0].shape[1]
        split = call_context.current.split_rows
        length = split.parts.length if split is not None and seen == len(split.parts.own) else seen
        embedding.neftune_noise_alpha = alpha * math.sqrt(seen / global_lengths.get(length, length))

    try:
        with (
            cast(nn.Module, trainer.model).register_forward_pre_hook(exchange_lengths, with_kwargs=True),
            embedding.register_forward_pre_hook(set_alpha),
        ):
            yield
    finally:
        embedding.neftune_noise_alpha = alpha
