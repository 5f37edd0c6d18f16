"""What the server runs on its workers, besides loading the model."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import oslo
from oslo.modeling import hosted
from oslo.serving.batching import Batcher, Event
from oslo.serving.sampling import Order

_batchers: list[Batcher] = []


def prepare(adapter: str | None, fuses: bool, generates: bool) -> None:
    model = hosted.model()
    if adapter:
        oslo.load_peft_model(model, adapter).merge_and_unload()
    if fuses:
        try:
            model.fuse()
        except ValueError as error:
            warnings.warn(f"The model runs unfused. {error}", stacklevel=1)
    _batchers[:] = [Batcher(model)] if generates else []


def step(orders: Sequence[Order], cancelled: Sequence[int]) -> list[Event]:
    return _batchers[0].step(orders, cancelled)


@torch.inference_mode()
def embed(rows: Sequence[list[int]], pooling: str) -> np.ndarray | None:
    """Unit vectors, from the ranks that have the last hidden states."""
    model, states = hosted.model(), list[Any]()
    ids = pad_sequence([torch.tensor(row) for row in rows], True, getattr(model.config, "pad_token_id", None) or 0)
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    if model.can_generate():
        with model.get_decoder().register_forward_hook(lambda module, args, output: states.append(output[0])):
            model(input_ids=ids, attention_mask=mask.long(), use_cache=False, logits_to_keep=1)
    else:
        states.append(model(input_ids=ids, attention_mask=mask.long())[0])
    if not model.mpu.is_pipeline_last_stage() or model.mpu.tensor.rank:
        return None
    hidden = states[0].float().cpu()
    if pooling == "mean":
        pooled = hidden.masked_fill(~mask[..., None], 0).sum(1)
    else:
        pooled = hidden[torch.arange(len(rows)), 0 if pooling == "cls" else lengths - 1]
    return F.normalize(pooled).numpy()
