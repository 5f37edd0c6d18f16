"""From a saved adapter to a plain model, in one process that holds it all."""

from pathlib import Path

import peft
import torch
import transformers

from oslo.adapters.attach import load_peft_model
from oslo.adapters.base import arguments_for_base, auto_class, auto_class_for_merging
from oslo.checkpoint import preprocessors
from oslo.checkpoint.generation import stop_at_end_token
from oslo.checkpoint.origin import origin_of
from oslo.checkpoint.source import read_tokenizer
from oslo.modeling.build import HUB_OPTIONS, read_config
from oslo.quantization.config import foreign_method, is_quantized


def merge_adapter(
    source: Path, target: Path, max_shard_size: int | str, dtype: torch.dtype | None = None, dequantize: bool = False
) -> str:
    """Merges the adapter into its base, loaded as it was for training.

    Args:
        dtype: by default the base's.
        dequantize: for an adapter that was trained on a base that was quantized as it loaded: whether to merge it
            into those rounded weights, and not into the checkpoint's own.

    Returns:
        The name of the base model.
    """
    config = peft.PeftConfig.from_pretrained(str(source))
    base = config.base_model_name_or_path
    auto = auto_class(config.task_type)
    if config.is_prompt_learning or not (base and auto):
        raise ValueError(f"{source} cannot be merged here: it has virtual tokens, names no base, or has another task.")
    if target.resolve() in (source.resolve(), Path(base).resolve()):
        raise ValueError(f"{target} holds the adapter or its base. Give a folder of its own.")
    transformers.logging.disable_progress_bar()
    given = {"dtype": dtype} if dequantize else {"dtype": dtype, "quantization_config": None}
    arguments = arguments_for_base(str(source), given)
    hub = {name: value for name, value in arguments.items() if name in HUB_OPTIONS}
    auto = auto_class_for_merging(
        str(source), config.task_type, read_config(base, hub, arguments.get("variant"), {})[0]
    )
    model = auto.from_pretrained_with_parallel(base, **arguments)
    if is_quantized(model.config):
        try:
            model.dequantize()
        except NotImplementedError:
            raise ValueError(
                f"transformers cannot widen the {foreign_method(model.config)} weights of {base}. Name its unquantized "
                "checkpoint as base_model_name_or_path in the adapter's adapter_config.json."
            ) from None
    elif dequantize:
        raise ValueError(f"{source} was not trained on a quantized model. Leave --dequantize out.")
    model = load_peft_model(model, source).merge_and_unload()

    tokenizer = read_tokenizer(str(source), {})
    if tokenizer is not None and model.can_generate():
        stop_at_end_token(model.config, model.generation_config, tokenizer.eos_token_id)
    files = origin_of(model).files
    own_files = preprocessors.read_files(source)
    if "tokenizer_config.json" in own_files:  # whether or not it loads without code of its own
        files = preprocessors.with_tokenizer(files, own_files)
    model.save_pretrained_with_parallel(target, True, max_shard_size=max_shard_size, preprocessor_files=files)
    return base
