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
    **dict.fromkeys(("ParallelTrainerMixin", "Seq2SeqTrainer", "Trainer"), "oslo.integrations.mixin"),
    "TrainingArguments": "transformers",
    "register_family": "oslo.families",
    "GradScaler": "oslo.runtime.scaler",
    "empty_cache": "oslo.kernels.buffers",
    "forward_backward": "oslo.modeling.step",
    "parallelize": "oslo.modeling.classes",
}

_COMMON_HEADS = ("ForQuestionAnswering", "ForSequenceClassification")
# The classes of transformers that `from oslo import *` gives, by how their names begin and end.
_LISTED = {
    "Auto": ("Config", "Model", "Tokenizer"),
    "AutoModel": ("ForCausalLM", "ForImageTextToText", "ForTokenClassification", *_COMMON_HEADS),
    "GPT2": ("Model", "LMHeadModel", "DoubleHeadsModel", "ForTokenClassification", *_COMMON_HEADS),
    "GPTJ": ("Model", "ForCausalLM", *_COMMON_HEADS),
    "GPTNeo": ("Model", "ForCausalLM", "ForTokenClassification", *_COMMON_HEADS),
    "Llama": ("Model", "ForCausalLM", "ForTokenClassification", *_COMMON_HEADS),
}

__all__ = sorted([*_OWN, *(start + end for start, ends in _LISTED.items() for end in ends)])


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
