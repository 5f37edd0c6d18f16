"""Checkpoints that come with their own code, translated onto transformers' architectures without running that code."""

from typing import Any

from transformers import PreTrainedConfig

from oslo.checkpoint.reader import Reader
from oslo.checkpoint.vendors.baichuan import BAICHUAN2, Baichuan2Config, Baichuan2ForCausalLM
from oslo.checkpoint.vendors.chatglm import CHATGLM2
from oslo.checkpoint.vendors.internlm import INTERNLM, INTERNLM2
from oslo.checkpoint.vendors.moss import MOSS
from oslo.checkpoint.vendors.vendor import translate

_VENDORS = {vendor.model_type: vendor for vendor in (BAICHUAN2, CHATGLM2, INTERNLM, INTERNLM2, MOSS)}


def native_config(stored: dict[str, Any]) -> PreTrainedConfig | None:
    """The config to build from a parsed config.json, or None if that is for transformers to read."""
    if stored.get("model_type") == Baichuan2Config.model_type:
        return Baichuan2Config.from_dict(dict(stored))
    vendor = _VENDORS.get(stored.get("model_type", ""))
    return vendor.native_config(stored) if vendor else None


def native_reader(stored: dict[str, Any], reader: Reader) -> Reader:
    """The checkpoint's tensors under the names and shapes of the model that `native_config` describes."""
    vendor = _VENDORS.get(stored.get("model_type", ""))
    return translate(reader, vendor.weights(vendor.defaults | stored)) if vendor else reader


def model_class(config: PreTrainedConfig) -> type | None:
    """The causal language model for a config class that transformers does not know."""
    return Baichuan2ForCausalLM if isinstance(config, Baichuan2Config) else None
