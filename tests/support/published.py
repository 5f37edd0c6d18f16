"""Tiny checkpoints in the form in which the twelve families publish theirs."""

import torch
from safetensors.torch import load_file

from oslo.families import tiny
from oslo.verification.low_precision import FORMS, write_low_precision
from oslo.verification.published import CHECKPOINTS
from tests.checkpoint.folders import write_in_files


def checkpoint_named(name):
    """The one with that name's config, or None."""
    return CHECKPOINTS.get(name) or CHECKPOINTS.get(name.removesuffix("-Instruct"))


def write_real_config(checkpoint, folder):
    """At its real size. Only gpt-oss has no checkpoint in 16 bits."""
    config = checkpoint.config()
    if checkpoint.low_precision == "mxfp4":
        plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config.quantization_config = FORMS["mxfp4"].fields | {"modules_to_not_convert": plain}
    config.save_pretrained(folder)


def tiny_model(checkpoint, **text_fields):
    """Of the class that is published, which has the towers."""
    config = checkpoint.config()
    cls = tiny.image_text_class(config) or tiny.head_class(config)
    config = tiny.tiny_config(cls, config)
    config.get_text_config().update(text_fields)
    return tiny.random_model(cls, config)


def drafting_tensors(checkpoint, model):
    """Those of a multi-token-prediction layer, if the checkpoint has one. transformers loads none of them."""
    fields = checkpoint.config().get_text_config().to_dict()
    has_layer = any(value for name, value in fields.items() if "mtp" in name or "nextn" in name)
    if not has_layer and checkpoint.model_type != "qwen3_next":  # whose config does not say
        return {}
    blocks, width = (getattr(model.config.get_text_config(), name) for name in ("num_hidden_layers", "hidden_size"))
    is_apart = any("mtp" in pattern for pattern in model._keys_to_ignore_on_load_unexpected or ())
    name = "mtp.fc.weight" if is_apart else f"model.layers.{blocks}.eh_proj.weight"
    return {name: torch.randn(width, 2 * width, dtype=torch.bfloat16)}


def write_published(checkpoint, folder, tokenizer, widened=None, form=..., **text_fields):
    """In bf16 or its low-precision form, in three files. Returns the model's class, and its drafting tensors.

    Args:
        widened: a folder for a plain checkpoint with the same values.
        form: in place of the checkpoint's own.
    """
    model = tiny_model(checkpoint, **text_fields).bfloat16()
    form = checkpoint.low_precision if form is ... else form
    if form:
        write_low_precision(model, folder, form, widened, block=(16, 16))
    else:
        for target in filter(None, (folder, widened)):
            model.save_pretrained(target)
    drafting = drafting_tensors(checkpoint, model)
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    write_in_files(tensors | drafting, folder, count=3)
    tokenizer.save_pretrained(folder)
    return type(model), drafting
