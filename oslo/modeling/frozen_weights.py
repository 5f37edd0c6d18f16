"""Changes the form in which a loaded model holds its frozen weights, by reading them from its source again."""

import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.checkpoint.adapter_record import FILE, BaseRecord
from oslo.checkpoint.load import Matching, read_part
from oslo.checkpoint.origin import origin_of
from oslo.compat.transformers_private import meta_twin
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.shard import local_shards, replace_parameters
from oslo.modeling.classes import unfused
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data import deepspeed_setup, fsdp_weights
from oslo.parallel.data.deepspeed import is_partitioned
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.quantization import config as quantization
from oslo.quantization.convert import Quantization, note_widened, quantized_weights
from oslo.quantization.packing import quantized_modules, restore_weights
from oslo.runtime.state import ParallelModel


def hold_as_stored(model: ParallelMixin, widened: Collection[str]) -> None:
    """Gives a widened model's weights their stored form, but for those that have changed. Call it on every rank.

    Args:
        model: without an adapter.
        widened: the ends of the names of weights and modules that are to stay as they are.
    """
    origin, placement = origin_of(model), model._placed()
    if origin.published_form is None or quantization.is_quantized(model.config):
        return
    whole = meta_twin(model)
    quantization.keep_published(whole.config, origin.published_form, list(widened))
    stored = Quantization(whole, Matching(origin.weights.reader, {}, origin.weights.entries))
    if placement.units is not None:
        placement.units.drop()
    changed = all_gather_objects(_changed_weights(model, stored.chosen), placement.mesh.world)
    for name in set().union(*changed):
        del stored.chosen[name]
    if stored.chosen:
        device = _weights_device(model)
        quantization.keep_published(model.config, origin.published_form, list(widened))
        with unfused(model):
            stored.replace_weights(model, model._has_fsdp)
            _cut_for_replicas(model)
            with failing_together(placement.mesh.world):
                stored.fill(model, placement.mesh.device, device)
            _finish(model)


def keep_as_loaded(model: PreTrainedModel) -> None:
    """Has an adapter leave widened weights wide, as suits one that is to be merged."""
    origin_of(model).published_form = None


def _changed_weights(model: ParallelModel, names: Collection[str]) -> set[str]:
    """Those whose part on this rank is not the source's."""
    weights = origin_of(model).weights
    changed = set()
    try:
        for parameter, shard in local_shards(model).items():
            if shard.name in names:
                value = fsdp_weights.stored_part(parameter).detach()
                with weights.reader.open(weights.entries[shard.name]) as stored:
                    if not torch.equal(read_part(stored, shard, torch.empty_like(value)), value):
                        changed.add(shard.name)
    except OSError as error:
        warnings.warn(f"The frozen weights stay widened: {error}", stacklevel=2)
        return set(names)
    return changed


def follow_adapter(model: ParallelModel, folder: str | Path) -> None:
    """`widen_experts`, if the adapter in the folder was trained by QLoRA on experts that were not quantized."""
    if not quantization.fields_in(model.config).get(quantization.HAS_EXPERTS):
        return
    path = Path(folder, FILE)
    with failing_together(model._placed().mesh.world):
        fields = BaseRecord.read(path).config.get("quantization_config") if path.is_file() else None
    if quantization.leaves_experts(fields or {}):
        widen_experts(model)


def widen_experts(model: ParallelModel) -> list[str]:
    """Gives the experts that bitsandbytes has quantized their source's values again. Call it on every rank.

    Returns:
        The names of their weights.
    """
    if not quantization.fields_in(model.config).get(quantization.HAS_EXPERTS):
        return []
    weights, placement = origin_of(model).weights, model._placed()
    whole = meta_twin(model)
    names = [name for name in quantized_weights(model) if whole.get_parameter(name).ndim == 3]
    if not weights.entries.keys() >= set(names) or any(map(is_partitioned, model.parameters())):
        raise ValueError("That was trained on experts that were not quantized. Load with quantize_experts=False.")
    if placement.units is not None:
        placement.units.drop()
    device = _weights_device(model)
    for module in quantized_modules(model):
        shapes = {name: packing.shard.local_shape for name, packing in module.packings.items() if packing.is_stack}
        if shapes:
            dtype = module.weight_dtype
            restore_weights(module, {name: torch.empty(shapes[name], dtype=dtype, device="meta") for name in shapes})
    _cut_for_replicas(model)
    values: dict[torch.nn.Parameter, Tensor] = {}
    with failing_together(placement.mesh.world):
        for parameter, shard in local_shards(model).items():
            if shard.name in names:
                with weights.reader.open(weights.entries[shard.name]) as stored:
                    values[parameter] = read_part(stored, shard, torch.empty_like(parameter, device=device))
    replace_parameters(model, values)
    note_widened(model, names)
    quantization.note_experts(model.config, False)
    _finish(model)
    return names


def _weights_device(model: ParallelModel) -> torch.device:
    return fsdp_weights.stored_part(next(model.parameters())).device


def _cut_for_replicas(model: ParallelModel) -> None:
    if (units := model._placed().units) is not None:
        fsdp_weights.cut_rows(model, units.options)


def _finish(model: ParallelModel) -> None:
    """Tells the engine of the new parameters."""
    if model._has_fsdp:
        FsdpEngine(model).distribute()
    else:
        deepspeed_setup.mark_parameters(model)
