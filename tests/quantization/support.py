"""Tiny checkpoints, and stock transformers with bitsandbytes and peft as the reference."""

import copy

import peft
import torch
import transformers

import oslo
from oslo.quantization.formats import bitsandbytes
from tests.support import models

LLAMA, GPT2 = "LlamaForCausalLM", "GPT2LMHeadModel"
# Two tensor ranks cut the attention on a block's edge, and the MLP's 192 features in the middle of a block.
_BLOCKS = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 192}
CHECKPOINTS = {
    "blocks": (LLAMA, {**_BLOCKS, "num_hidden_layers": 2, "attention_bias": True}),
    "odd": (LLAMA, {}),  # rows of 36 and 37 values, so blocks and even bytes span rows
    "conv1d": (GPT2, {"n_embd": 64, "n_head": 4, "n_inner": 192, "n_layer": 2}),
}


def write_checkpoint(folder, name, overrides):
    model = models.plain(name, **overrides)
    with torch.no_grad():  # or the logits of the wider models would be in the hundreds
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.mul_((24 / model.config.hidden_size) ** 0.5)
    model.save_pretrained(folder)
    return folder


def settings(kind="nf4", **others):
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, **others)
    name, _, double = kind.partition("-")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=name, bnb_4bit_use_double_quant=bool(double), **others
    )


def stock(folder, kind="nf4", **options):
    """Without what bitsandbytes does only in evaluation: rounding the activations, to bf16 or to int8."""
    if kind is not None:
        options["quantization_config"] = settings(kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        if type(layer).__name__ == "Linear8bitLt":
            layer.register_forward_pre_hook(_as_in_training)
    return model


@torch.no_grad()
def with_rounded_experts(folder, kind):
    """transformers leaves stacked experts unquantized, so they get bitsandbytes' values here."""
    functional = bitsandbytes().functional
    form, _, double = kind.partition("-")
    model = stock(folder, kind)
    for stack in (
        parameter for name, parameter in model.named_parameters() if parameter.ndim == 3 and "experts" in name
    ):
        if kind == "int8":
            codes, scales, _ = functional.int8_vectorwise_quant(stack.flatten(0, 1).half())
            values = functional.int8_vectorwise_dequant(codes, scales)
        else:  # in rows of whole blocks, since on some CPUs bitsandbytes widens others wrongly
            quantized = functional.quantize_4bit(stack.view(-1, 64), quant_type=form, compress_statistics=bool(double))
            values = functional.dequantize_4bit(*quantized)
        stack.copy_(values.view_as(stack))
    return model


def _as_in_training(layer, _):
    layer.training = True


def load(folder, layout, kind="nf4", **options):
    if kind is not None:
        options["quantization_config"] = settings(kind)
    return oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        folder, micro_batch_size=3, seed=1, **layout.arguments, **options
    )


def lora(**options):
    """`B` does not start at zero, so that `A` has a gradient."""
    defaults = {"r": 3, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", **defaults, **options})


def with_stock_adapter(model, values, config=None):
    adapted = peft.get_peft_model(model, copy.deepcopy(config or lora()))
    with torch.no_grad():
        for name, value in values.items():
            adapted.get_parameter(name).copy_(value)
    return adapted


def batch(replica=0):
    return models.labelled(LLAMA, seed=replica, side="right")


@torch.no_grad()
def answers(model):
    logits = model.eval()(**models.tokens(7, 9, side="right")).logits
    return [logits, model.generate(**models.tokens(3, 6, side="left"), max_new_tokens=4)]
