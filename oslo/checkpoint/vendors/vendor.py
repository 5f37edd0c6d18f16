"""The description of one vendor's checkpoint format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from oslo.checkpoint.vendors.translated_reader import Translation

Fields = dict[str, Any]

_SAME_EVERYWHERE = ("dtype", "torch_dtype", "initializer_range", "use_cache")


@dataclass(frozen=True)
class Vendor:
    """`config` and `weights` are given the fields of config.json, on top of `defaults`."""

    model_type: str
    architectures: tuple[str, ...]  # other classes reuse the model type, with more layers or another head
    defaults: Fields  # what the vendor's config class assumes for a field that is left out
    config: Callable[[Fields], PreTrainedConfig]
    weights: Callable[[Fields], Translation]

    def native_config(self, stored: Fields) -> PreTrainedConfig:
        fields = self.defaults | stored
        if fields.get("quantization_config"):
            raise refusal(fields, "quantization_config", QUANTIZED)
        if not set(fields.get("architectures") or ()) <= set(self.architectures):
            raise refusal(fields, "architectures", f"only {' or '.join(self.architectures)} is translated")
        return self.config(fields)


QUANTIZED = "oslo cannot shard a quantized model. Load the unquantized checkpoint"


def refusal(fields: Fields, name: str, reason: str) -> ValueError:
    return ValueError(f"Cannot load this {fields['model_type']} checkpoint with {name}={fields.get(name)!r}: {reason}.")


def carried(fields: Fields, *names: str) -> Fields:
    """The fields that mean the same to transformers. Any other stays behind, `auto_map` above all."""
    return {name: fields[name] for name in (*_SAME_EVERYWHERE, *names) if name in fields}
