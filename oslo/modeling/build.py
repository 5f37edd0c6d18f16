"""The three ways to a parallel model: from a checkpoint, from a config, and from a model that is in memory."""

import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo import vendors
from oslo.checkpoint import load
from oslo.checkpoint.converted_reader import ConvertedReader
from oslo.checkpoint.origin import Origin, remember_origin
from oslo.checkpoint.published import Naming, conversions_by_key
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import naming_what_is_missing, open_weights, options_for_config, refuse_old_split_files
from oslo.checkpoint.split_reader import SplitReader
from oslo.compat.transformers_private import build_on_meta, set_used_conversions, used_conversions
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import draw_seed
from oslo.distributed.shard import stored_buffers
from oslo.modeling import passes, proof
from oslo.modeling.config_changes import CONFIG_CHANGES, apply_changes
from oslo.modeling.layout import Layout
from oslo.quantization import config as quantization
from oslo.quantization.foreign import load_whole
from oslo.quantization.stored import dequantizing

ClassFor = Callable[[PreTrainedConfig], type[PreTrainedModel]]  # gives the class to build for a config

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NO_EFFECT = ("low_cpu_mem_usage", "trust_remote_code", "weights_only")
_REFUSED = {
    "device_map": "the layout decides where each weight goes",
    "distributed_config": "pass tensor_parallel_size instead",
    "tp_plan": "pass tensor_parallel_size instead",
    "gguf_file": "oslo reads safetensors and .bin files",
    "state_dict": "load it with from_pretrained, then call oslo.parallelize",
}


@dataclass
class _LoadOptions:
    """The arguments of transformers' `from_pretrained`, other than those that override a field of the config."""

    hub: dict[str, Any]
    variant: str | None
    use_safetensors: bool | None
    ignore_mismatched_sizes: bool
    generation_config: GenerationConfig | None
    dtype: torch.dtype | str | None  # None is the checkpoint's own
    attention: dict[str, Any]  # `attn_implementation`, if it was given
    stays_on_host: bool  # device_map="cpu": the weights wait there for ZeRO 3 to partition them

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> Self:
        """Removes these arguments from `kwargs`."""
        stays_on_host = kwargs.get("device_map") == "cpu"
        if stays_on_host:
            del kwargs["device_map"]
        for name, reason in _REFUSED.items():
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"from_pretrained_with_parallel does not take {name}: {reason}.")
        for name in _NO_EFFECT:
            kwargs.pop(name, None)
        dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
        return cls(
            hub={name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs},
            variant=kwargs.pop("variant", None),
            use_safetensors=kwargs.pop("use_safetensors", None),
            ignore_mismatched_sizes=kwargs.pop("ignore_mismatched_sizes", False),
            generation_config=kwargs.pop("generation_config", None),
            dtype=next((dtype for dtype in dtypes if dtype not in (None, "auto")), None),
            attention={name: kwargs.pop(name) for name in ("attn_implementation",) if name in kwargs},
            stays_on_host=stays_on_host,
        )


def from_pretrained(class_for: ClassFor, source: str | os.PathLike[str], kwargs: dict[str, Any]) -> PreTrainedModel:
    """Builds this rank's part of a checkpoint. `kwargs` are those of `from_pretrained_with_parallel`."""
    source = os.fspath(source)
    layout = Layout.take_from(kwargs)
    options = _LoadOptions.take_from(kwargs)
    changes = kwargs.pop(CONFIG_CHANGES, {})
    wanted_quantization = kwargs.pop("quantization_config", None)
    if options.stays_on_host and layout.fsdp:
        raise ValueError('device_map="cpu" is for ZeRO 3. With fsdp=True, leave it out or pass fsdp_cpu_offload=True.')

    refuse_old_split_files(source)
    config = kwargs.pop("config", None) or source
    stored_config: dict[str, Any] = {}
    if not isinstance(config, PreTrainedConfig):
        config, stored_config, kwargs = read_config(os.fspath(config), options.hub, options.variant, kwargs)
    if kwargs:
        raise TypeError(f"from_pretrained_with_parallel got unexpected arguments: {', '.join(kwargs)}.")
    config = copy.deepcopy(config)
    config.name_or_path = source
    stored_quantization = quantization.fields_in(config)
    cls, config = _class_and_config(class_for, config, layout, changes, wanted_quantization)

    # Every fault that the config shows is found before any rank waits for another or downloads weights.
    whole = build_on_meta(cls, copy.deepcopy(config), **options.attention)
    layout.check_model(whole)
    mesh = layout.mesh()
    if quantization.foreign_method(config):
        return _from_transformers(cls, config, options, layout, mesh)
    fusing_refusal = proof.for_layout(whole, layout, mesh, passes.shard)
    seed = _agree_on_seed(layout, mesh)

    with failing_together(mesh.world):
        weights = open_weights(source, options.hub, options.variant, options.use_safetensors)
        reader = vendors.native_reader(stored_config, dequantizing(weights, whole, stored_quantization))
        model, matching = _match_checkpoint(cls, config, reader, options, layout, mesh)
        passes.shard_and_fill(model.eval(), layout, mesh, seed, matching, options.stays_on_host)
    model._placement.fusing_refusal = fusing_refusal
    return model


