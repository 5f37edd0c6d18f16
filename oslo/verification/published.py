"""The twelve families that people tune most, and the switches and sizes of checkpoints of each kind in them."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from oslo.verification import published_fields as facts


@dataclass(frozen=True)
class PublishedCheckpoint:
    """The facts of one checkpoint's config."""

    name: str  # on the hub
    model_type: str
    fields: dict[str, Any]  # those that transformers reads, and that differ from its defaults
    # The key in `low_precision.FORMS` of the form that it is published in, under this name or with a suffix such as
    # `-FP8`. ModelOpt's forms are published by NVIDIA.
    low_precision: str | None = None
    unconfirmed: str = ""  # which facts were not read from a copy of the published config

    def config(self) -> PreTrainedConfig:
        """The config at its real size, with no `quantization_config`."""
        return AutoConfig.for_model(self.model_type, **copy.deepcopy(self.fields))


_NO_CONFIG = "No checkpoint was found. The name is a placeholder, and the sizes are transformers' defaults."
_FROM_PORTS = "From other libraries' ports of the model."

FAMILIES: dict[str, tuple[PublishedCheckpoint, ...]] = {
    "Qwen3.5 to 3.8": (
        PublishedCheckpoint("Qwen/Qwen3.5-27B", "qwen3_5", facts.QWEN3_5_27B, "fp8"),
        PublishedCheckpoint("Qwen/Qwen3.5-35B-A3B", "qwen3_5_moe", facts.QWEN3_5_35B, "fp8"),
        PublishedCheckpoint("Qwen/Qwen3.5-0.8B", "qwen3_5", facts.QWEN3_5_SMALL, None, "The tower's sizes."),
    ),
    "Qwen3-Next, Qwen4": (
        PublishedCheckpoint("Qwen/Qwen3-Next-80B-A3B-Thinking", "qwen3_next", facts.QWEN3_NEXT, "fp8"),
        PublishedCheckpoint("Qwen/Qwen3.8-Flash-Next", "qwen4_exp", facts.QWEN4_EXP, "fp8", _FROM_PORTS),
        PublishedCheckpoint("Qwen/Qwen4", "qwen4", facts.QWEN4, None, _NO_CONFIG),
        PublishedCheckpoint("Qwen/Qwen4-MoE", "qwen4_moe", facts.QWEN4, None, _NO_CONFIG),
    ),
    "Nemotron 3": (
        PublishedCheckpoint(
            "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron_h", facts.NEMOTRON_NANO, "modelopt-nvfp4"
        ),
        PublishedCheckpoint(
            "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", "nemotron_h", facts.NEMOTRON_SUPER, "modelopt-fp8"
        ),
    ),
    "Gemma 4": (
        PublishedCheckpoint("google/gemma-4-31B-it", "gemma4", facts.GEMMA4_31B, "modelopt-nvfp4"),
        PublishedCheckpoint("google/gemma-4-E2B-it", "gemma4", facts.GEMMA4_E2B, None, "The towers' switches."),
        PublishedCheckpoint("google/gemma-4-26B-A4B", "gemma4", facts.GEMMA4_26B),
        PublishedCheckpoint("google/gemma-4-12B-it", "gemma4_unified", facts.GEMMA4_12B, None, _FROM_PORTS),
    ),
    "gpt-oss": (PublishedCheckpoint("openai/gpt-oss-20b", "gpt_oss", facts.GPT_OSS_20B, "mxfp4"),),
    "DeepSeek-V3, Kimi K2": (
        PublishedCheckpoint("deepseek-ai/DeepSeek-V3", "deepseek_v3", facts.DEEPSEEK_V3, "fp8"),
        PublishedCheckpoint("moonshotai/Kimi-K2.5", "kimi_k25", facts.KIMI_K25, "int4", "The figures of its RoPE."),
    ),
    "DeepSeek-V4": (
        PublishedCheckpoint("deepseek-ai/DeepSeek-V4-Flash", "deepseek_v4", facts.DEEPSEEK_V4, "fp8-ue8m0"),
    ),
    "GLM-5": (
        PublishedCheckpoint("zai-org/GLM-5", "glm_moe_dsa", facts.GLM_5, "fp8"),
        PublishedCheckpoint("zai-org/GLM-5.2", "glm_moe_dsa", facts.GLM_5_2, "fp8"),
        PublishedCheckpoint("zai-org/GLM-5.3-Flash", "glm5_next", facts.GLM_5_3_FLASH, "fp8", _FROM_PORTS),
    ),
    "Qwen3-VL": (
        PublishedCheckpoint("Qwen/Qwen3-VL-8B-Instruct", "qwen3_vl", facts.QWEN3_VL_8B, "fp8", "`mrope_section`."),
        PublishedCheckpoint(
            "Qwen/Qwen3-VL-30B-A3B-Instruct", "qwen3_vl_moe", facts.QWEN3_VL_30B, "fp8", "`mrope_section`."
        ),
    ),
    "Mistral 3 and 4": (
        PublishedCheckpoint(
            "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
            "mistral3",
            facts.MISTRAL_SMALL_3,
            None,
            "The sizes are transformers' defaults, which it gives as this checkpoint's.",
        ),
        PublishedCheckpoint(
            "mistralai/Mistral-Small-4-119B-2603", "mistral3", facts.MISTRAL_SMALL_4, "fp8-tensor", "The tower's sizes."
        ),
    ),
    "Qwen3": (
        PublishedCheckpoint("Qwen/Qwen3-8B", "qwen3", facts.QWEN3_8B, "fp8"),
        PublishedCheckpoint("Qwen/Qwen3-30B-A3B", "qwen3_moe", facts.QWEN3_30B, "fp8"),
        PublishedCheckpoint("Qwen/Qwen3-0.6B", "qwen3", facts.QWEN3_SMALL, "fp8"),
    ),
    "Llama 3": (
        PublishedCheckpoint("meta-llama/Llama-3.1-8B", "llama", facts.LLAMA_8B),
        PublishedCheckpoint("meta-llama/Llama-3.1-70B", "llama", facts.LLAMA_70B, "modelopt-fp8"),
    ),
}
CHECKPOINTS = {checkpoint.name: checkpoint for checkpoints in FAMILIES.values() for checkpoint in checkpoints}
