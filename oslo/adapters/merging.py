"""From a saved adapter to a plain model, in one process that holds it all."""

from pathlib import Path
from typing import Any

import peft
import transformers

from oslo.adapters.attach import load_peft_model
from oslo.checkpoint.source import read_tokenizer
from oslo.modeling.classes import lookup

_HEADS = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM", "SEQ_CLS": "SequenceClassification"}


def merge_adapter(source: Path, target: Path, max_shard_size: int | str) -> str:
    """Returns the name of the base model."""
    config = peft.PeftConfig.from_pretrained(str(source))
    base, head = config.base_model_name_or_path, _HEADS.get(config.task_type or "CAUSAL_LM")
    if config.is_prompt_learning or not (base and head):
        raise ValueError(f"{source} cannot be merged here: it has virtual tokens, names no base, or has another task.")
    if target.resolve() in (source.resolve(), Path(base).resolve()):
        raise ValueError(f"{target} holds the adapter or its base. Give a folder of its own.")
    transformers.logging.disable_progress_bar()
    auto: Any = lookup(f"AutoModelFor{head}")
    model = load_peft_model(auto.from_pretrained_with_parallel(base), source).merge_and_unload()
    model.save_pretrained_with_parallel(target, save_with_merging=True, max_shard_size=max_shard_size)
    if tokenizer := read_tokenizer(str(source), {}) or read_tokenizer(base, {}):
        tokenizer.save_pretrained(target)
    return base
