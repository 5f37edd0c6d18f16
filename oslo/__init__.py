"""Tensor, pipeline and data parallelism, and fused kernels, for unmodified Hugging Face models.

The public names are the ones that import from here. Besides `__all__`, those are transformers' other model classes,
its configs and tokenizers, and its models' layer classes, which `oslo.models` also has under transformers' paths.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_OWN = {
    **dict.fromkeys(("Attention", "Family", "Mlp", "Packed"), "oslo.families.description"),
    **dict.fromkeys(("DatasetBlender", "DatasetForCausalLM", "DatasetPreprocessor"), "oslo.data"),
    **dict.fromkeys(("DistributedProxySampler", "InfiniteDataLoader"), "oslo.data"),
    **dict.fromkeys(("get_peft_model", "load_peft_model"), "oslo.adapters.attach"),
    **dict.fromkeys(("ParallelTrainerMixin", "Trainer"), "oslo.integrations.mixin"),
    "TrainingArguments": "transformers",
    "register_family": "oslo.families",
    "GradScaler": "oslo.runtime.scaler",
    "empty_cache": "oslo.kernels.buffers",
    "forward_backward": "oslo.modeling.step",
    "parallelize": "oslo.modeling.classes",
}

__all__ = [
    "Attention",
    "AutoConfig",
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForQuestionAnswering",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "AutoTokenizer",
    "DatasetBlender",
    "DatasetForCausalLM",
    "DatasetPreprocessor",
    "DistributedProxySampler",
    "Family",
    "GPT2DoubleHeadsModel",
    "GPT2ForQuestionAnswering",
    "GPT2ForSequenceClassification",
    "GPT2ForTokenClassification",
    "GPT2LMHeadModel",
    "GPT2Model",
    "GPTJForCausalLM",
    "GPTJForQuestionAnswering",
    "GPTJForSequenceClassification",
    "GPTJModel",
    "GPTNeoForCausalLM",
    "GPTNeoForQuestionAnswering",
    "GPTNeoForSequenceClassification",
    "GPTNeoForTokenClassification",
    "GPTNeoModel",
    "GradScaler",
    "InfiniteDataLoader",
    "LlamaForCausalLM",
    "LlamaForQuestionAnswering",
    "LlamaForSequenceClassification",
    "LlamaForTokenClassification",
    "LlamaModel",
    "Mlp",
    "Packed",
    "ParallelTrainerMixin",
    "Trainer",
    "TrainingArguments",
    "empty_cache",
    "forward_backward",
    "get_peft_model",
    "load_peft_model",
    "parallelize",
    "register_family",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import oslo` loads neither torch nor a model."""
    found = None
    if name in _OWN:
        found = getattr(importlib.import_module(_OWN[name]), name)
    elif name == "models":
        found = importlib.import_module("oslo.models")
    elif name[:1].isupper():
        found = importlib.import_module("oslo.modeling.classes").lookup(name)
    if found is None:
        raise AttributeError(f"module 'oslo' has no attribute {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
