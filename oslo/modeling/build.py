"""Runs the passes in order: meta device, pipeline, tensor, then this rank's weights."""

import copy
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo import vendors
from oslo.checkpoint import load
from oslo.checkpoint.converted_reader import ConvertedReader
from oslo.checkpoint.initialize import Initializer
from oslo.checkpoint.origin import Origin, remember_origin
from oslo.checkpoint.published import Naming, conversions_by_key
from oslo.checkpoint.source import naming_what_is_missing, open_weights, options_for_config, refuse_old_split_files
from oslo.checkpoint.split_reader import SplitReader
from oslo.compat.transformers_private import build_on_meta, set_used_conversions, used_conversions
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh, sharding_mesh
from oslo.distributed.random import draw_seed
from oslo.distributed.shard import record_whole, stored_buffers
from oslo.families import anatomy_of
from oslo.kernels.plain_linear import postpone_weight_gradients
from oslo.modeling import proof
from oslo.modeling.config_changes import CONFIG_CHANGES, apply_changes
from oslo.modeling.layout import Layout
from oslo.parallel.data import fsdp_weights
from oslo.parallel.data.deepspeed_setup import mark_parameters, prepare_process
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.parallel.data.fsdp_units import FsdpOptions, Units
from oslo.parallel.pipeline.stage import keep_stage
from oslo.parallel.tensor.guard import SliceGuard
from oslo.parallel.tensor.split import split_tensors
from oslo.runtime.scaler import watch_for_torch_scaler
from oslo.runtime.state import Placement

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NO_EFFECT = ("low_cpu_mem_usage", "trust_remote_code", "weights_only")
_REFUSED = {
    "device_map": "the layout decides where each weight goes",
    "distributed_config": "pass tensor_parallel_size instead",
    "tp_plan": "pass tensor_parallel_size instead",
    "quantization_config": "oslo cannot shard a quantized model",
    "gguf_file": "oslo reads safetensors and .bin files",
    "state_dict": "load it with from_pretrained, then call oslo.parallelize",
}


def from_pretrained(class_for: Any, source: str | os.PathLike[str], kwargs: dict[str, Any]) -> PreTrainedModel:
    """`class_for(config)` gives the class to build."""
    source, layout = os.fspath(source), Layout.take_from(kwargs)
    for name, reason in _REFUSED.items():
        if kwargs.pop(name, None) is not None:
            raise ValueError(f"from_pretrained_with_parallel does not take {name}: {reason}.")
    for name in _NO_EFFECT:
        kwargs.pop(name, None)
    hub = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    variant, use_safetensors = kwargs.pop("variant", None), kwargs.pop("use_safetensors", None)
    ignore_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
    generation_config = kwargs.pop("generation_config", None)
    dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
    changes = kwargs.pop(CONFIG_CHANGES, {})
    attention = {name: kwargs.pop(name) for name in ("attn_implementation",) if name in kwargs}

    refuse_old_split_files(source)
    config = kwargs.pop("config", None) or source
    stored: dict[str, Any] = {}
    if not isinstance(config, PreTrainedConfig):
        config, stored, kwargs = read_config(os.fspath(config), hub, variant, kwargs)
    if kwargs:
        raise TypeError(f"from_pretrained_with_parallel got unexpected arguments: {', '.join(kwargs)}.")
    config = copy.deepcopy(config)
    config.name_or_path = source
    cls, config = _class_and_config(class_for, config, layout, changes)
    # Every fault that the config shows is found before any rank waits for another or downloads weights.
    whole = build_on_meta(cls, copy.deepcopy(config), **attention)
    layout.check_model(whole)

    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(whole, layout, mesh, shard)
    seed = _agree_on_seed(layout, mesh)
    with failing_together(mesh.world):
        stored_reader = vendors.native_reader(stored, open_weights(source, hub, variant, use_safetensors))
        stored_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else stored_reader.dtype()
        dtype = next((dtype for dtype in (*dtypes, config.dtype) if dtype not in (None, "auto")), stored_dtype)
        model = build_on_meta(cls, config, dtype=dtype, **attention)
        reader = stored_reader if isinstance(stored_reader, SplitReader) else ConvertedReader(stored_reader, model)
        if load.contradicts_tying(model, reader):
            _warn(mesh, f"{source} has different values for its tied weights, so they are loaded untied.")
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            model = build_on_meta(cls, config)
        load.keep_precise_weights(model)

        layers = (model.get_input_embeddings(), model.get_output_embeddings()) if layout.resize_token_embeddings else ()
        resizable = {parameter for layer in filter(None, layers) for parameter in layer.parameters()}
        matching = load.match(model, reader, resizable, ignore_mismatch)
        if matching.missing:
            _warn(mesh, f"These weights are not in {source} and start at random: {_listed(matching.missing)}.")
        if matching.unused:
            _warn(mesh, f"These weights in {source} are not used by {cls.__name__}: {_listed(matching.unused)}.")
        if model.can_generate():
            where = options_for_config(source, hub, variant, GENERATION_CONFIG_NAME)
            model.generation_config = copy.deepcopy(generation_config) or _generation_config(model, source, where)
        if isinstance(reader, SplitReader):  # which stands for the source of the model that saved it
            stored_dtype = reader.source_dtype or stored_dtype
            set_used_conversions(model, conversions_by_key(model, reader.conversions))
        else:
            set_used_conversions(model, reader.used_conversions)
        new_weights = frozenset([*matching.missing, *matching.resized])
        remember_origin(model, Origin(Naming.of(model), source, hub, variant, stored_dtype, new_weights))
        _shard_and_fill(model.eval(), layout, mesh, seed, matching)
    model._placement.fusing_refusal = fusing_refusal
    return model


