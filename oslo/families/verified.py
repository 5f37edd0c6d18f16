"""What `make sweep` found for each model type, so that none is sharded or fused on trust."""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from oslo.families import registered
from oslo.families.switches import switches_of

SKIP_VARIABLE = "OSLO_SKIP_CHECK"
PATH = Path(__file__).with_name("verified.json")
ENCODER_DECODER = " (encoder-decoder)"
# Each feature, and the words and flags that stand for it.
FEATURES = {
    "tensor": ("split over tensor ranks", "--tp 2"),
    "sequence": ("run with sequence_parallel", "--tp 2 --sequence-parallel"),
    "pipeline": ("split into pipeline stages", "--pp 2"),
    "fused": ("fused", "--tp 1"),
}
_is_checking = ContextVar("is_checking", default=False)


@functools.cache
def _stored() -> dict[str, Any]:
    return json.loads(PATH.read_text(encoding="utf-8"))


def versions() -> dict[str, str]:
    """Of the libraries that the sweep ran on."""
    return _stored()["verified against"]


def results() -> dict[str, dict[str, Any]]:
    """By `key_of`: the `switches` of the config that was checked, why each feature in `refused` is, and `variants`."""
    return _stored()["types"]


def _entry(key: str) -> dict[str, Any] | None:
    """A multimodal type's causal model may run under the type of its text config."""
    return results().get(key) or next((entry for entry in results().values() if entry.get("runs as") == key), None)


def count(feature: str) -> int:
    return sum(feature not in entry["refused"] for entry in results().values())


def key_of(config: PreTrainedConfig) -> str:
    return config.model_type + ENCODER_DECODER * bool(config.is_encoder_decoder)


@contextmanager
def checking() -> Iterator[None]:
    """The body is the check itself, so nothing is refused or checked again."""
    token = _is_checking.set(True)
    try:
        yield
    finally:
        _is_checking.reset(token)


def is_wanted() -> bool:
    """Whether a config that the sweep has not seen is to be checked now."""
    return not _is_checking.get() and os.environ.get(SKIP_VARIABLE, "0") in ("", "0")


def has_seen(config: PreTrainedConfig, features: Iterable[str]) -> bool:
    """Whether a config with these switches passed the sweep, on this release of transformers and by oslo's own
    description. Besides `FEATURES`, "isolation" asks whether it kept packed documents apart.
    """
    entry = _entry(key_of(config))
    if entry is None or config.model_type in registered or versions()["transformers"] != transformers.__version__:
        return False
    switches = switches_of(config)
    for checked in (entry, *entry.get("variants", {}).values()):
        if checked.get("switches") == switches:
            failed = {*checked["refused"], *(() if checked["isolates documents"] else ["isolation"])}
            return failed.isdisjoint(features)
    return False


def require_isolation(config: PreTrainedConfig) -> None:
    """For a batch whose position ids are meant to keep packed documents apart."""
    if not (_entry(key_of(config)) or {}).get("isolates documents"):
        raise ValueError(
            f"The position ids restart within a row, but models of type {key_of(config)} are not known to keep packed "
            "documents apart. Leave isolate_documents out, or pass an attention_mask to let them see each other."
        )


def refusal(config: PreTrainedConfig, feature: str) -> str | None:
    """Why the config's type failed the sweep for the feature. A registered description lifts that."""
    entry = None if config.model_type in registered else _entry(key_of(config))
    return entry["refused"].get(feature) if entry else None


def require(config: PreTrainedConfig, features: Iterable[str]) -> None:
    """Refuses a type that failed the sweep."""
    for feature in () if _is_checking.get() else features:
        if reason := refusal(config, feature):
            words, flags = FEATURES[feature]
            raise ValueError(
                f"Models of type {key_of(config)} cannot be {words}: {reason}. If `oslo check "
                f"{config.name_or_path or config.model_type} {flags}` passes for yours, allow it with "
                f"oslo.register_family(oslo.Family(({config.model_type!r},)))."
            )
