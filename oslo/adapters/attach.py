"""Lets peft wrap the layers that this rank holds, and then cuts and fills what it added."""

import copy
import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import peft
import torch
from peft.tuners.lora import Linear, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.adapters import refusals
from oslo.adapters.lora import split_lora, split_parameter_lora
from oslo.adapters.model import AdaptedModel
from oslo.adapters.outline import PLAIN_STARTS, Outline, start_of
from oslo.adapters.prompts import Prompted, place_encoder
from oslo.adapters.source_model import SourceModel
from oslo.checkpoint.hub import HUB_OPTIONS, hub_options_in, without
from oslo.checkpoint.initialize import CPU
from oslo.compat.bitsandbytes import import_bitsandbytes_offline
from oslo.compat.fields import overriding
from oslo.compat.mixins import add_mixin
from oslo.compat.peft import inviting_peft
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.random import draw_seed, seeded
from oslo.distributed.shard import Partition, Shard, local_shards, records, stored_buffers
from oslo.modeling.adapted_source import adapter_folder, prepare_for_adapter
from oslo.modeling.classes import unfused
from oslo.modeling.frozen_weights import follow_adapter, hold_as_stored
from oslo.modeling.low_precision import dequantize_for
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.balancing import moving_biases
from oslo.parallel.data.deepspeed import is_partitioned
from oslo.parallel.data.deepspeed_setup import mark_parameters
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.stubs import RemoteModule
from oslo.quantization.convert import quantized_weights
from oslo.quantization.packing import Quantized, showing_stacks


def get_peft_model(model: PreTrainedModel, peft_config: peft.PeftConfig, adapter_name: str = "default") -> Any:
    """`peft.get_peft_model`, for a sharded or fused model. Call it on every rank.

    Under one seed the adapter starts the same at every layout. `save_pretrained` on the result writes one that stock
    peft loads.

    Args:
        model: a transformers model, parallel or not.
        peft_config: one of peft's configs, such as `LoraConfig`.
        adapter_name: peft's name for the adapter.

    Returns:
        peft's model around `model`. Around a parallel one, it has oslo's methods too.
    """
    if not isinstance(peft_config, peft.PeftConfig):
        raise TypeError(f"peft_config must be one of peft's configs, such as LoraConfig, not {peft_config!r}.")
    import_bitsandbytes_offline()
    if not isinstance(model, ParallelMixin):
        return peft.get_peft_model(model, peft_config, adapter_name)
    if model.mpu is None:
        with unfused(model):
            return peft.get_peft_model(model, peft_config, adapter_name)
    return attach(model, peft_config, checked_outline(model, peft_config, adapter_name), None)


def load_peft_model(
    model: PreTrainedModel,
    source: str | os.PathLike[str],
    adapter_name: str = "default",
    is_trainable: bool = False,
    **hub: Any,
) -> Any:
    """`peft.PeftModel.from_pretrained`, for a sharded or fused model. Call it on every rank.

    A model that lacks the config overrides or the added tokens that the adapter was trained with is refused. The
    model's generation config gains the adapter's stop tokens.

    Args:
        model: a transformers model, parallel or not.
        source: the adapter's folder or hub name.
        adapter_name: peft's name for the adapter.
        is_trainable: whether to train it further.
        **hub: such as `revision` and `token`.

    Returns:
        peft's model around `model`, as from `get_peft_model`.
    """
    world = model.mpu.world if isinstance(model, ParallelMixin) and model.mpu else None
    folder = adapter_folder(os.fspath(source), hub_options_in(hub), world)
    others = without(hub, *HUB_OPTIONS)
    import_bitsandbytes_offline()
    if world is None or not isinstance(model, ParallelMixin):
        refusals.check_stored_config(folder)
        prepare_for_adapter(model, folder)
        with unfused(model) if isinstance(model, ParallelMixin) else nullcontext():
            return peft.PeftModel.from_pretrained(model, folder, adapter_name, is_trainable, **others)
    with failing_together(world):
        refusals.check_stored_config(folder)
        prepare_for_adapter(model, folder)
        config = peft.PeftConfig.from_pretrained(folder, **others)
        if is_trainable and config.peft_type == peft.PeftType.P_TUNING:
            raise ValueError("A saved P-tuning adapter has its prompt but no encoder. Resume from a checkpoint.")
        config.inference_mode = not is_trainable
        outline = checked_outline(model, config, adapter_name)
        values = outline.read(os.fspath(source), peft.load_peft_weights(folder, "cpu", **others))
        refusals.check_quantized(outline, config, quantized_weights(model), values)
    follow_adapter(model, folder)
    return attach(model, config, outline, values).train(is_trainable)


