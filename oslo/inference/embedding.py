"""Pools a model's last hidden states into one vector for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oslo.inference.engine import gives_results
from oslo.inference.lora import Adapters
from oslo.runtime.state import ParallelModel


@dataclass(frozen=True)
class Embedding:
    """Rows to embed in one call of the model."""

    rows: Sequence[list[int]]
    pooling: str
    adapter: str | None
    unpooled_tokens: int = 0  # at the start of each row
    dimensions: int | None = None


@torch.inference_mode()
def embed(model: ParallelModel, adapters: Adapters, work: Embedding) -> np.ndarray | None:
    """Unit vectors, (rows, hidden_size), from one rank."""
    pad_token = getattr(model.config, "pad_token_id", None) or 0
    ids = pad_sequence([torch.tensor(row) for row in work.rows], batch_first=True, padding_value=pad_token)
    lengths = torch.tensor([len(row) for row in work.rows])
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    adapters.select([work.adapter] * len(ids))
    states: list[Tensor] = []
    if model.can_generate():
        with model.get_decoder().register_forward_hook(lambda module, args, output: states.append(output[0])):
            model(input_ids=ids, attention_mask=mask.long(), use_cache=False, logits_to_keep=1)
    else:
        states.append(model(input_ids=ids, attention_mask=mask.long())[0])
    if not gives_results(model):
        return None
    hidden = states[0].float().cpu()
    first = lengths.clamp(max=work.unpooled_tokens + 1) - 1  # a row keeps at least its last token
    if work.pooling == "mean":
        is_pooled = mask & (torch.arange(ids.shape[1]) >= first[:, None])
        pooled = hidden.masked_fill(~is_pooled[..., None], 0).sum(1)
    else:
        pooled = hidden[torch.arange(len(ids)), first if work.pooling == "cls" else lengths - 1]
    return F.normalize(pooled[:, : work.dimensions]).numpy()
