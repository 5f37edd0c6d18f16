"""Settings that suit some models, and the ranges that are advised. The figures are those of Baidu's Qianfan service."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict


def _letters(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text)).lower()


class PeftType(StrEnum):
    """What a run trains: `ALL` the weights, or an adapter by `LoRA`, `P-tuning` or `prompt-tuning`."""

    ALL = "ALL"
    LoRA = "LoRA"
    PTuning = "P-tuning"
    PromptTuning = "prompt-tuning"

    @classmethod
    def _missing_(cls, value: object) -> "PeftType | None":
        return next((member for member in cls if _letters(member.value) == _letters(value)), None)


class TrainLimit(BaseModel):
    """The advised ranges of a preset. Each includes both its ends, and None advises nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    batch_size_limit: tuple[int, int] | None = None
    max_seq_len_options: tuple[int, ...] | None = None
    epoch_limit: tuple[int, int] | None = None
    learning_rate_limit: tuple[float, float] | None = None

    def faults(self, values: Mapping[str, Any]) -> Iterator[str]:
        ranges = {
            "train_micro_batch_size": self.batch_size_limit,
            "train_epochs": self.epoch_limit,
            "learning_rate": self.learning_rate_limit,
        }
        for name, limit in ranges.items():
            if limit and values.get(name) is not None and not limit[0] <= values[name] <= limit[1]:
                yield f"{name}={values[name]:g} is outside the advised {limit[0]:g} to {limit[1]:g}"
        if self.max_seq_len_options and values.get("max_seq_len") not in (None, *self.max_seq_len_options):
            yield f"max_seq_len={values['max_seq_len']} is not one of the advised {self.max_seq_len_options}"


class ModelInfo(BaseModel):
    """A model's preset: its defaults for `TrainConfig`, and the ranges that are advised for it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    base_model_type: str
    support_peft_types: tuple[PeftType, ...] = tuple(PeftType)
    defaults: dict[str, Any] = {}  # fields of TrainConfig
    common_params_limit: TrainLimit = TrainLimit()
    specific_peft_types_params_limit: dict[PeftType, TrainLimit] = {}

    def limit_for(self, peft_type: PeftType) -> TrainLimit:
        specific = self.specific_peft_types_params_limit.get(peft_type, TrainLimit())
        return self.common_params_limit.model_copy(update=specific.model_dump(exclude_none=True))


def _preset(name: str, batch: int | None, rate: float, lowest: float, takes_prompts: bool) -> tuple[str, ModelInfo]:
    defaults = {"train_epochs": 1, "peft_type": PeftType.LoRA, "learning_rate": rate}
    prompts = (PeftType.PTuning,) if takes_prompts else ()
    return name, ModelInfo(
        base_model_type=name,
        support_peft_types=(PeftType.ALL, PeftType.LoRA, *prompts),
        defaults=defaults | ({"train_micro_batch_size": batch} if batch else {}),
        common_params_limit=TrainLimit(
            batch_size_limit=(1, 4),
            max_seq_len_options=(4096, 8192),
            epoch_limit=(1, 50),
            learning_rate_limit=(lowest, 2e-4),
        ),
    )


PRESETS: dict[str, ModelInfo] = dict(
    [
        _preset("Llama-2-7b", 4, 2e-5, 2e-7, True),
        _preset("Llama-2-13b", 1, 2e-5, 2e-7, True),
        _preset("BLOOMZ-7B", 1, 2e-5, 2e-7, True),
        _preset("SQLCoder-7B", 1, 2e-5, 2e-7, False),
        _preset("ChatGLM2-6B", 1, 2e-5, 2e-7, False),
        _preset("Baichuan2-7B", 1, 1e-6, 1e-10, False),
        _preset("Baichuan2-13B", None, 1e-6, 1e-10, False),
    ]
)
_ANY_MODEL = ModelInfo(
    base_model_type="models without a preset",
    specific_peft_types_params_limit={
        PeftType.ALL: TrainLimit(learning_rate_limit=(1e-5, 4e-5)),
        PeftType.LoRA: TrainLimit(learning_rate_limit=(3e-5, 1e-3)),
        PeftType.PTuning: TrainLimit(learning_rate_limit=(3e-3, 0.1)),
    },
)


def preset_for(model: str) -> ModelInfo:
    """The one with the longest name that begins the last part of the model's, in any letter case."""
    last = re.split(r"[/\\]", model.rstrip("/\\"))[-1].casefold()
    names = [name for name in PRESETS if last.startswith(name.casefold())]
    return PRESETS[max(names, key=len)] if names else _ANY_MODEL
