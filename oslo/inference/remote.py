"""An engine on a group of workers, scheduled from a process that holds no weights.

A caller that has the model in its own process needs none of this: see local.py.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

import oslo
from oslo.decoding.install import Weights
from oslo.decoding.int8_only import keep_only_int8
from oslo.inference.cache_size import Affordable, CacheLimits, CacheSize, affordable, cache_bytes, size_cache
from oslo.inference.embedding import Embedding, embed
from oslo.inference.engine import InferenceEngine, gives_results
from oslo.inference.grammar import Constraints
from oslo.inference.lora import Adapters
from oslo.inference.request import PREFILL_TOKENS, Capacity, Output, Step
from oslo.inference.scheduler import Scheduler
from oslo.mixers.flat.storage import WHOLE_CONTEXT
from oslo.modeling import hosted
from oslo.modeling.frozen_weights import keep_as_loaded
from oslo.quantization.config import is_quantized
from oslo.workers.group import Group, packed, packed_by_name

GenerationConfigs = dict[str | None, GenerationConfig]  # of each adapter, and of the base under None

_STEP_SECONDS = 600
_PREFILL_TOKENS_ON_GPU = 2048  # fewer would leave it waiting for the host


@dataclass(frozen=True)
class Setup:
    """What the workers do to the model once they have loaded it."""

    merged_adapter: str | None  # if the model is itself an adapter
    adapters: Mapping[str, str]  # folders by name
    fuses: bool
    generates: bool
    constraints: Constraints | None
    weights: Weights | None
    generation_changes: Mapping[str | None, Mapping[str, Any]]  # by adapter


class RemoteEngine:
    """`load` is the packed call with which the group's workers load the model."""

    def __init__(self, group: Group, load: bytes, setup: Setup, max_batch_size: int) -> None:
        self.group = group
        group.setup += [load, packed(_prepare, setup)]
        self._max_batch_size = max_batch_size
        self.scheduler = Scheduler(Capacity({WHOLE_CONTEXT: 0}), max_batch_size)  # until the workers have a cache

    def start(self) -> tuple[torch.dtype, GenerationConfigs]:
        """Starts the workers, for the first time or again, and returns what they have found of the model."""
        self.scheduler.reset()
        attributes, generation_configs, *_ = self.group.start()
        return attributes["dtype"], generation_configs

    def allocate(self, size: CacheSize) -> None:
        """Makes the cache, which a restart then makes again."""
        call = packed(_allocate, size)
        self.scheduler = Scheduler(self.group.run(call)[0], self._max_batch_size)
        self.group.setup.append(call)

    def step(self, meanwhile: Callable[[], None] | None = None) -> list[Output]:
        """Runs the scheduler's next step. `meanwhile` is called while the workers are at it."""
        call = packed_by_name(_step, self.scheduler.schedule())
        of_ranks = self.group.run(call, timeout=_STEP_SECONDS, meanwhile=meanwhile)
        return [output for outputs in of_ranks for output in outputs]

    def embed(self, work: Embedding) -> np.ndarray:
        """Unit vectors, (rows, hidden_size)."""
        of_ranks = self.group.run(packed(_embed, work), timeout=_STEP_SECONDS)
        return next(vectors for vectors in of_ranks if vectors is not None)

    def ignores_padding(self, dtype: torch.dtype, context: int) -> bool:
        """Whether a text has the same embedding beside a longer one. An encoder that convolves or has no mask fails."""
        short = [3, 4, 5, 6, 7, 8, 9, 10][:context]
        long = (short * 8)[:context]
        alone, padded = (self.embed(Embedding(rows, "mean", None))[0] for rows in ([short], [short, long]))
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        return bool(np.linalg.norm(alone - padded) <= tolerance)


def share_memory(engines: Sequence[RemoteEngine], limits: CacheLimits, context: int, sharers: int) -> int:
    """Gives all the engines caches of one size, so that any can take any request.

    Args:
        context: the most tokens of a request so far.
        sharers: the most workers that use one device.

    Returns:
        The context, which a small cache lowers.
    """
    prefill_tokens = _PREFILL_TOKENS_ON_GPU if torch.cuda.is_available() else PREFILL_TOKENS
    wanted = CacheSize(0, context, limits.max_batch_size, prefill_tokens=prefill_tokens)
    of_ranks = [own for engine in engines for own in engine.group.run(packed(_affordable, wanted, sharers))]
    pages, context = size_cache(limits, context, min(own.tokens for own in of_ranks))
    for engine in engines:
        engine.allocate(wanted._replace(pages=pages, context=context, slots=min(own.slots for own in of_ranks)))
    return context


# The rest runs on the workers.

_adapters: Adapters
_engine: InferenceEngine  # unless the model only embeds


def _prepare(setup: Setup) -> GenerationConfigs:
    """Gives the loaded model its adapters, its kernels and its engine. Nothing writes to its weights afterwards."""
    global _adapters, _engine
    model = hosted.model()
    keep_as_loaded(model)  # wide weights decode sooner
    if setup.merged_adapter:
        adapted = oslo.load_peft_model(model, setup.merged_adapter)
        if not is_quantized(model.config):  # which merging would widen to 16 bits
            adapted.merge_and_unload()
        elif setup.adapters:
            raise ValueError("The model is an adapter on a quantized base, so no others can go on it. Load the base.")
    _adapters = Adapters(model, setup.adapters)
    if setup.weights is not None:
        keep_only_int8(model.fuse(weights=setup.weights))
    elif setup.fuses:
        try:
            model.fuse()
        except ValueError as error:
            warnings.warn(f"The model runs unfused. {error}", stacklevel=1)
    if not setup.generates:
        return {}

    configs: GenerationConfigs = {None: model.generation_config}
    configs.update(_adapters.generation_configs.items())
    for name, config in configs.items():
        vars(config).update(setup.generation_changes[name])
    _engine = InferenceEngine(model, _adapters, setup.constraints)
    if model._decoder is not None:
        model._decoder.settings.is_frozen = True
    return configs


def _affordable(wanted: CacheSize, sharers: int) -> Affordable:
    return affordable(_engine.needs, wanted, cache_bytes(hosted.model().device) // sharers)


def _allocate(size: CacheSize) -> Capacity:
    return _engine.allocate(size)


def _step(step: Step) -> list[Output]:
    outputs = _engine.step(step)
    return outputs if gives_results(hosted.model()) else []


def _embed(work: Embedding) -> np.ndarray | None:
    return embed(hosted.model(), _adapters, work)
