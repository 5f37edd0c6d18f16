"""Weights that a checkpoint lacks, such as a reward model's head, with the values that a stock run starts from."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.checkpoint.initialize import CPU
from oslo.checkpoint.origin import origin_of
from oslo.compat.transformers_private import meta_twin, run_initializer
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.shard import local_shards
from oslo.parallel.data.choice import engine_of


@torch.no_grad()
def draw_as_transformers(model: PreTrainedModel, generator_state: Tensor) -> None:
    """Draws the new weights in turn from one generator, where loading by slices has seeded each by its name.

    Args:
        model: a parallel model that has just been loaded. Call it on every rank.
        generator_state: of torch's CPU generator, before the loading. Rank 0's counts.
    """
    engine, origin = engine_of(model), origin_of(model)
    # A table that has grown has most of its rows from the checkpoint.
    missing = {name for name in origin.new_weights if name not in origin.weights.entries}
    whole = meta_twin(model, dtype=model.dtype)
    values: dict[str, Tensor] = {}
    for name in missing.intersection(dict(whole.named_parameters())):
        values[name] = nn.Parameter(torch.full_like(whole.get_parameter(name), torch.nan, device=CPU))
        path, _, attribute = name.rpartition(".")
        setattr(whole.get_submodule(path), attribute, values[name])
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(all_gather_objects(generator_state, engine.mesh.world)[0])
        _initialize(whole, whole)
    for parameter, shard in local_shards(model).items():
        if shard.name in values and type(engine.stored_value(parameter.detach())) is Tensor:  # and not quantized
            shard.take(values[shard.name], engine.stored_value(parameter.detach()))


def _initialize(module: nn.Module, model: PreTrainedModel) -> None:
    """Innermost first, as transformers goes. A tensor on the meta device draws nothing."""
    for child in module.children():
        _initialize(child, child if isinstance(child, PreTrainedModel) else model)
    if not all(parameter.is_meta for parameter in module.parameters()):
        run_initializer(model, module)
