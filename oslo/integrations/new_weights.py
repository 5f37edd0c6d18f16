"""New weights, such as a reward model's head or an adapter, with the values that a stock run starts from.

transformers and peft draw them in turn from torch's CPU generator, where oslo's loading seeds each by its name. Each
function here leaves that generator as they would. Call it on every rank.
"""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.checkpoint.origin import origin_of
from oslo.compat.initialization import missing_values
from oslo.compat.transformers_private import meta_twin
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.shard import Shard, local_shards, swap_parameters
from oslo.modeling.configs import token_tables
from oslo.modeling.low_precision import PLAIN_STARTS
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import mesh_of

_LORA_HALVES = (".lora_A.", ".lora_B.", ".lora_embedding_A.", ".lora_embedding_B.")


def draw_as_transformers(model: PreTrainedModel, generator_state: Tensor, is_resized: bool = False) -> None:
    """For a parallel model that has just been loaded. `generator_state` is from before that."""
    origin = origin_of(model)
    whole = meta_twin(model, dtype=model.dtype)
    _start_from(generator_state, model)
    # A table that has grown has most of its rows from the checkpoint, and stays as it is.
    values = missing_values(whole, origin.new_weights.difference(token_tables(whole) if is_resized else ()))
    _write(model, ((shard.name, parameter, shard) for parameter, shard in local_shards(model).items()), values)


def draw_as_peft(adapted: Any, config: Any, generator_state: Tensor) -> None:
    """For LoRA that has just been added to a parallel model, from `config`. `generator_state` is from before that."""
    import peft

    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in PLAIN_STARTS or config.use_dora:
        return  # it starts from the model's weights
    model = adapted.get_base_model()
    whole = meta_twin(model, dtype=model.dtype)
    # peft puts an adapter where its layer's weight is. These take no memory.
    zeros = {one: nn.Parameter(torch.zeros((), dtype=one.dtype).expand(one.shape)) for one in whole.parameters()}
    swap_parameters(whole, zeros)
    _start_from(generator_state, model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the adapter was made
        stock = peft.get_peft_model(whole, copy.deepcopy(config), adapted.active_adapter)
    values = {name: value for name, value in stock.named_parameters() if any(half in name for half in _LORA_HALVES)}
    _write(model, ((name, *held) for name, held in adapted.by_whole_name().items()), values)


def _start_from(generator_state: Tensor, model: nn.Module) -> None:
    torch.set_rng_state(all_gather_objects(generator_state, mesh_of(model).world)[0])


def _write(model: nn.Module, held: Iterable[tuple[str, Tensor, Shard]], values: Mapping[str, Tensor]) -> None:
    engine = engine_of(model)
    for name, parameter, shard in held:
        if name in values and parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            shard.take(values[name].detach(), engine.stored_value(parameter.detach()))
