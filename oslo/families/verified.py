"""What `make sweep` found for each model type, so that none is sharded or fused on trust."""

import functools
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from oslo.families import registered
from oslo.families.anatomy import Anatomy

PATH = Path(__file__).with_name("verified.json")
ENCODER_DECODER = " (encoder-decoder)"
# Each feature, and the words and flags that stand for it.
FEATURES = {
    "tensor": ("split over tensor ranks", "--tp 2"),
    "sequence": ("run with sequence_parallel", "--tp 2 --sequence-parallel"),
    "pipeline": ("split into pipeline stages", "--pp 2"),
    "fused": ("fused", "--tp 1"),
}
_is_checking = False


@functools.cache
def results() -> dict[str, dict[str, Any]]:
    """By `key_of`: the `layers` that its blocks had, and why each feature in `refused` is."""
    return json.loads(PATH.read_text(encoding="utf-8"))


def _entry(key: str) -> dict[str, Any] | None:
    """A multimodal type's causal model may run under the type of its text config."""
    return results().get(key) or next((entry for entry in results().values() if entry.get("runs as") == key), None)


def count(feature: str) -> int:
    return sum(feature not in entry["refused"] for entry in results().values())


def key_of(config: PreTrainedConfig) -> str:
    return config.model_type + ENCODER_DECODER * bool(config.is_encoder_decoder)


@contextmanager
def checking() -> Iterator[None]:
    """The body is the check itself, so nothing is refused or warned of for want of one."""
    global _is_checking
    outer, _is_checking = _is_checking, True
    try:
        yield
    finally:
        _is_checking = outer


def require_isolation(config: PreTrainedConfig) -> None:
    """For a batch whose position ids are meant to keep packed documents apart."""
    if not (_entry(key_of(config)) or {}).get("isolates documents"):
        raise ValueError(
            f"The position ids restart within a row, but models of type {key_of(config)} are not known to keep packed "
            "documents apart. Leave isolate_documents out, or pass an attention_mask to let them see each other."
        )


def require(anatomy: Anatomy, features: Iterable[str]) -> None:
    """Refuses what failed its check, and warns of what has had none."""
    config, features = anatomy.model.config, list(features)
    if _is_checking or not features:
        return
    key, name = key_of(config), config.name_or_path or config.model_type
    known = None if config.model_type in registered else _entry(key)
    for feature in features:
        if known and (reason := known["refused"].get(feature)):
            raise ValueError(
                f"Models of type {key} cannot be {FEATURES[feature][0]}: {reason}. If `oslo check {name} "
                f"{FEATURES[feature][1]}` passes for yours, allow it with "
                f"oslo.register_family(oslo.Family(({config.model_type!r},)))."
            )
    new = sorted(anatomy.layer_names() - {*known["layers"]}) if known else []
    if new or not known:
        what = f"this {key} model's {', '.join(new)}" if new else f"its description of {key} models"
        flags = " ".join(dict.fromkeys(FEATURES[f][1] for f in features if f != "tensor" or "sequence" not in features))
        warnings.warn(
            f"oslo has not verified {what}, so the results could be wrong. Run `oslo check {name} {flags}` first.",
            stacklevel=2,
        )