def checked_outline(model: ParallelMixin, config: peft.PeftConfig, name: str) -> Outline:
    if hasattr(model, "peft_config") or hasattr(model, "has_virtual_tokens"):
        raise ValueError("This model has an adapter already. Merge that one first, or load the model again.")
    if any(map(is_partitioned, model.parameters())):
        raise ValueError("ZeRO 3 has partitioned this model. Add the adapter before deepspeed.initialize.")
    refusals.check_config(config, model._placed())
    outline = Outline(model, config, name)
    refusals.check_layers(outline, model)
    refusals.check_quantized(outline, config, quantized_weights(model))
    return outline


def attach(
    model: ParallelMixin, config: peft.PeftConfig, outline: Outline, values: dict[str, Tensor] | None
) -> peft.PeftModel:
    """Adds the adapter, with these whole values or else with fresh ones."""
    if (widened := dequantize_for(config.to_dict())) is not None:
        brought = filter(None, map(outline.base_name, (*outline.stored, *(values or ()))))
        hold_as_stored(model, [*widened, *brought])
    if not model._has_fsdp:
        return _attach(model, config, outline, values)
    engine = FsdpEngine(model)
    shards = local_shards(model)
    replaced = {outline.base_name(key) for key in values or ()}
    needed = _parameters_that_peft_reads(model, config, outline)
    needed |= {parameter for parameter, shard in shards.items() if shard.name in replaced}
    with engine.plain_parameters(with_values=needed):
        stand_ins = dict(zip(shards, local_shards(model), strict=True))
        adapted = _attach(model, config, outline, values)
    # The adapter may have brought weights of the base, such as biases, or have changed them, as PiSSA does.
    for parameter in needed:
        own_rows = Shard("", tuple(parameter.shape), data=shards[parameter].data)
        own_rows.take(stand_ins[parameter], engine.stored_value(parameter))
    return adapted


def _is_plain_lora(config: peft.PeftConfig) -> bool:
    return config.peft_type == peft.PeftType.LORA and start_of(config) in PLAIN_STARTS


def _parameters_that_peft_reads(model: ParallelMixin, config: peft.PeftConfig, outline: Outline) -> set[nn.Parameter]:
    """Plain LoRA needs only the shapes of the layers that it wraps. Any other method may start from their values."""
    if not _is_plain_lora(config) and not config.is_prompt_learning:
        return set(model.parameters())
    units = model._placed().units
    assert units is not None
    needed = {*units.outer_parameters()}
    copied_or_measured = tuple(
        f"{path}."
        for path, module in outline.whole.named_modules()
        if isinstance(module, ModulesToSaveWrapper) or getattr(module, "lora_variant", None)
    )
    return needed | {value for name, value in model.named_parameters() if name.startswith(copied_or_measured)}


