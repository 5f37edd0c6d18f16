"""The three ways to a parallel model: from a checkpoint, from a config, and from a model that is in memory."""

import copy
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint import load, vendors
from oslo.checkpoint.hub import pinned, without
from oslo.checkpoint.merge import MergedReader
from oslo.checkpoint.origin import Origin, origin_of, remember_origin, survey
from oslo.checkpoint.published import ConvertedReader, Naming
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import open_weights, refuse_old_split_files
from oslo.checkpoint.split import SplitReader
from oslo.compat.transformers_private import Model, build_on_meta, meta_twin, used_conversions
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, broadcast_from_first, failing_together
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import draw_seed
from oslo.distributed.shard import stored_buffers
from oslo.modeling import configs, low_precision, passes, proof
from oslo.modeling.configs import ClassFor, LoadOptions
from oslo.modeling.downloads import open_together
from oslo.quantization import config as quantization
from oslo.quantization.compressed import schemes_in
from oslo.quantization.stored import dequantizing
from oslo.runtime.state import ParallelModel

_FROM_THE_CACHE = {"local_files_only": True}
_TENSORS_COMPARED = 8


def from_pretrained(
    class_for: ClassFor[ParallelModel], source: str, kwargs: dict[str, Any], is_auto: bool
) -> ParallelModel:
    """Builds this rank's part of a checkpoint. `kwargs` are those of `from_pretrained_with_parallel`.

    Args:
        is_auto: whether it is for an `AutoModel*` class, whose overrides do not reach the generation config.
    """
    layout = Layout.take_from(kwargs)
    options = LoadOptions.take_from(kwargs)
    if options.stays_on_host and layout.fsdp:
        raise ValueError('device_map="cpu" is for ZeRO 3. With fsdp=True, leave it out or pass fsdp_cpu_offload=True.')

    refuse_old_split_files(source)
    options.hub = pinned(source, options.hub)
    asked, stored_fields, unused = configs.asked_config(source, options, kwargs)
    if unused:
        raise TypeError(f"from_pretrained_with_parallel got unexpected arguments: {', '.join(unused)}.")
    cls, config = configs.class_and_config(class_for, asked, layout.resize_token_embeddings, options)

    # Every fault that the config shows is found before any rank waits for another or downloads weights.
    whole = build_on_meta(cls, copy.deepcopy(config), **options.implementations)
    passes.check_layout(whole, layout)
    mesh = layout.mesh()
    if quantization.foreign_method(config):
        open_together(source, options, asked, mesh.world)
        return _from_transformers(cls, config, options, layout, mesh)
    form = quantization.fields_in(asked)
    schemes_in(form)  # raises for one that oslo cannot read, before the download
    fusing_refusal = proof.for_layout(whole, layout, mesh)
    seed = _agree_on_seed(layout, mesh)

    weights = open_together(source, options, asked, mesh.world)
    is_too_large = low_precision.is_too_large_to_widen(whole, layout, mesh, options)
    with failing_together(mesh.world):
        stored = vendors.native_reader(stored_fields, dequantizing(weights, whole, form))
        model, matching = _match_checkpoint(cls, config, stored, options, layout, mesh)
        if low_precision.settle_form(model, matching, form, options.dequantize, is_too_large):
            _warn(mesh, f"{source} would not fit if it were widened. It stays as stored, for inference or an adapter.")
        if model.can_generate():
            settings = configs.read_generation_config(source, options, {} if is_auto else kwargs)
            model.generation_config = settings or model.generation_config
        passes.shard_and_fill(model.eval(), layout, mesh, seed, matching, options.stays_on_host)
    origin_of(model).weights.release_memory()
    model._placed().fusing_refusal = fusing_refusal
    return model


def _from_transformers(
    cls: type[ParallelModel], config: PreTrainedConfig, options: LoadOptions, layout: Layout, mesh: Mesh
) -> ParallelModel:
    """For a quantization that only transformers can load, which every rank then holds whole."""
    names = ("variant", "use_safetensors", "key_mapping", "ignore_mismatched_sizes", "generation_config", "dtype")
    others = {name: getattr(options, name) for name in names}
    with failing_together(mesh.world):
        model = quantization.load_whole(cls, config, mesh.device, options.hub, **others, **options.implementations)
    assert isinstance(model, cls)
    in_place(model, layout)
    return model


