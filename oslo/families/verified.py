"""Reads `verified.json`: what `make sweep` found for each config that it tried.

A result holds for the configs that have the same switches, and says nothing about others of their type.
"""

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
from oslo.families.answer import Answer
from oslo.families.config_fields import switches_of

SKIP_VARIABLE = "OSLO_SKIP_CHECK"
ISOLATION = "isolation"  # keeping packed documents apart, which is recorded beside the `FEATURES`
PATH = Path(__file__).with_name("verified.json")
ENCODER_DECODER = " (encoder-decoder)"  # ends the key of such a model, whose decoder alone may have the plain key
IMAGE_TEXT = " (image-text)"  # likewise of the class that takes images, whose language model may have the plain key


class Feature(NamedTuple):
    """Something that the sweep tries on each type."""

    wording: str  # completes "This model cannot be ..."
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
        "fused as": str,  # how much of its blocks `fuse` covers, from verification/check.py
        "runs as": str,  # the key of the model that was built, if it is another: a multimodal type's language model
        "not tried": list[str],  # features about which the result says nothing
        "refuses images": dict[str, str],  # for each feature that runs only text, the error that images meet
        "no images": str,  # why a model with a tower was tried with text alone
        "has": list[str],  # of a published checkpoint: the abilities in the families' table that passed
        "lacks": dict[str, str],  # and the reason for each that failed. The others do not apply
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


def published() -> dict[str, Entry]:
    """The result for each published checkpoint's config, by its name on the hub."""
    return _stored().get("published", {})


def image_results() -> dict[str, Entry]:
    """The result for the default config of each type that has an image-text class, by the type."""
    return _stored().get("image-text types", {})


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


def _swept(config: PreTrainedConfig, feature: str) -> Entry | None:
    """A result for the config's switches in which the feature was tried.

    The switches include the type of each part, so a multimodal config and that of its language model never match.
    """
    own = _entry_for(config) or {}
    entries = (
        *published().values(),
        image_results().get(config.model_type, {}),
        own,
        *own.get("variants", {}).values(),
    )
    switches = switches_of(config)
    same = (entry for entry in entries if entry.get("switches") == switches)
    return next((entry for entry in same if feature not in entry.get("not tried", ())), None)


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


def is_checking() -> bool:
    """Whether the caller is part of a check."""
    return _is_checking.get()


def should_check() -> bool:
    """Whether a config that the sweep has not seen is to be checked now."""
    is_switched_off = os.environ.get(SKIP_VARIABLE, "0") not in ("", "0")
    return not is_checking() and not is_switched_off


def recorded(config: PreTrainedConfig, feature: str) -> Answer[None]:
    """How a config with the same switches did in the sweep.

    The sweep says nothing about a description that the user has registered. On another release of transformers its
    failures stand, and its passes do not.

    Args:
        config: the config in question.
        feature: a key of `FEATURES`, or `ISOLATION`.
    """
    swept = None if is_registered(config) else _swept(config, feature)
    if swept is None:
        return Answer("unknown", "the sweep has not seen its switches")
    if feature in swept["refused"]:
        return Answer("no", swept["refused"][feature])
    if feature == ISOLATION and not swept["isolates documents"]:
        return Answer("no", "with these switches, it did not in the sweep")
    if versions()["transformers"] != transformers.__version__:
        return Answer("unknown", "the sweep ran on another release of transformers")
    return Answer("yes")


def fault(config: PreTrainedConfig, feature: str, probed: Answer[None]) -> str | None:
    """Why the feature is refused, given a probe's answer for the config. None if it is allowed.

    A no always refuses. So does an unknown, unless the sweep passed these switches, or has no result for them and the
    user skips the checks.
    """
    if probed.kind != "unknown":
        return None if probed else probed.reason
    swept = recorded(config, feature)
    if swept.kind == "no" and not is_checking():
        return swept.reason
    if swept or not should_check():
        return None
    return (
        f"oslo cannot check that, since it does not run at a tiny size ({probed.reason}). "
        f"To go on regardless, set {SKIP_VARIABLE}=1"
    )


def require(config: PreTrainedConfig, features: Iterable[str]) -> None:
    """Raises if a config with the same switches failed the sweep for one of the features. No skipping lifts this."""
    if is_checking():
        return
    for feature in features:
        swept = recorded(config, feature)
        if swept.kind == "no":
            wording, check_flags = FEATURES[feature]
            raise ValueError(
                f"With this config, a model of type {key_of(config)} cannot be {wording}: {swept.reason}. If `oslo "
                f"check {config.name_or_path or config.model_type} {check_flags}` passes for yours, allow it with "
                f"oslo.register_family(oslo.Family(({config.model_type!r},)))."
            )


def is_doubtful(config: PreTrainedConfig, feature: str) -> bool:
    """Whether the type's default config failed, and this one has yet to be checked. It is advice, and no verdict."""
    entry = _entry_for(config)
    if entry is None or is_registered(config):
        return False
    return feature in entry["refused"] and not recorded(config, feature)


def is_registered(config: PreTrainedConfig) -> bool:
    """Whether the user has described the config's type, or that of its language model."""
    return config.model_type in registered or config.get_text_config().model_type in registered
