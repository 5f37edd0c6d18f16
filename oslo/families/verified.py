"""Reads `verified.json`: what `make sweep` found for each model type, so that none is sharded or fused on trust."""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import transformers
from transformers import PreTrainedConfig

from oslo.families import registered
from oslo.families.switches import switches_of

SKIP_VARIABLE = "OSLO_SKIP_CHECK"
PATH = Path(__file__).with_name("verified.json")
ENCODER_DECODER = " (encoder-decoder)"  # ends the key of such a model, whose decoder alone may have the plain key


class Feature(NamedTuple):
    """Something that the sweep tries on each type."""

    wording: str  # completes "Models of this type cannot be ..."
    check_flags: str  # makes `oslo check` try it


FEATURES = {
    "tensor": Feature("split over tensor ranks", "--tp 2"),
    "sequence": Feature("run with sequence_parallel", "--tp 2 --sequence-parallel"),
    "pipeline": Feature("split into pipeline stages", "--pp 2"),
    "context": Feature("run on context ranks", "--cp 2"),
    "expert": Feature("run on expert ranks", "--ep 2"),
    "fused": Feature("fused", "--tp 1"),
}

# The result for one config. If it did not run even in plain transformers, there is only "refused".
Entry = TypedDict(
    "Entry",
    {
        "switches": str,  # `switches_of` the config that was checked
        "split by": list[str],  # how tensor ranks divide its blocks
        "refused": dict[str, str],  # the reason for each feature that failed
        "isolates documents": bool,
        "has experts": bool,  # whether or not they are stacked, as expert ranks need them
        "fused as": str,  # how much of its blocks `fuse` covers, from fusion/coverage.py
        "runs as": str,  # the key of the model that was built, if it is another: a multimodal type's language model
        "variants": dict[str, "Entry"],  # results for other configs of the type, by a description of each
    },
    total=False,
)

_is_checking = ContextVar("is_checking", default=False)


@functools.cache
def _stored() -> dict[str, Any]:
    return json.loads(PATH.read_text(encoding="utf-8"))


def versions() -> dict[str, str]:
    """The versions of transformers and torch that the sweep ran on."""
    return _stored()["verified against"]


def results() -> dict[str, Entry]:
    """The result for each type's default config, under the key that `key_of` gives."""
    return _stored()["types"]


def key_of(config: PreTrainedConfig) -> str:
    """The config's key in `results`."""
    if config.is_encoder_decoder:
        return config.model_type + ENCODER_DECODER
    return config.model_type


def _entry_for(config: PreTrainedConfig) -> Entry | None:
    """The result for the config's type, or for the multimodal type whose language model it is."""
    key = key_of(config)
    if key in results():
        return results()[key]
    return next((entry for entry in results().values() if entry.get("runs as") == key), None)


def was_swept(config: PreTrainedConfig) -> bool:
    """Whether the sweep has a result for the config's type."""
    return _entry_for(config) is not None


def count(feature: str) -> int:
    """How many types passed the sweep for the feature."""
    return sum(feature not in entry["refused"] for entry in results().values())


@contextmanager
def checking() -> Iterator[None]:
    """Marks the body as a check itself, in which nothing is refused or checked again."""
    token = _is_checking.set(True)
    try:
        yield
    finally:
        _is_checking.reset(token)


def should_check() -> bool:
    """Whether a config that the sweep has not seen is to be checked now."""
    is_switched_off = os.environ.get(SKIP_VARIABLE, "0") not in ("", "0")
    return not _is_checking.get() and not is_switched_off


def passed_sweep(config: PreTrainedConfig, features: Iterable[str]) -> bool:
    """Whether a config with these switches passed the sweep for all the features.

    The sweep says nothing about another release of transformers, or about a description that the user has registered.

    Args:
        config: the config in question.
        features: keys of `FEATURES`, or "isolation" for keeping packed documents apart.
    """
    entry = _entry_for(config)
    if entry is None or config.model_type in registered or versions()["transformers"] != transformers.__version__:
        return False
    switches = switches_of(config)
    for checked in (entry, *entry.get("variants", {}).values()):
        if checked.get("switches") == switches:
            failed = set(checked["refused"])
            if not checked["isolates documents"]:
                failed.add("isolation")
            return failed.isdisjoint(features)
    return False


def require_isolation(config: PreTrainedConfig) -> None:
    """Raises unless the config's type kept packed documents apart in the sweep."""
    entry = _entry_for(config)
    if entry is None or not entry.get("isolates documents"):
        raise ValueError(
            f"The position ids restart within a row, but models of type {key_of(config)} are not known to keep packed "
            "documents apart. Leave isolate_documents out, or pass an attention_mask to let them see each other."
        )


def refusal(config: PreTrainedConfig, feature: str) -> str | None:
    """Why the config's type failed the sweep for the feature. None if it did not, or has a registered description."""
    if config.model_type in registered:
        return None
    entry = _entry_for(config)
    return entry["refused"].get(feature) if entry else None


def require(config: PreTrainedConfig, features: Iterable[str]) -> None:
    """Raises if the config's type failed the sweep for any of the features."""
    if _is_checking.get():
        return
    for feature in features:
        if reason := refusal(config, feature):
            wording, check_flags = FEATURES[feature]
            raise ValueError(
                f"Models of type {key_of(config)} cannot be {wording}: {reason}. If `oslo check "
                f"{config.name_or_path or config.model_type} {check_flags}` passes for yours, allow it with "
                f"oslo.register_family(oslo.Family(({config.model_type!r},)))."
            )
