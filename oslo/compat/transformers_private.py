"""Every use of transformers' private attributes."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import torch
import transformers
from torch import nn
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.core_model_loading import WeightTransform
from transformers.integrations import hub_kernels, moe
from transformers.modeling_utils import _add_variant, _get_resolved_checkpoint_files, _get_tied_weight_keys
from transformers.models.auto import auto_factory
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import output_capturing
from transformers.utils.hub import DownloadKwargs
from transformers.utils.quantization_config import QuantizationConfigMixin

from oslo.compat.config_view import ConfigView
from oslo.compat.fields import overriding
from oslo.compat.mixins import original_classes

if TYPE_CHECKING:
    _Generates = GenerationMixin
else:
    _Generates = object  # a mixin comes before the model's own class

Model = TypeVar("Model", bound=PreTrainedModel)
RECORDS_OUTPUTS = output_capturing.__name__  # the file of the hooks that collect what a call has asked for
Dequantizer = Callable[[PreTrainedModel, torch.dtype], None]


def build(cls: type[Model], config: PreTrainedConfig, **kwargs: Any) -> Model:
    """A new model of the class. `kwargs` are those of `AutoModel.from_config`, such as `dtype`."""
    return cls._from_config(config, **kwargs)


def build_on_meta(cls: type[Model], config: PreTrainedConfig, **kwargs: Any) -> Model:
    """A new model of the class whose tensors have shapes and no memory."""
    with torch.device("meta"):
        return build(cls, config, **kwargs)


def meta_twin(model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
    """A whole model on the meta device, with a copy of this one's config and the class that it had before oslo."""
    return build_on_meta(original_classes(type(model))[0], copy.deepcopy(model.config), **kwargs)


