"""Makes a loaded model ready for inference, on each of its ranks: its adapters, its kernels and its engine."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import GenerationConfig

import oslo
from oslo.decoding.install import Weights
from oslo.inference.engine import InferenceEngine
from oslo.inference.grammar import Constraints
from oslo.inference.lora import Adapters
from oslo.modeling.mixin import GeneratingMixin
from oslo.quantization.config import is_quantized

GenerationConfigs = dict[str | None, GenerationConfig]  # of each adapter, and of the base under None


@dataclass(frozen=True)
class Setup:
    merged_adapter: str | None  # if the model is itself an adapter
    adapters: Mapping[str, str]  # folders by name
    fuses: bool
    generates: bool
    constraints: Constraints | None
    weights: Weights | None = None
    generation_changes: Mapping[str | None, Mapping[str, Any]] = field(default_factory=dict)  # by adapter


class Prepared(NamedTuple):
    adapters: Adapters
    generation_configs: GenerationConfigs
    engine: InferenceEngine | None  # None for a model that only embeds


def prepare(model: GeneratingMixin, setup: Setup) -> Prepared:
    """Changes the model in place, for a caller that will not write to its weights again."""
    if setup.merged_adapter:
        adapted = oslo.load_peft_model(model, setup.merged_adapter)
        if not is_quantized(model.config):  # which merging would widen to 16 bits
            adapted.merge_and_unload()
        elif setup.adapters:
            raise ValueError("The model is an adapter on a quantized base, so no others can go on it. Load the base.")
    adapters = Adapters(model, setup.adapters)
    if setup.weights is not None:
        model.fuse(weights=setup.weights)
    elif setup.fuses:
        try:
            model.fuse()
        except ValueError as error:
            warnings.warn(f"The model runs unfused. {error}", stacklevel=1)
    if not setup.generates:
        return Prepared(adapters, {}, None)

    configs: GenerationConfigs = {None: model.generation_config}
    configs.update(adapters.generation_configs.items())
    for name, config in configs.items():
        vars(config).update(setup.generation_changes.get(name, {}))
    engine = InferenceEngine(model, adapters, setup.constraints)
    if model._decoder is not None:
        model._decoder.settings.is_frozen = True
    return Prepared(adapters, configs, engine)