def read_config(
    source: str, hub: dict[str, Any], variant: str | None, overrides: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any], dict[str, Any]]:
    """The config, the file's own contents, and the overrides that name no field. No checkpoint's code is run."""
    where = options_for_config(source, hub, variant, CONFIG_NAME)
    with naming_what_is_missing(source):
        stored, _ = PreTrainedConfig.get_config_dict(source, **where)
    if (native := vendors.native_config(stored)) is not None:
        config, unused = type(native).from_dict(native.to_dict(), return_unused_kwargs=True, **overrides)
    else:
        options = {**where, **overrides, "trust_remote_code": False}
        config, unused = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    return config, stored, {name: value for name, value in unused.items() if name in overrides}


def outline(class_for: Any, source: str, kwargs: dict[str, Any]) -> PreTrainedModel:
    """The whole model that `from_pretrained` would build, with no weights. Reads nothing but the config."""
    hub = {name: value for name, value in kwargs.items() if name in HUB_OPTIONS}
    others = (*HUB_OPTIONS, *_NO_EFFECT, "variant", "dtype", "torch_dtype", "attn_implementation", "config")
    overrides = {name: value for name, value in kwargs.items() if name not in (*others, CONFIG_CHANGES)}
    refuse_old_split_files(source)
    config = kwargs.get("config") or source
    if not isinstance(config, PreTrainedConfig):
        config = read_config(os.fspath(config), hub, kwargs.get("variant"), overrides)[0]
    layout = Layout(resize_token_embeddings=kwargs.get("resize_token_embeddings"))
    return build_on_meta(*_class_and_config(class_for, copy.deepcopy(config), layout, kwargs.get(CONFIG_CHANGES, {})))


def from_config(class_for: Any, config: PreTrainedConfig, kwargs: dict[str, Any]) -> PreTrainedModel:
    layout = Layout.take_from(kwargs)
    model = build_on_meta(*_class_and_config(class_for, copy.deepcopy(config), layout, {}), **kwargs)
    layout.check_model(model)
    remember_origin(model, Origin(Naming.of(model)))
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh, shard)
    _shard_and_fill(model, layout, mesh, _agree_on_seed(layout, mesh), None)
    model._placement.fusing_refusal = fusing_refusal
    return model


def in_place(model: PreTrainedModel, layout: Layout) -> None:
    """Shards a model that is in memory."""
    layout.check_model(model)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise ValueError("The model has no weights, or has offloaded some. Use from_pretrained_with_parallel.")
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh, shard)
    _agree_on_seed(layout, mesh)
    if layout.resize_token_embeddings:
        model.resize_token_embeddings(layout.resize_token_embeddings)
    if mesh.world.size > 1:
        # Ranks may have drawn different weights, for a new head at least.
        for tensor in (*model.parameters(), *stored_buffers(model).values()):
            value = tensor.detach().to(mesh.device).contiguous()
            dist.broadcast(value, 0, group=mesh.world.group)
            tensor.detach().copy_(value)
    is_pretrained = used_conversions(model) is not None
    remember_origin(model, Origin(Naming.of(model), model.name_or_path if is_pretrained else None))
    _run_passes(model, layout, mesh)
    model._placement.fusing_refusal = fusing_refusal
    model.to(mesh.device)
    _prepare_engine(model, mesh)


