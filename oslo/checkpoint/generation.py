"""The generation config of a trained model, which must stop where the model was trained to stop."""

from collections.abc import Iterable
from pathlib import Path

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME


def stop_tokens(config: GenerationConfig | PreTrainedConfig) -> list[int]:
    tokens = getattr(config, "eos_token_id", None)
    if tokens is None:
        return []
    return [tokens] if isinstance(tokens, int) else list(tokens)


def add_stop_tokens(config: GenerationConfig | PreTrainedConfig, tokens: Iterable[int]) -> None:
    """Puts those that the config lacks in front of its own."""
    own = stop_tokens(config)
    if new := [token for token in tokens if token not in own]:
        config.eos_token_id = [*new, *own]


def stop_at_end_token(config: PreTrainedConfig, generation_config: GenerationConfig, token: int | None) -> None:
    """Gives both configs the tokenizer's end token, as `transformers.Trainer` does."""
    if token is None:
        return
    add_stop_tokens(generation_config, [token])
    text = config.get_text_config()
    if isinstance(getattr(text, "eos_token_id", None), list):
        add_stop_tokens(text, [token])
    else:
        text.eos_token_id = token


def write_generation_config(config: GenerationConfig, folder: Path) -> None:
    """Writes the config without validating it.

    `save_pretrained` refuses settings that loading only warns of, and failing here would cost the trained weights.
    """
    config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True, keys_to_pop=["compile_config"])
