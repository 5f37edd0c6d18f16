"""Tiny models with a config's switches, and batches for them."""

import inspect
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.compat.transformers_private import auto_model_class, build, build_on_meta
from oslo.distributed.random import seeded
from oslo.distributed.shard import stored_buffers
from oslo.families import verified
from oslo.families.shrink import MOST_POSITIONS, VOCABULARY, shrink, without_dropout
from oslo.kernels import native

ROWS, LENGTH = 3, 9
CPU = torch.device("cpu")
_MOST_PARAMETERS = 20_000_000


def head_class(config: PreTrainedConfig) -> Any:
    """The class that a check trains for this config, or None if transformers has no such head for it."""
    heads = ["CausalLM", "MaskedLM", "ImageClassification"]
    if config.is_encoder_decoder:
        heads.insert(0, "Seq2SeqLM")
    elif getattr(config, "is_decoder", None) is False:
        heads.insert(0, "MaskedLM")
    found = (auto_model_class(getattr(transformers, f"AutoModelFor{head}"), config) for head in heads)
    return next(filter(None, found), None)


def config_for(cls: Any, config: PreTrainedConfig) -> PreTrainedConfig:
    """The class may be the language model of a multimodal checkpoint."""
    return config if isinstance(config, cls.config_class) else config.get_text_config()


def tiny_config(cls: Any, config: PreTrainedConfig, heads: int = 4, blocks: int = 4) -> PreTrainedConfig:
    """Shrunk; or, if its sizes are small and do not shrink to ones that fit together, as it is."""
    most = _MOST_PARAMETERS * max(1, heads // 4) ** 2
    try:
        tiny = config_for(cls, shrink(config, heads, blocks))
        if build_on_meta(cls, tiny).num_parameters() > most:
            raise ValueError("it has sizes that oslo does not know")
    except Exception:
        tiny = config_for(cls, without_dropout(config))
        if build_on_meta(cls, tiny).num_parameters() > _MOST_PARAMETERS // 10:
            raise
    vars(tiny).pop("quantization_config", None)  # its weights are random, and in fp32
    tiny.update({"return_dict": True, "output_attentions": False, "output_hidden_states": False})
    return tiny


def random_model(cls: Any, config: PreTrainedConfig, seed: int = 0, **options: Any) -> PreTrainedModel:
    """In fp32 on the CPU, with no zero bias or unit gain, and weights large enough that a wrong slice shows."""
    with seeded(seed, CPU), CPU, torch.no_grad():
        model = build(cls, config, dtype=torch.float32, **options)
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.1)
        for buffer in filter(Tensor.is_floating_point, stored_buffers(model).values()):
            buffer += 0.05 * torch.randn_like(buffer)
    return model


def padded_tokens(model: PreTrainedModel, side: str) -> dict[str, Tensor]:
    """Rows of three lengths, with tokens from both ends of the vocabulary."""
    vocabulary = min(VOCABULARY, getattr(model.config.get_text_config(), "vocab_size", VOCABULARY))
    ids = torch.randint(3, vocabulary // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    ids[:, 3::2] = vocabulary - ids[:, 3::2]
    mask = (torch.arange(LENGTH) < LENGTH - 2 * torch.arange(ROWS)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def labelled_batch(model: PreTrainedModel) -> dict[str, Tensor]:
    config = model.config
    if model.main_input_name == "pixel_values":
        shape = ROWS, config.num_channels, config.image_size, config.image_size
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": images, "labels": torch.arange(ROWS) % config.num_labels}
    batch = padded_tokens(model, "right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][1, 0] = -100  # a count over shifted labels then differs from one over all
    rope_type = (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("rope_type")
    if rope_type in ("dynamic", "longrope") and "position_ids" in inspect.signature(model.forward).parameters:
        batch["position_ids"] = torch.arange(LENGTH).repeat(ROWS, 1)
        batch["position_ids"][-1] += MOST_POSITIONS  # one row decides the frequencies of all
    return batch


@contextmanager
def undisturbed(device: torch.device = CPU) -> Iterator[None]:
    """Runs a check in plain fp32 whatever the caller's modes, in silence, and leaves every random stream as it was."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for products in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if products.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        if torch.get_default_device() != CPU:
            stack.enter_context(CPU)
        for context in (
            seeded(0, device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            warnings.catch_warnings(action="ignore"),
            native.without_warnings(),
            verified.checking(),
        ):
            stack.enter_context(context)
        yield
