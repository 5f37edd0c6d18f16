"""What oslo uses of transformers' quantizers: their choice of layers, and the marks that they leave on a model."""

from collections.abc import Callable
from typing import NoReturn

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from oslo.compat.transformers_private import set_used_conversions, used_conversions

Dequantize = Callable[[PreTrainedModel, torch.dtype], None]


def quantizes_module(model: PreTrainedModel, skipped: list[str] | None) -> Callable[[str], bool]:
    """A test for the paths at which `from_pretrained` would quantize a linear layer."""
    patterns = HfQuantizer.get_modules_to_not_convert(model, skipped, list(model._keep_in_fp32_modules or ()))
    return lambda path: should_convert_module(path, patterns)


def refuse_saving() -> NoReturn:
    raise ValueError(
        "A quantized model is not saved, since its weights cannot have been trained. Save its adapter, or call "
        "model.dequantize() first for a 16-bit model."
    )


class _Quantizer(HfQuantizer):
    """Answers for a model that oslo has quantized, when transformers' `Trainer` and the model's methods ask."""

    is_trainable = True

    def __init__(self, config: BitsAndBytesConfig, dequantize: Dequantize) -> None:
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
    model: PreTrainedModel, config: BitsAndBytesConfig, dequantize: Dequantize, invites_casts: bool
) -> None:
    """Sets the attributes by which transformers, peft and TRL know a quantized model.

    Args:
        dequantize: what `model.dequantize()` is to run.
        invites_casts: whether to set the one on which TRL casts an adapter to bf16 in place, as a DTensor cannot be.
    """
    vars(model).update(hf_quantizer=_Quantizer(config, dequantize), is_quantized=True)
    if invites_casts:
        setattr(model, "is_loaded_in_8bit" if config.load_in_8bit else "is_loaded_in_4bit", True)
