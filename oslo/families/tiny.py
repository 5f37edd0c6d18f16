"""Tiny models that have a config's switches, batches for them, and the conditions that a check runs them in."""

import inspect
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo import call_context
from oslo.compat.fields import overriding
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import auto_model_class, build, build_on_meta, without_optional_kernels
from oslo.distributed.random import seeded
from oslo.distributed.shard import stored_buffers
from oslo.families import verified
from oslo.families.config_fields import LENGTH, MOST_POSITIONS, VOCABULARY
from oslo.families.shrink import shrink, without_dropout
from oslo.kernels import native

ROWS = 3  # in a batch

CPU = torch.device("cpu")
_WINDOW = 3
_DEVIATION = 0.1  # of a tiny model's weights
_MOST_PARAMETERS = 20_000_000  # in a shrunken model with four heads
_MOST_UNSHRUNK_PARAMETERS = 2_000_000


def head_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The model class that a check trains for this config, or None if transformers has no fitting head for it."""
    heads = ["CausalLM", "MaskedLM", "ImageClassification", "ImageTextToText"]
    if config.is_encoder_decoder:
        heads.insert(0, "Seq2SeqLM")
    elif getattr(config, "is_decoder", None) is False:
        heads.insert(0, "MaskedLM")
    for head in heads:
        if cls := auto_model_class(getattr(transformers, f"AutoModelFor{head}"), config):
            return cls
    return None


def image_text_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that answers in text about images, if the config's type has one."""
    return auto_model_class(transformers.AutoModelForImageTextToText, config)


def config_for(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """The config that `cls` takes: this one, or its text config if `cls` is a multimodal model's language model."""
    is_own = cls.config_class is None or isinstance(config, cls.config_class) or cls is image_text_class(config)
    return config if is_own else config.get_text_config()


def tiny_config(
    cls: type[PreTrainedModel], config: PreTrainedConfig, heads: int = 4, blocks: int = 4
) -> PreTrainedConfig:
    """A small config for `cls`, with the same switches and no dropout.

    If shrinking gives sizes that do not fit together, a config that is small already keeps its own.
    """
    most_parameters = _MOST_PARAMETERS * max(1, heads // 4) ** 2
    try:
        tiny = config_for(cls, shrink(config, heads, blocks))
        if build_on_meta(cls, tiny).num_parameters() > most_parameters:
            raise ValueError("it has sizes that oslo does not know")
    except Exception:
        tiny = config_for(cls, without_dropout(config))
        if build_on_meta(cls, tiny).num_parameters() > _MOST_UNSHRUNK_PARAMETERS:
            raise
    vars(tiny).pop("quantization_config", None)  # its weights are random, and in fp32
    if hasattr(tiny, "initializer_range"):  # some models divide a parameter by it, which would magnify rounding
        tiny.initializer_range = _DEVIATION
    tiny.update({"return_dict": True, "output_attentions": False, "output_hidden_states": False})
    return tiny


def random_model(
    cls: type[PreTrainedModel], config: PreTrainedConfig, seed: int = 0, **options: Any
) -> PreTrainedModel:
    """A model in fp32 on the CPU, with no zero bias or unit gain, and weights large enough that a wrong slice shows."""
    with seeded(seed, CPU), CPU, torch.no_grad():
        model = build(cls, config, dtype=torch.float32, **options)
        for name, parameter in model.named_parameters():
            is_norm_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(mean=1.0 if is_norm_gain else 0.0, std=_DEVIATION)
        for buffer in stored_buffers(model).values():
            if buffer.is_floating_point():
                buffer += 0.05 * torch.randn_like(buffer)
    return model


def like(model: PreTrainedModel, cls: type[PreTrainedModel] | None = None, **options: Any) -> PreTrainedModel:
    """A tiny model with the same switches, in evaluation mode, whose sliding window is shorter than a document.

    Args:
        model: the user's, which may be sharded or have no weights.
        cls: the tiny model's class. By default it is the model's own, as it was before oslo.
        options: for transformers' `from_config`, such as `attn_implementation`.
    """
    cls = cls or original_classes(type(model))[0]
    config = tiny_config(cls, model.config)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window = _WINDOW
    config.output_router_logits = False
    return random_model(cls, config, **options).eval()


def padded_tokens(model: PreTrainedModel, side: Literal["left", "right"]) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask`, both (ROWS, LENGTH). Each row is two tokens shorter than the one before."""
    vocab_size = min(VOCABULARY, getattr(model.config.get_text_config(), "vocab_size", VOCABULARY))
    # Ids 0 to 2 are the special tokens. The others come from both halves of the vocabulary, which tensor ranks divide.
    input_ids = torch.randint(3, vocab_size // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    input_ids[:, 3::2] = vocab_size - input_ids[:, 3::2]
    row_lengths = LENGTH - 2 * torch.arange(ROWS)
    attention_mask = (torch.arange(LENGTH) < row_lengths[:, None]).long()
    if side == "left":
        attention_mask = attention_mask.flip(1)
    return {"input_ids": input_ids * attention_mask, "attention_mask": attention_mask}


def labelled_batch(model: PreTrainedModel) -> dict[str, Tensor]:
    """A training batch of ROWS images or right-padded rows of tokens. It is the same on every call."""
    config = model.config
    if model.main_input_name == "pixel_values" and not model.can_generate():
        shape = (ROWS, config.num_channels, config.image_size, config.image_size)
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": images, "labels": torch.arange(ROWS) % len(config.id2label or ())}

    batch = padded_tokens(model, "right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][1, 0] = -100  # a count over shifted labels then differs from one over all

    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope_depends_on_length = rope.get("rope_type") in ("dynamic", "longrope")
    if rope_depends_on_length and "position_ids" in inspect.signature(model.forward).parameters:
        batch["position_ids"] = torch.arange(LENGTH).repeat(ROWS, 1)
        batch["position_ids"][-1] += MOST_POSITIONS  # one row decides the frequencies of all
    return batch


@contextmanager
def undisturbed(device: torch.device = CPU) -> Iterator[None]:
    """Runs a check in plain fp32 whatever the caller's modes, in silence, and leaves every random stream as it was."""
    with (
        _plain_global_settings(),
        in_exact_fp32(device),
        seeded(0, device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
        native.without_warnings(),
        verified.checking(),
        call_context.using(**vars(call_context.CallContext())),  # a check may start within a call of the user's model
    ):
        yield


@contextmanager
def in_exact_fp32(device: torch.device) -> Iterator[None]:
    """In the body, fp32 products use neither bf16 nor TF32. cuDNN's convolutions and Triton do by default."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            if backend.fp32_precision in ("tf32", "bf16"):
                undo.enter_context(overriding(backend, fp32_precision="ieee"))
        if device != CPU:
            undo.enter_context(without_optional_kernels())
        yield


@contextmanager
def _plain_global_settings() -> Iterator[None]:
    """transformers is quiet, and new tensors are fp32 and on the CPU."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device() != CPU:
            undo.enter_context(CPU)
        yield
