"""From a saved adapter to a plain model, in one process that holds it all."""

from pathlib import Path

import peft
import torch

import oslo
from oslo.adapters.attach import load_peft_model
from oslo.checkpoint import preprocessors
from oslo.checkpoint.generation import stop_at_end_token
from oslo.checkpoint.hub import HubOptions, hub_options_in, pinned
from oslo.checkpoint.origin import origin_of
from oslo.checkpoint.source import read_tokenizer
from oslo.modeling.adapted_source import adapter_folder, auto_class, base_and_arguments, language_class
from oslo.modeling.configs import read_config
from oslo.quantization.config import foreign_method, is_quantized


def merge_adapter(
    source: str, hub: HubOptions, target: Path, max_shard_size: int | str, dtype: torch.dtype | None, dequantize: bool
) -> str:
    """Merges the adapter into its base, loaded as it was for training.

    Args:
        dtype: by default the base's.
        dequantize: for an adapter that was trained on a base that was quantized as it loaded: whether to merge it
            into those rounded weights, and not into the checkpoint's own.

    Returns:
        The name of the base model.
    """
    hub = pinned(source, hub)
    folder = adapter_folder(source, hub)
    config = peft.PeftConfig.from_pretrained(folder)
    auto = auto_class(config.task_type)
    if config.is_prompt_learning or auto is None:
        raise ValueError(f"{source} cannot be merged here: it has virtual tokens, or is for another task.")
    given = {"dtype": dtype} if dequantize else {"dtype": dtype, "quantization_config": None}
    base, arguments = base_and_arguments(source, hub | given)
    if target.resolve() in (Path(folder).resolve(), Path(base).resolve()):
        raise ValueError(f"{target} holds the adapter or its base. Give a folder of its own.")
    base_config = read_config(base, hub_options_in(arguments), arguments.get("variant"), {})[0]
    if auto is oslo.AutoModelForCausalLM:
        auto = language_class(base_config, [folder])
    model = auto.from_pretrained_with_parallel(base, **arguments, dequantize=True)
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
    model = load_peft_model(model, folder).merge_and_unload()

    tokenizer = read_tokenizer(source, hub)
    if tokenizer is not None and model.can_generate():
        stop_at_end_token(model.config, model.generation_config, tokenizer.eos_token_id)
    origin = origin_of(model)
    files = origin.files
    own_files = preprocessors.read_files(preprocessors.fetch_files(source, hub))
    if "tokenizer_config.json" in own_files:  # whether or not it loads without code of its own
        files = preprocessors.with_tokenizer(files, own_files)
    saved_dtype = "auto" if dtype in (None, origin.dtype) else dtype
    model.save_pretrained_with_parallel(
        target, True, max_shard_size=max_shard_size, dtype=saved_dtype, preprocessor_files=files
    )
    return base