def _match_checkpoint(
    cls: type[ParallelModel],
    config: PreTrainedConfig,
    stored: Reader,
    options: LoadOptions,
    layout: Layout,
    mesh: Mesh,
) -> tuple[ParallelModel, load.Matching]:
    """The whole model on the meta device, and which stored tensor each of its weights comes from."""
    source = str(config.name_or_path)
    stored_config = _stored_config(source, options) or copy.deepcopy(config)
    if isinstance(stored, SplitReader) and stored.manifest.text_class not in (None, cls.__name__):
        stored = MergedReader(stored, stored_config)  # its tensors have the names of another class
    stored_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else stored.dtype()
    config_dtype = None if config.dtype == "auto" else config.dtype
    model = build_on_meta(cls, config, dtype=options.dtype or config_dtype or stored_dtype, **options.implementations)
    reader = stored if isinstance(stored, SplitReader) else ConvertedReader(stored, model, options.key_mapping)
    if load.contradicts_tying(model, reader):
        _warn(mesh, f"{source} has different values for its tied weights, so they are loaded untied.")
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model = build_on_meta(cls, config)
    load.keep_precise_weights(model)

    token_tables = configs.token_tables(model) if layout.resize_token_embeddings else ()
    matching = load.match(model, reader, token_tables, options.ignore_mismatched_sizes)
    if matching.missing:
        _warn(mesh, f"These weights are not in {source} and start at random: {_listed(matching.missing)}.")
    if matching.unused:
        _warn(mesh, f"These weights in {source} are not used by {cls.__name__}: {_listed(matching.unused)}.")
    origin = survey(model, matching, stored_config)
    remember_origin(model, replace(origin, source=source, hub=options.hub, variant=options.variant, dtype=stored_dtype))
    return model, matching


def _stored_config(source: str, options: LoadOptions) -> PreTrainedConfig | None:
    """The source's own, without overrides. Where the caller has given another, it may have none that can be read."""
    if configs.has_config(source, options.hub, options.variant):
        with suppress(ValueError):
            return configs.read_config(source, options.hub, options.variant, {})[0]
    return None


def outline(class_for: ClassFor[Model], source: str, kwargs: dict[str, Any]) -> Model:
    """The whole model that `from_pretrained` would build, with no weights. Reads nothing but the config."""
    overrides = dict(kwargs)
    layout = Layout.take_from(overrides)
    options = LoadOptions.take_from(overrides)
    options.hub = without(options.hub, "force_download")
    refuse_old_split_files(source)
    asked = configs.asked_config(source, options, overrides)[0]
    cls, config = configs.class_and_config(class_for, asked, layout.resize_token_embeddings, options)
    if options.dequantize not in (None, True):
        quantization.keep_published(config, configs.stored_quantization(source, options, asked), options.dequantize)
    return outline_from_config(cls, config)


def outline_from_config(cls: type[Model], config: PreTrainedConfig) -> Model:
    """The whole model, with no weights. Raises `ValueError` for a bad config, `ImportError` for a missing library."""
    try:
        return build_on_meta(cls, config)
    except (ValueError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{cls.__name__} cannot be built from this config: {error!r}.") from error


def from_config(class_for: ClassFor[ParallelModel], config: PreTrainedConfig, kwargs: dict[str, Any]) -> ParallelModel:
    """Builds this rank's part of a model with random weights, which one seed makes the same at every layout."""
    layout = Layout.take_from(kwargs)
    options = LoadOptions(**{name: kwargs.pop(name, None) for name in ("quantization_config", "quantize_experts")})
    cls, config = configs.class_and_config(class_for, config, layout.resize_token_embeddings, options)
    model = build_on_meta(cls, config, **kwargs)
    passes.check_layout(model, layout)
    remember_origin(model, Origin(Naming.of(model)))
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh)
    passes.shard_and_fill(model, layout, mesh, _agree_on_seed(layout, mesh), None)
    model._placed().fusing_refusal = fusing_refusal
    return model


