"""How a model's embeddings are made, as sentence-transformers has recorded it beside the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_STEPS = {"Transformer", "Pooling", "Normalize"}
_TEXT_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
# Settings of the transformer's step that are followed, or that change no embedding of a plain text.
_KNOWN_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
_PLAIN_SETTINGS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": _TEXT_STATES},
}


@dataclass(frozen=True)
class EmbeddingRecipe:
    """How a text becomes a row of tokens, and its hidden states a vector.

    Attributes:
        prompt: goes before each text.
        unpooled_tokens: at the start of a text's row, which are the prompt's.
        most_tokens: beyond which sentence-transformers would cut a text.
        dimensions: the leading ones that are kept. None is all.
    """

    pooling: str = "mean"
    prompt: str = ""
    unpooled_tokens: int = 0
    lowers_case: bool = False
    most_tokens: int | None = None
    dimensions: int | None = None

    def text_for(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lowers_case else text


def read_recipe(
    source: str, read_json: Callable[[str], Any], tokenizer: PreTrainedTokenizerBase, pooling: str | None
) -> EmbeddingRecipe:
    """`read_json` gives None for a file that the source lacks. A `pooling` replaces all steps after the transformer."""
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in read_json("modules.json") or ()}
    of_pooling = (read_json(f"{steps['Pooling']}/config.json") if "Pooling" in steps else None) or {}
    of_transformer = (read_json("sentence_bert_config.json") if steps else None) or {}
    of_model = read_json("config_sentence_transformers.json") or {}

    modes = [key.removeprefix("pooling_mode_") for key, on in of_pooling.items() if on and "pooling_mode_" in key]
    modes = modes or [str(of_pooling.get("pooling_mode", "mean"))]
    lacking = [*steps.keys() - _STEPS, *modes[1:], *{modes[0]} - _POOLING.keys(), *_unknown(of_transformer)]
    if lacking and not pooling:
        raise ValueError(
            f"{source} makes embeddings with {lacking[0]}, which oslo lacks. To do without, give --pooling."
        )

    prompt = _default_prompt(source, of_model)
    lowers_case = bool(of_transformer.get("do_lower_case"))
    unpooled_tokens = 0
    if prompt and not of_pooling.get("include_prompt", True):
        tokens = tokenizer(prompt.lower() if lowers_case else prompt)["input_ids"]
        unpooled_tokens = len(tokens) - 1 if tokens[-1] in tokenizer.all_special_ids else len(tokens)
    return EmbeddingRecipe(
        pooling=pooling or _POOLING[modes[0]],
        prompt=prompt,
        unpooled_tokens=unpooled_tokens,
        lowers_case=lowers_case,
        most_tokens=of_transformer.get("max_seq_length"),
        dimensions=of_model.get("truncate_dim"),
    )


def _unknown(settings: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in settings.items()
        if value and name not in _KNOWN_SETTINGS and value != _PLAIN_SETTINGS.get(name)
    ]


def _default_prompt(source: str, settings: dict[str, Any]) -> str:
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts") or {}
    if name is None:
        return ""
    if name not in prompts:
        raise ValueError(f"{source} has the default_prompt_name {name!r}, which is not among its prompts.")
    return prompts[name] or ""
