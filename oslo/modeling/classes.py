"""The drop-in classes: transformers' own, with the mixin in front."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from oslo.checkpoint import vendors
from oslo.compat.mixins import with_mixin
from oslo.compat.transformers_private import Model, auto_model_class, drop_hub_kernels, is_auto_model
from oslo.decoding.install import weights_of
from oslo.distributed.layout import Layout
from oslo.fusion.fuse import fused_classes
from oslo.modeling import build
from oslo.modeling.loading import ParallelLoadingMixin
from oslo.modeling.mixin import ParallelMixin, drop_in
from oslo.quantization import config as quantization


def _adopt(model: PreTrainedModel) -> ParallelMixin:
    """Moves a transformers model to its drop-in class, in place."""
    model.__class__ = drop_in(type(model))
    assert isinstance(model, ParallelMixin)
    return model


def parallelize(model: Model, **layout: Any) -> Model:
    """Shards a transformers model that is already in memory, in place. Call it on every rank.

    Args:
        model: the whole model, plain or fused. All ranks start from rank 0's weights.
        **layout: the layout arguments of `from_pretrained_with_parallel` but for `deployment`, and its
            `quantization_config` and `quantize_experts`.

    Returns:
        The same object, which now holds this rank's part and has oslo's methods.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"parallelize takes a transformers model, not {type(model).__name__}.")
    if getattr(model, "_placement", None) is not None:
        raise ValueError("This model is parallel already. Load it again to change its layout.")
    quantize_experts = layout.pop("quantize_experts", None)
    if (wanted := layout.pop("quantization_config", None)) is not None:
        is_published = quantization.is_published(quantization.fields_in(model.config))
        if is_published and getattr(model, "hf_quantizer", None) is not None:
            raise ValueError("transformers holds this model quantized already. Use from_pretrained_with_parallel.")
        quantization.request(model.config, wanted, quantize_experts)
    chosen = Layout(**layout)
    adopted = _adopt(model)
    drop_hub_kernels(adopted)
    with unfused(adopted):
        build.in_place(adopted, chosen)
    return model


@contextmanager
def unfused(model: ParallelMixin) -> Iterator[None]:
    """Unfuses the model while the body changes its modules, and then fuses again what was fused."""
    was_fused_whole = model._fuses_head
    classes = None if was_fused_whole else fused_classes(model)
    weights = weights_of(model)
    model.unfuse()
    try:
        yield
    finally:
        if was_fused_whole or classes:
            model.fuse(classes, weights)


class AutoMixin(ParallelLoadingMixin):
    """Mixin for the `AutoModel*` classes, which makes them return models of the drop-in classes."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        _adopt(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    @classmethod
    def from_config(cls, *args: Any, **kwargs: Any) -> ParallelMixin:
        return _adopt(super().from_config(*args, **kwargs))  # type: ignore[misc]

    @classmethod
    def _class_for(cls, config: PreTrainedConfig) -> type[ParallelMixin]:
        own = vendors.model_class(config) if cls.__name__ == "AutoModelForCausalLM" else None
        found = own or auto_model_class(cls, config)
        if found is None:
            raise ValueError(f"transformers has no {cls.__name__} for {config.model_type!r}. Choose another head.")
        return drop_in(found)


def counterpart(original: object) -> Any:
    """What stands in oslo for something of transformers': a drop-in class for a model, and otherwise the same."""
    if not isinstance(original, type) or getattr(transformers, original.__name__, None) != original:
        return original  # such as a part of a model, which `fuse` and `isinstance` must find as it is
    if issubclass(original, PreTrainedModel):
        return drop_in(original)
    return with_mixin(AutoMixin, original) if is_auto_model(original) else original


def lookup(name: str) -> type | None:
    """What `from oslo import <name>` gives for one of transformers' classes."""
    found = getattr(transformers, name, None)
    if isinstance(found, type):
        is_model = issubclass(found, PreTrainedModel) or is_auto_model(found)
        return counterpart(found) if is_model or name.endswith(("Config", "Tokenizer", "TokenizerFast")) else None
    return _layer_class(name)


def _layer_class(name: str) -> type | None:
    """A layer's class from its family's modeling file. Its name starts as the config's does: GPT2MLP, GPT2Config."""
    stems = {config.removesuffix("Config"): model_type for model_type, config in CONFIG_MAPPING_NAMES.items()}
    matching = [stem for stem in stems if name.startswith(stem)]
    for stem in sorted(matching, key=len, reverse=True):
        folder = model_type_to_module_name(stems[stem])
        path = f"transformers.models.{folder}.modeling_{folder}"
        if importlib.util.find_spec(path):
            found = getattr(importlib.import_module(path), name, None)
            if isinstance(found, type) and issubclass(found, nn.Module):
                return found
    return None
