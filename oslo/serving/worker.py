"""What the server runs on its workers, besides loading the model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

import oslo
from oslo.decoding.install import Weights
from oslo.inference import generation_settings
from oslo.inference.engine import Engine, gives_results
from oslo.inference.grammar import Constraints
from oslo.inference.lora import Adapters
from oslo.inference.request import Output, Step
from oslo.inference.scheduler import Capacity
from oslo.modeling import hosted
from oslo.quantization.config import is_quantized
from oslo.serving.memory import cache_bytes


@dataclass(frozen=True)
class Setup:
    merged_adapter: str | None  # if the model that is served is itself an adapter
    adapters: Mapping[str, str]  # folders by name
    fuses: bool
    generates: bool
    constraints: Constraints | None
    weights: Weights | None = None
    generation_changes: Mapping[str | None, Mapping[str, Any]] = field(default_factory=dict)  # by adapter


@dataclass(frozen=True)
class Embedding:
    """Rows to embed in one call of the model."""

    rows: Sequence[list[int]]
    pooling: str
    adapter: str | None
    unpooled_tokens: int = 0  # at the start of each row
    dimensions: int | None = None


class _Held:
    """What this process keeps between calls."""

    adapters: Adapters
    engine: Engine


def prepare(setup: Setup) -> dict[str | None, GenerationConfig]:
    """Returns the generation config of each adapter, and of the base under None."""
    model = hosted.model()
    if setup.merged_adapter:
        adapted = oslo.load_peft_model(model, setup.merged_adapter)
        if not is_quantized(model.config):  # which merging would widen to 16 bits
            adapted.merge_and_unload()
        elif setup.adapters:
            raise ValueError("The model is an adapter on a quantized base, so no others can go on it. Serve the base.")
    _Held.adapters = Adapters(model, setup.adapters)
    generation_configs = _generation_configs(setup) if setup.generates else {}
    if setup.weights is not None:
        model.fuse(weights=setup.weights)
    elif setup.fuses:
        try:
            model.fuse()
        except ValueError as error:
            warnings.warn(f"The model runs unfused. {error}", stacklevel=1)
    if setup.generates:
        _Held.engine = Engine(model, _Held.adapters, setup.constraints)
        if model._decoder is not None:
            model._decoder.settings.is_frozen = True
    return generation_configs


def _generation_configs(setup: Setup) -> dict[str | None, GenerationConfig]:
    model = hosted.model()
    configs: dict[str | None, GenerationConfig] = {None: model.generation_config}
    configs.update(_Held.adapters.generation_configs.items())
    for name, config in configs.items():
        vars(config).update(setup.generation_changes.get(name, {}))
        generation_settings.check(config, model.config.get_text_config().vocab_size)
    return configs


def affordable_tokens(sharers: int) -> int | None:
    """How many tokens this rank has the memory to cache, if `sharers` workers use its device. None if not paged."""
    size = _Held.engine.bytes_per_token
    return cache_bytes(hosted.model().device) // sharers // size if size else None


def allocate(blocks: int, context: int) -> Capacity:
    return _Held.engine.allocate(blocks, context)


def step(scheduled: Step) -> list[Output]:
    return _Held.engine.step(scheduled)


@torch.inference_mode()
def embed(work: Embedding) -> np.ndarray | None:
    """Unit vectors, (rows, hidden_size), from one rank."""
    model = hosted.model()
    pad_token = getattr(model.config, "pad_token_id", None) or 0
    ids = pad_sequence([torch.tensor(row) for row in work.rows], batch_first=True, padding_value=pad_token)
    lengths = torch.tensor([len(row) for row in work.rows])
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    _Held.adapters.select([work.adapter] * len(ids))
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
