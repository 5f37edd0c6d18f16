"""Which dtype a run stores its weights in, and which it computes in."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from oslo.checkpoint.dtypes import DTYPES
from oslo.distributed import ds_config
from oslo.training.presets import PeftType
from oslo.training.state import TrainedModel

if TYPE_CHECKING:
    from oslo.training.config import TrainConfig


def chosen(config: "TrainConfig") -> str:
    if config.precision != "auto":
        return config.precision
    has_bf16 = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    return ds_config.precision(config.ds_config) or ("bf16" if has_bf16 else "fp32")


def weight_dtype(config: "TrainConfig") -> torch.dtype:
    """A plain optimizer needs fp32 weights, or small updates are rounded away. DeepSpeed keeps a copy of its own."""
    has_engine = bool(ds_config.engine_settings(config.ds_config))
    is_narrow = has_engine or config.peft_type != PeftType.ALL or config.optimizer.endswith("lomo")
    return DTYPES[chosen(config)] if is_narrow else torch.float32


def gathered_dtype(config: "TrainConfig") -> torch.dtype | None:
    """FSDP2 sends fp32 weights in bf16, which halves its traffic. fp16 gradients would overflow before the scaler."""
    is_mixed = config.fsdp and chosen(config) == "bf16" and weight_dtype(config) == torch.float32
    return torch.bfloat16 if is_mixed else None


def autocast(config: "TrainConfig", model: TrainedModel) -> AbstractContextManager[Any]:
    """For weights that are wider than the precision."""
    dtype = DTYPES[chosen(config)]
    is_needed = dtype != torch.float32 and model.dtype == torch.float32
    return torch.autocast(model.device.type, dtype) if is_needed else nullcontext()