def _attach(
    model: ParallelMixin, config: peft.PeftConfig, outline: Outline, values: dict[str, Tensor] | None
) -> peft.PeftModel:
    placement, name = model._placed(), outline.name
    seed = all_gather_objects(draw_seed(), placement.mesh.world)[0]
    source_model = SourceModel.of(model)
    with unfused(model):
        with showing_stacks(model):
            adapted = _wrap(model, config, outline, seed)
        if config.is_prompt_learning:
            place_encoder(adapted, name, seed)
            add_mixin(adapted, Prompted)
            vars(model)["has_virtual_tokens"] = True
        _record(adapted, outline)
        layers = {path: module for path, module in adapted.named_modules() if isinstance(module, Linear | ParamWrapper)}
        for layer in layers.values():
            if isinstance(layer, ParamWrapper) and (
                placement.is_sharded or isinstance(layer.get_base_layer(), Quantized)
            ):
                split_parameter_lora(layer, name)
            elif isinstance(layer, Linear) and placement.mesh.tensor.size > 1:
                split_lora(layer, name)

    ends = (outline.whole.get_input_embeddings(), outline.whole.get_output_embeddings())
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    changes_tied_weight = is_tied and any(isinstance(end, BaseTunerLayer | ModulesToSaveWrapper) for end in ends)
    # The adapter also stores the frozen weights that its base's checkpoint cannot give back, such as added tokens'.
    stored_names = frozenset([*outline.stored, *outline.frozen(source_model.new_weights), *(values or ())])
    # And the routing biases that it moves, of every stage.
    stored_names = stored_names.union(*all_gather_objects([*moving_biases(adapted)], placement.mesh.pipeline))
    add_mixin(
        adapted,
        AdaptedModel,
        stored_names=stored_names,
        changes_tied_weight=changes_tied_weight,
        source_model=source_model,
        base_buffers={key: one.clone() for key, one in stored_buffers(adapted).items() if key in stored_names},
    )
    if values is None:
        is_plain = _is_plain_lora(config)
        values = outline.fresh_values([path for path in layers if is_plain and not layers[path].lora_variant], seed)
    for key, (parameter, shard) in adapted.by_whole_name().items():
        if key in values:
            shard.take(values[key], parameter)
    if placement.stage and not config.inference_mode and not any(p.requires_grad for p in model.parameters()):
        model.idle = _Idle(placement.stage)
    mark_parameters(model)
    return adapted.train(model.training)


def _wrap(model: ParallelMixin, config: peft.PeftConfig, outline: Outline, seed: int) -> peft.PeftModel:
    """peft would look for its targets among this rank's layers, and start a prompt from this rank's tokens."""
    local = copy.deepcopy(outline.config if model._is_sharded else config)
    changes: dict[str, object] = {}
    local.inference_mode = config.inference_mode
    if config.peft_type == peft.PeftType.PROMPT_TUNING:
        changes = {"prompt_tuning_init": peft.PromptTuningInit.RANDOM}
    elif config.peft_type == peft.PeftType.LORA and model._is_sharded:
        held = {path for path, module in model.named_modules() if not isinstance(module, RemoteModule)}
        targets = held.intersection(outline.model.targeted_module_names) or DUMMY_TARGET_MODULES
        changes = {"target_modules": targets, "exclude_modules": None, "layers_to_transform": None}
    with overriding(local, **changes), inviting_peft(), seeded(seed, CPU), warnings.catch_warnings():
        if start_of(config) in PLAIN_STARTS:  # the outline has run no other start
            warnings.simplefilter("ignore")  # it gave those that hold for the whole model
        adapted = cast(peft.PeftModel, peft.get_peft_model(model, local, outline.name))
    for path, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper) and isinstance(module.original_module, RemoteModule):
            model.set_submodule(path, module.original_module)  # another stage's
    return adapted


def _record(adapted: peft.PeftModel, outline: Outline) -> None:
    """Gives each new parameter its record. A copy in `modules_to_save` is cut as its original is."""
    is_copy = adapted.mpu.tensor.rank > 0
    for path, module in adapted.named_modules():
        held = records(module)
        for attribute, _ in module.named_parameters(recurse=False):
            name = f"{path}.{attribute}".replace("base_model.prompt_encoder.", "prompt_encoder.")
            if attribute not in held:
                held[attribute] = Shard(name, tuple(outline.parameters[name].shape), tensor=Partition(is_copy=is_copy))
            elif ".modules_to_save." in name:
                held[attribute] = replace(held[attribute], name=name, pipeline=Partition())


class _Idle(nn.Module):
    """A parameter for a stage on which an adapter trains nothing, since optimizers, DDP and DeepSpeed all need one.

    Its gradient is zero. As a copy, it is neither saved nor counted in the gradient norm.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        # Some elements for each rank, or ZeRO would leave some without a partition.
        size = 2 * stage.mesh.gradient.size
        self.weight = nn.Parameter(torch.zeros(size, device=stage.mesh.device))
        records(self)["weight"] = Shard("idle.weight", (size,), pipeline=Partition(is_copy=True))
        self.hook = stage.blocks[stage.own_chunks[0].start].register_forward_pre_hook(self._join)

    def _join(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
        return (args[0] + 0 * self.weight.sum().to(args[0].dtype), *args[1:]) if torch.is_grad_enabled() else None
