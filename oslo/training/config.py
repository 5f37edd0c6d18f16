"""The options of a run, with a model's preset and the way to build that model."""

import os
from typing import Any, Self

from oslo.training.options import TrainOptions
from oslo.training.presets import preset_for


class TrainConfig(TrainOptions):
    """Everything that a run can be told. docs/config.md lists the fields."""

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **values: Any) -> Self:
        """With that model's preset, if it has one."""
        return cls.from_values({"model": model, **values})

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        values = cls.renamed(values)
        return super().from_values(cls.renamed(preset_for(str(values.get("model", ""))).defaults) | values)

    def build_model(self) -> Any:
        """The causal language model: sharded, fused and adapted as configured. Call it on every rank."""
        from oslo.training.building import build_model  # and with it, torch

        return build_model(self)

    def build_tokenizer(self) -> Any:
        """The model's tokenizer, or the one that `tokenizer` names, with `chat_template` and `add_tokens` applied."""
        from oslo.training.data.tokenizer_setup import build_tokenizer

        tokenizer = build_tokenizer(self)
        if tokenizer is None:
            raise ValueError(f"{self.model or 'The config'} has no tokenizer. Name one in the config's tokenizer.")
        return tokenizer