def _from_transformers(
    cls: type[PreTrainedModel], config: PreTrainedConfig, options: _LoadOptions, layout: Layout, mesh: Mesh
) -> PreTrainedModel:
    """For a quantization that only transformers can load, which every rank then holds whole."""
    names = ("variant", "use_safetensors", "ignore_mismatched_sizes", "generation_config", "dtype")
    others = {name: getattr(options, name) for name in names}
    with failing_together(mesh.world):
        model = load_whole(cls, config, mesh.device, options.hub, **others, **options.attention)
    in_place(model, layout)
    return model


def _match_checkpoint(
    cls: type[PreTrainedModel],
    config: PreTrainedConfig,
    stored: Reader,
    options: _LoadOptions,
    layout: Layout,
    mesh: Mesh,
) -> tuple[PreTrainedModel, load.Matching]:
    """The whole model on the meta device, and which stored tensor each of its weights comes from."""
    source = config.name_or_path
    stored_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else stored.dtype()
    config_dtype = None if config.dtype == "auto" else config.dtype
    model = build_on_meta(cls, config, dtype=options.dtype or config_dtype or stored_dtype, **options.attention)
    reader = stored if isinstance(stored, SplitReader) else ConvertedReader(stored, model)
    if load.contradicts_tying(model, reader):
        _warn(mesh, f"{source} has different values for its tied weights, so they are loaded untied.")
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model = build_on_meta(cls, config)
    load.keep_precise_weights(model)

    resizable: set[nn.Parameter] = set()
    if layout.resize_token_embeddings:
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            resizable.update(layer.parameters())
    matching = load.match(model, reader, resizable, options.ignore_mismatched_sizes)
    if matching.missing:
        _warn(mesh, f"These weights are not in {source} and start at random: {_listed(matching.missing)}.")
    if matching.unused:
        _warn(mesh, f"These weights in {source} are not used by {cls.__name__}: {_listed(matching.unused)}.")

    if model.can_generate():
        where = options_for_config(source, options.hub, options.variant, GENERATION_CONFIG_NAME)
        model.generation_config = copy.deepcopy(options.generation_config) or _generation_config(model, source, where)

    # What a merged save needs, to write the names and the dtype of the source.
    if isinstance(reader, SplitReader):  # which stands for the source of the model that saved it
        stored_dtype = reader.source_dtype or stored_dtype
        set_used_conversions(model, conversions_by_key(model, reader.conversions))
    else:
        set_used_conversions(model, reader.used_conversions)
    new_weights = frozenset([*matching.missing, *matching.resized])
    remember_origin(model, Origin(Naming.of(model), source, options.hub, options.variant, stored_dtype, new_weights))
    return model, matching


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


