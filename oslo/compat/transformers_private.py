"""Every use of transformers' private attributes."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedConfig, PreTrainedModel, StoppingCriteriaList
from transformers.core_model_loading import WeightTransform
from transformers.modeling_utils import _get_tied_weight_keys
from transformers.models.auto import auto_factory

from oslo.compat.config_view import ConfigView


def build(cls: Any, config: PreTrainedConfig, **kwargs: Any) -> PreTrainedModel:
    """As `AutoModel.from_config`, for a class that is known."""
    return cls._from_config(config, **kwargs)


def build_on_meta(cls: Any, config: PreTrainedConfig, **kwargs: Any) -> PreTrainedModel:
    with torch.device("meta"):
        return build(cls, config, **kwargs)


def run_initializer(model: PreTrainedModel, module: nn.Module) -> None:
    """Runs the model's own initialisation of one module."""
    model._init_weights(module)


def has_custom_loss(model: PreTrainedModel) -> bool:
    """Whether someone has assigned `model.loss_function`."""
    return hasattr(model, "_loss_function")


def is_auto_model(cls: type) -> bool:
    return issubclass(cls, auto_factory._BaseAutoModelClass)


def auto_model_class(auto: Any, config: PreTrainedConfig) -> type | None:
    """The class that an `AutoModel*` class would build for the config."""
    known = type(config) in auto._model_mapping
    return auto_factory._get_model_class(config, auto._model_mapping) if known else None


def harmless_keys(model: PreTrainedModel) -> set[str]:
    """Patterns for checkpoint entries that the model is expected not to use."""
    return {*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq"}


def keys_left_out_of_saves(model: PreTrainedModel) -> set[str]:
    """The tensors that `save_pretrained` does not store."""
    return set(model._keys_to_ignore_on_save or ())


def is_tied_copy(model: PreTrainedModel) -> Callable[[str], bool]:
    """A test for those names of a tied weight that `save_pretrained` drops in favour of another."""
    patterns = _get_tied_weight_keys(model)
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def used_conversions(model: PreTrainedModel) -> list[WeightTransform] | None:
    """Those that loading applied to the checkpoint, and `save_pretrained` undoes. None if nothing was loaded."""
    return getattr(model, "_weight_conversions", None)


def set_used_conversions(model: PreTrainedModel, conversions: list[WeightTransform] | None) -> None:
    model._weight_conversions = conversions


def attention_implementation(config: PreTrainedConfig) -> str:
    return config._attn_implementation or "eager"


def is_expert_stack(module: nn.Module) -> bool:
    return hasattr(module, "_is_expert_parallel")


def skip_experts_beyond_the_last(experts: Any) -> None:
    """Lets the stack be given the index `num_experts`, for which it computes nothing."""
    experts._is_expert_parallel = True


def dtypes_by_pattern(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For the parameters that `from_pretrained` keeps in another dtype than the model's."""
    return model._get_dtype_plan(dtype)


class SwitchedAttention(ConfigView):
    """Names `replacement` as the attention implementation for as long as the model is set to sdpa."""

    @property
    def _attn_implementation(self) -> str:
        chosen = self.whole_config._attn_implementation
        return self.replacement if chosen == "sdpa" else chosen


class EditedProcessors(LogitsProcessorList):
    """A `logits_processor` argument that also swaps processors in the list that `generate` makes."""

    def __init__(self, processors: Iterable[LogitsProcessor], edit: Callable[[LogitsProcessor], Any]) -> None:
        super().__init__(processors)
        self.edit = edit


class EditsGeneration:
    """Mixin for a model with `generate`, which honours `EditedProcessors`."""

    def _edit_stopping_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        return criteria

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        return self._edit_stopping_criteria(super()._get_stopping_criteria(*args, **kwargs))  # type: ignore[misc]

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        made = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        given = kwargs.get("logits_processor")
        return LogitsProcessorList(map(given.edit, made)) if isinstance(given, EditedProcessors) else made