def _class_and_config(
    class_for: Any, config: PreTrainedConfig, layout: Layout, changes: dict[str, Any]
) -> tuple[Any, PreTrainedConfig]:
    """Edits the config."""
    cls, text = class_for(config), config.get_text_config()
    if not isinstance(config, cls.config_class) and isinstance(text, cls.config_class):
        # The language model of a multimodal checkpoint.
        text.name_or_path, text.dtype = config.name_or_path, text.dtype or config.dtype
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
        config = text
    apply_changes(config, changes)
    if layout.resize_token_embeddings:
        text.vocab_size = layout.resize_token_embeddings
    return cls, config


def _agree_on_seed(layout: Layout, mesh: Mesh) -> int:
    """Seeds torch with rank 0's seed as well, so that the ranks of a replica shuffle their data alike."""
    seed = all_gather_objects(draw_seed() if layout.seed is None else layout.seed, mesh.world)[0]
    torch.manual_seed(seed)
    return seed


def shard(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    anatomy, stage = anatomy_of(model), None
    tokens = anatomy.token_embedding.num_embeddings if anatomy.token_embedding else None
    runs = [list(stack) for stack in anatomy.stacks.values()]
    record_whole(model)
    if mesh.pipeline.size > 1:
        stage = keep_stage(anatomy, mesh, layout.pipeline_schedule, layout.pipeline_split)
        runs = [list(stage.blocks[chunk.start : chunk.stop]) for chunk in stage.own_chunks]
    if mesh.tensor.size > 1:
        split_tensors(anatomy, mesh.tensor, runs if layout.splits_tokens else ())
    if stage and stage.schedule == "zero_bubble":
        postpone_weight_gradients(stage.blocks)
    model._placement = Placement(mesh, stage, layout.micro_batch_size, layout.splits_tokens, tokens)
    if mesh.tensor.size > 1 and stage is None:  # stages refuse any call of a part of the model
        model._placement.guard = SliceGuard(model, mesh.tensor)
    if mesh.model.size > 1:
        watch_for_torch_scaler(model)


def _shard_and_fill(
    model: PreTrainedModel, layout: Layout, mesh: Mesh, seed: int, matching: load.Matching | None
) -> None:
    initializer = Initializer(model, seed)
    _run_passes(model, layout, mesh)
    weights_device = torch.device("cpu") if layout.fsdp_cpu_offload else mesh.device
    load.fill(model, matching, initializer, mesh.device, weights_device)
    _prepare_engine(model, mesh)


def _run_passes(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    blocks = [block for stack in anatomy_of(model).stacks.values() for block in stack] if layout.fsdp else []
    shard(model, layout, mesh)
    if not layout.fsdp:
        return
    device_mesh = sharding_mesh(mesh, layout.fsdp_shard_size or mesh.gradient.size)
    fsdp_weights.cut_rows(model, fsdp_weights.shard_axis(device_mesh))
    on_this_stage = set(model.modules())
    options = FsdpOptions(device_mesh, layout.fsdp_param_dtype, layout.fsdp_cpu_offload)
    model._placement.units = Units(model, [block for block in blocks if block in on_this_stage], options)
    if model._placement.stage is not None:
        model._placement.stage.compute_dtype = layout.fsdp_param_dtype


def _prepare_engine(model: PreTrainedModel, mesh: Mesh) -> None:
    """Runs once the weights have their values."""
    if model._placement.units is not None:
        FsdpEngine(model).distribute()
    else:
        mark_parameters(model)
        prepare_process(mesh)


def _generation_config(model: PreTrainedModel, source: str, hub: dict[str, Any]) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(source, **hub)
    except OSError:
        return model.generation_config  # the checkpoint has none, and this one follows from the config


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _warn(mesh: Mesh, message: str) -> None:
    if mesh.world.rank == 0:
        warnings.warn(message, stacklevel=4)