def takes_config(cls: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    return cls.config_class is not None and isinstance(config, cls.config_class)


def named_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that saved a checkpoint. None if its config names none that transformers has."""
    return getattr(transformers, config.architectures[0], None) if config.architectures else None


def run_initializer(model: PreTrainedModel, module: nn.Module) -> None:
    """Runs the model's own initialisation of one module."""
    model._init_weights(module)


def has_custom_loss(model: PreTrainedModel) -> bool:
    """Whether someone has assigned `model.loss_function`."""
    return hasattr(model, "_loss_function")


def is_auto_model(cls: type) -> bool:
    """Whether the class is one of the `AutoModel*` factories."""
    return issubclass(cls, auto_factory._BaseAutoModelClass)


def auto_model_class(auto: type, config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that an `AutoModel*` class would build for the config, or None if it has none."""
    classes = inspect.getattr_static(auto, "_model_mapping")
    return auto_factory._get_model_class(config, classes) if type(config) in classes else None


def with_variant(name: str, variant: str | None) -> str:
    """The name that a weight file has in a variant, as "model.fp16.safetensors"."""
    return _add_variant(name, variant)


def weight_files(
    source: str, hub: dict[str, Any], variant: str | None, use_safetensors: bool | None, named: str | None
) -> list[str]:
    """The local paths of the files that `from_pretrained` reads. `named` is the config's `transformers_weights`."""
    paths, _ = _get_resolved_checkpoint_files(
        source,
        variant=variant,
        gguf_file=None,
        use_safetensors=use_safetensors,
        user_agent=None,
        is_remote_code=True,  # or it would ask the Hub's bot to open a pull request that converts .bin files
        transformers_explicit_filename=named,
        download_kwargs=cast(DownloadKwargs, hub | {"subfolder": hub.get("subfolder") or ""}),
    )
    return paths or []


def harmless_keys(model: PreTrainedModel) -> set[str]:
    """Patterns for checkpoint entries that the model is expected not to use."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return {*patterns, r"rotary_emb\.inv_freq"}  # older checkpoints store RoPE's frequencies


def keys_left_out_of_saves(model: PreTrainedModel) -> set[str]:
    """The tensors that `save_pretrained` does not store."""
    return set(model._keys_to_ignore_on_save or ())


def is_saved_by_transformers(model: PreTrainedModel) -> bool:
    """Whether `save_pretrained` writes something other than plain weights: quantized ones, an adapter, or code."""
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)
    return has_adapter or getattr(model, "hf_quantizer", None) is not None or model.is_remote_code()


def is_tied_copy(model: PreTrainedModel) -> Callable[[str], bool]:
    """A test for those names of a tied weight that `save_pretrained` drops in favour of another."""
    patterns = _get_tied_weight_keys(model)
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def used_conversions(model: PreTrainedModel) -> list[WeightTransform] | None:
    """The renamings and merges that loading applied, and `save_pretrained` undoes. None if nothing was loaded."""
    return getattr(model, "_weight_conversions", None)


def set_used_conversions(model: PreTrainedModel, conversions: list[WeightTransform] | None) -> None:
    """Sets the renamings and merges that `save_pretrained` will undo."""
    vars(model)["_weight_conversions"] = conversions


def attention_implementation(config: PreTrainedConfig) -> str:
    """The attention that the model is set to, such as "eager" or "sdpa"."""
    return config._attn_implementation or "eager"


def is_expert_stack(module: nn.Module) -> bool:
    """Whether the module holds all of a block's experts, behind transformers' experts interface."""
    return hasattr(module, "_is_expert_parallel")


GATE_METHOD = "_apply_gate"  # of a stack of experts


def has_default_gate(stack: nn.Module) -> bool:
    """Whether a gated stack computes `act_fn(gate) * up` between its layers, with the gate's features first."""
    return getattr(type(stack), GATE_METHOD, None) is moe._default_apply_gate


def apply_own_gate(stack: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """What a gated stack computes between its layers: (rows, 2 * intermediate_size) -> (rows, intermediate_size)."""
    return stack._apply_gate(gate_and_up)


def grouped_product(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`x @ matrices[e]` for the rows of each group e, by PyTorch's grouped kernel where the device has one."""
    return moe._grouped_mm(x, matrices, offs=ends)


def supports_sdpa(model: PreTrainedModel) -> bool:
    return bool(model._supports_sdpa)


def experts_implementation(stack: Any) -> str:
    """The products that the model's experts are set to, such as "grouped_mm"."""
    return stack.config._experts_implementation or "eager"


def skip_experts_beyond_the_last(experts: nn.Module) -> None:
    """Lets the stack be given the index `num_experts`, for which it computes nothing."""
    vars(experts)["_is_expert_parallel"] = True


def dtypes_by_pattern(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Name patterns and dtypes of the parameters that `from_pretrained` keeps in another dtype than `dtype`."""
    return model._get_dtype_plan(dtype)


def is_capturing_hook(hook: object) -> bool:
    """Whether it is one that transformers leaves on a module for good once `output_attentions` or the like was used."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def only_asks_for_gradients(hook: object) -> bool:
    """Whether it is the embedding's hook of `enable_input_require_grads`, which activation checkpointing adds too."""
    return getattr(hook, "__qualname__", "").startswith(f"{PreTrainedModel.enable_input_require_grads.__qualname__}.")


def captured_outputs() -> set[str]:
    """What those hooks record in the running call, such as "attentions"."""
    return {name for name in output_capturing._active_collector.get() or () if not name.startswith("_")}


def padding_token(generation_config: GenerationConfig) -> int | None:
    """What `generate` puts after the end of a finished row."""
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def read_prompt(
    model: PreTrainedModel, input_ids: torch.Tensor, generation_config: GenerationConfig, arguments: dict[str, Any]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """`generate`'s first call of the model. Returns the logits, and the arguments for the next token."""
    outputs = cast(Any, model)._prefill(input_ids, generation_config, arguments)
    return outputs.logits, next_arguments(model, outputs, arguments)


def next_arguments(
    model: PreTrainedModel, outputs: Mapping[str, Any], arguments: dict[str, Any], new_tokens: int = 1
) -> dict[str, Any]:
    """`generate`'s arguments for the model, with the cache of `outputs`, and masks and positions for more tokens."""
    return cast(Any, model)._update_model_kwargs_for_generation(outputs, dict(arguments), num_new_tokens=new_tokens)


def has_stock_token_loop(cls: type) -> bool:
    """Whether the class leaves the steps of `generate` that lie between two calls of the model as they are."""
    names = ("_sample", "_prefill", "_update_model_kwargs_for_generation", "_has_unfinished_sequences")
    return all(getattr(cls, name) is getattr(GenerationMixin, name) for name in names)


def drop_hub_kernels(model: PreTrainedModel) -> None:
    """Undoes `from_pretrained`'s default, by which `train()` and `eval()` on a GPU download kernels for some modules.

    Those replace each one's `forward`, and know nothing of slices or of fused blocks.
    """
    if any("_kernel_repo" in vars(module) for module in model.modules()):
        model.reset_kernels()
    elif model.use_kernels:
        vars(model).update(_use_kernels=False, _kernels_mode=None)


def without_optional_kernels() -> AbstractContextManager[None]:
    """In the body, models run their own PyTorch code, as they do for export, and not fla's or mamba_ssm's."""
    return overriding(hub_kernels, is_torchdynamo_exporting=lambda: True)


class SwitchedAttention(ConfigView):
    """A view of a config that gives its `replacement` as the attention implementation while the model is on sdpa.

    It may have an `eager_replacement` too.
    """

    @property
    def _attn_implementation(self) -> str:
        chosen = self.whole_config._attn_implementation
        if chosen == "eager":
            return getattr(self, "eager_replacement", chosen)
        return self.replacement if chosen == "sdpa" else chosen


class EditedProcessors(LogitsProcessorList):
    """A `logits_processor` argument for `generate`. Each processor that `generate` uses is first put through `edit`."""

    def __init__(self, processors: Iterable[LogitsProcessor], edit: Callable[[LogitsProcessor], Any]) -> None:
        super().__init__(processors)
        self.edit = edit


class EditsGeneration(_Generates):
    """Mixin for a model with `generate`, which honours `EditedProcessors`."""

    def _edit_stopping_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        """A subclass overrides this to change the criteria that `generate` has put together."""
        return criteria

    def _token_loop(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """A subclass overrides this to replace the loop of greedy decoding and sampling, which it is given."""
        return stock

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return self._token_loop(super()._sample)(*args, **kwargs)  # type: ignore[misc]

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        return self._edit_stopping_criteria(criteria)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        given = kwargs.get("logits_processor")
        if isinstance(given, EditedProcessors):
            return LogitsProcessorList(given.edit(processor) for processor in processors)
        return processors


def quantizes_module(model: PreTrainedModel, skipped: list[str] | None) -> Callable[[str], bool]:
    """A test for the paths at which `from_pretrained` would quantize a linear layer."""
    patterns = HfQuantizer.get_modules_to_not_convert(model, skipped, list(model._keep_in_fp32_modules or ()))
    return lambda path: should_convert_module(path, patterns)


def refuse_saving() -> NoReturn:
    raise ValueError(
        "A quantized model is not saved, since its weights cannot have been trained. Save its adapter, or call "
        "model.dequantize() first for a 16-bit model."
    )


class _OsloQuantizer(HfQuantizer):
    """Answers for a model that oslo has quantized, when transformers' `Trainer` and the model's methods ask."""

    is_trainable = True

    def __init__(self, config: QuantizationConfigMixin, dequantize: Dequantizer) -> None:
        super().__init__(config)
        self._restore = dequantize

    def is_serializable(self) -> bool:
        refuse_saving()

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        self._restore(model, dtype or model.dtype)
        for name in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(model).pop(name, None)
        return model

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        conversions = used_conversions(model)  # which stand for no quantization here
        model = super().dequantize(model, dtype or model.dtype)
        set_used_conversions(model, conversions)
        return model


def mark_as_quantized(
    model: PreTrainedModel, config: QuantizationConfigMixin, dequantize: Dequantizer, invites_casts: bool
) -> None:
    """Sets the attributes by which transformers, peft and TRL know a quantized model.

    Args:
        dequantize: what `model.dequantize()` is to run.
        invites_casts: whether to set the one on which TRL casts an adapter to bf16 in place, as a DTensor cannot be.
    """
    vars(model).update(hf_quantizer=_OsloQuantizer(config, dequantize), is_quantized=True)
    if invites_casts:
        setattr(model, "is_loaded_in_8bit" if getattr(config, "load_in_8bit", False) else "is_loaded_in_4bit", True)