def in_place(model: ParallelModel, layout: Layout) -> None:
    """Shards a model that is in memory."""
    if getattr(model, "hf_quantizer", None) is None:
        quantization.forget_published(model.config)
    passes.check_layout(model, layout)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise ValueError("The model has no weights, or has offloaded some. Use from_pretrained_with_parallel.")
    mesh = layout.mesh()
    fusing_refusal = proof.for_layout(model, layout, mesh)
    _agree_on_seed(layout, mesh)
    origin = _trace_origin(model, mesh.world)
    if layout.resize_token_embeddings:
        model.resize_token_embeddings(layout.resize_token_embeddings)
    if mesh.world.size > 1:
        # Ranks may have drawn different weights, for a new head at least.
        for tensor in (*model.parameters(), *stored_buffers(model).values()):
            if type(tensor) not in (torch.Tensor, nn.Parameter) and quantization.is_quantized(model.config):
                continue  # another library's quantized weight, which every rank has made from the same checkpoint
            tensor.detach().copy_(broadcast_from_first(tensor, mesh.world, mesh.device))
    remember_origin(model, origin)
    passes.shard_in_memory(model, layout, mesh)
    model._placed().fusing_refusal = fusing_refusal


def _agree_on_seed(layout: Layout, mesh: Mesh) -> int:
    """Seeds torch with rank 0's seed as well, so that the ranks of a replica shuffle their data alike."""
    seed = all_gather_objects(draw_seed() if layout.seed is None else layout.seed, mesh.world)[0]
    torch.manual_seed(seed)
    return seed


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _warn(mesh: Mesh, message: str) -> None:
    if mesh.world.rank == 0:
        warnings.warn(message, stacklevel=5)


def _trace_origin(model: PreTrainedModel, world: Axis) -> Origin:
    """For a whole model that transformers has loaded, which keeps only its source's name. Call it on every rank.

    A save gives back the source's other tensors only if the name still leads to the weights that the model has.
    """
    source = model.name_or_path if used_conversions(model) is not None else None
    bare = Origin(Naming.of(model), source)
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    found = _survey(model, source) if source and not is_quantized else None
    if not all(all_gather_objects(found is not None, world)) or found is None:
        return bare
    if all(all_gather_objects(_has_the_weights(model, found), world)):
        found.weights.release_memory()
        return found
    if found.weights.carried.shapes and world.rank == 0:
        first, *others = found.weights.carried.shapes
        warnings.warn(
            f"The model's weights are not those that {source} has now, so its {first} and {len(others)} more tensors "
            "will not be saved with the model. from_pretrained_with_parallel keeps them.",
            stacklevel=4,
        )
    return bare


def _survey(model: PreTrainedModel, source: str) -> Origin | None:
    try:
        config = configs.read_config(source, _FROM_THE_CACHE, None, {})[0]
        if quantization.fields_in(config):  # transformers has widened it
            return None
        stored = open_weights(source, _FROM_THE_CACHE, config=config)
        twin = meta_twin(model, dtype=model.dtype)
        matching = load.match(twin, ConvertedReader(stored, twin), (), ignore_mismatch=True)
    except (OSError, ValueError, TypeError):  # it is no longer there, or the class needs more than a config
        return None
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else stored.dtype()
    return replace(survey(twin, matching, config), source=source, dtype=dtype, new_weights=frozenset())


def _has_the_weights(model: PreTrainedModel, origin: Origin) -> bool:
    """Judged by the first rows of a few matrices, which differ if the model came from another revision."""
    weights, own = origin.weights, model.state_dict()
    reader = weights.reader
    assert isinstance(reader, ConvertedReader)
    names = [name for name, entry in weights.entries.items() if name in own and not reader.is_built(entry)]
    names = [name for name in names if own[name].ndim == 2]
    sample = names[:: max(1, len(names) // _TENSORS_COMPARED)]
    first_rows = {name: next(reader.blocks_of_rows(weights.entries[name])) for name in sample}
    return bool(sample) and all(
        torch.equal(rows.to(own[name].dtype), own[name][: len(rows)].cpu()) for name, rows in first_rows.items()
    )