def outline(class_for: ClassFor, source: str, kwargs: dict[str, Any]) -> PreTrainedModel:
    """The whole model that `from_pretrained` would build, with no weights. Reads nothing but the config."""
    hub = {name: value for name, value in kwargs.items() if name in HUB_OPTIONS}
    others = (
        *HUB_OPTIONS,
        *_NO_EFFECT,
        "variant",
        "dtype",
        "torch_dtype",
        "attn_implementation",
        "config",
        "device_map",
        "quantization_config",
    )
    overrides = {name: value for name, value in kwargs.items() if name not in (*others, CONFIG_CHANGES)}
    refuse_old_split_files(source)
    config = kwargs.get("config") or source
    if not isinstance(config, PreTrainedConfig):
        config = read_config(os.fspath(config), hub, kwargs.get("variant"), overrides)[0]
    layout = Layout(resize_token_embeddings=kwargs.get("resize_token_embeddings"))
    changes, wanted_quantization = kwargs.get(CONFIG_CHANGES, {}), kwargs.get("quantization_config")
    return build_on_meta(*_class_and_config(class_for, copy.deepcopy(config), layout, changes, wanted_quantization))


def from_config(class_for: ClassFor, config: PreTrainedConfig, kwargs: dict[str, Any]) -> PreTrainedModel:
    """Builds this rank's part of a model with random weights, which one seed makes the same at every layout."""
    layout = Layout.take_from(kwargs)
    wanted_quantization = kwargs.pop("quantization_config", None)
    cls, config = _class_and_config(class_for, copy.deepcopy(config), layout, {}, wanted_quantization)
    model = build_on_meta(cls, config, **kwargs)
    layout.check_model(model)
    remember_origin(model, Origin(Naming.of(model)))
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh, passes.shard)
    passes.shard_and_fill(model, layout, mesh, _agree_on_seed(layout, mesh), None)
    model._placement.fusing_refusal = fusing_refusal
    return model


def in_place(model: PreTrainedModel, layout: Layout) -> None:
    """Shards a model that is in memory."""
    layout.check_model(model)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise ValueError("The model has no weights, or has offloaded some. Use from_pretrained_with_parallel.")
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh, passes.shard)
    _agree_on_seed(layout, mesh)
    if layout.resize_token_embeddings:
        model.resize_token_embeddings(layout.resize_token_embeddings)
    if mesh.world.size > 1:
        # Ranks may have drawn different weights, for a new head at least.
        for tensor in (*model.parameters(), *stored_buffers(model).values()):
            if type(tensor) not in (torch.Tensor, nn.Parameter) and quantization.is_quantized(model.config):
                continue  # another library's quantized weight, which every rank has made from the same checkpoint
            value = tensor.detach().to(mesh.device).contiguous()
            dist.broadcast(value, 0, group=mesh.world.group)
            tensor.detach().copy_(value)
    is_pretrained = used_conversions(model) is not None
    remember_origin(model, Origin(Naming.of(model), model.name_or_path if is_pretrained else None))
    passes.shard_in_memory(model, layout, mesh)
    model._placement.fusing_refusal = fusing_refusal


def _class_and_config(
    class_for: ClassFor, config: PreTrainedConfig, layout: Layout, changes: dict[str, Any], wanted_quantization: Any
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The class to build, and its config with the caller's changes. It changes `config` in place."""
    cls = class_for(config)
    text = config.get_text_config()
    if not isinstance(config, cls.config_class) and isinstance(text, cls.config_class):
        # The language model of a multimodal checkpoint.
        text.name_or_path = config.name_or_path
        text.dtype = text.dtype or config.dtype
        if stored_quantization := getattr(config, "quantization_config", None):
            text.quantization_config = stored_quantization
        config = text
    if wanted_quantization is not None:  # it replaces the one with which an adapter was trained
        changes = {name: value for name, value in changes.items() if name != "quantization_config"}
    apply_changes(config, changes)
    quantization.request(config, wanted_quantization)
    if layout.resize_token_embeddings:
        text.vocab_size = layout.resize_token_embeddings
    return cls, config


def _agree_on_seed(layout: Layout, mesh: Mesh) -> int:
    """Seeds torch with rank 0's seed as well, so that the ranks of a replica shuffle their data alike."""
    seed = all_gather_objects(draw_seed() if layout.seed is None else layout.seed, mesh.world)[0]
    torch.manual_seed(seed)
    return seed


def _generation_config(model: PreTrainedModel, source: str, hub: dict[str, Any]) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(source, **hub)
    except OSError:
        return model.generation_config  # the checkpoint has none, and this one follows from the config


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _warn(mesh: Mesh, message: str) -> None:
    if mesh.world.rank == 0:
        warnings.warn(message, stacklevel=5)
