"""Tries each of `verified.FEATURES` on one tiny model, on a pool of two ranks."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from oslo.families import verified
from oslo.families.verified import Entry
from oslo.modeling.trial import MOST_SHARE
from oslo.runtime.isolation import isolates_documents
from oslo.verification.check import Comparison, Subject
from oslo.workers.pool import Pool, RankError

# Interleaving cuts the pipeline between every two blocks, and so finds whatever else passes from one to the next.
LAYOUTS: dict[str, list[dict[str, Any]]] = {
    "fused": [{}],
    "tensor": [{"tensor_parallel_size": 2}],
    "sequence": [{"tensor_parallel_size": 2, "sequence_parallel": True}],
    "pipeline": [{"pipeline_parallel_size": 2}, {"pipeline_parallel_size": 2, "pipeline_schedule": "interleaved"}],
    "context": [{"context_parallel_size": 2}],
    "expert": [{"expert_parallel_size": 2}],
}
DIFFERS = "would differ from"
_DIVIDE_THE_BLOCKS = ("tensor", "sequence", "pipeline")
# The tensor pass's classes, and the way of splitting that each shows.
BY_HEADS = "heads and features"
_SPLIT_BY = {"ColumnParallel": BY_HEADS, "ExpertParallel": "experts", "GatheredColumnParallel": "layers"}


def brief(message: str) -> str:
    """An error's first sentence, without its prefixes, as a reason of at most 200 characters."""
    message = re.sub(r"On rank \d+: ", "", message)
    message = re.sub(r"(StrictDataclass\w+: )?Class validation error for validator '\w+':\s+\w+: ", "", message)
    message = re.sub(r"Context ranks cannot divide the rows of a \S+ model: ", "", message)
    sentence = re.split(r"\. [A-Z]", " ".join(message.removeprefix("ValueError: ").split()))[0].rstrip(".")
    sentence = re.sub(r"^\w+(Error|Iteration):", "its forward fails there with \\g<0>", sentence).rstrip(":")
    return sentence if len(sentence) <= 200 else f"{sentence[:197]}..."


def first_fault(comparisons: list[Comparison], divider: str | None = None) -> str | None:
    """Why a layout fails, or None. With `divider`, the feature, it also fails if that hardly divides the blocks."""
    for comparison in comparisons:
        if comparison.faults:
            return f"its {', '.join(comparison.faults)} {DIFFERS} transformers'"
        # Stages of a few unequal blocks are uneven, and fail only if they hold the same parameters.
        share = comparison.mean_share if divider == "pipeline" else comparison.share
        if divider and share > MOST_SHARE:
            return f"one of two ranks would hold {comparison.share:.0%} of the blocks"
    return None


@dataclass
class Findings:
    """What the features did to one model."""

    subject: Subject
    tried: Collection[str]
    refused: dict[str, str] = field(default_factory=dict)  # why each feature that failed did so
    refuses_images: dict[str, str] = field(default_factory=dict)  # likewise, where text alone ran
    firsts: dict[str, Comparison] = field(default_factory=dict)  # each feature's first comparison

    def entry(self, switches: str) -> Entry:
        """The findings as `verified.json` stores them, for the configs with that digest."""
        model = self.subject.model
        kinds = {kind for comparison in self.firsts.values() for kind in comparison.kinds}
        entry: Entry = {
            "switches": switches,
            "split by": [way for kind, way in _SPLIT_BY.items() if kind in kinds],
            "refused": self.refused,
            "isolates documents": bool(isolates_documents(model)),
            "has experts": any("expert" in name for name, _ in model.named_parameters()),
            "fused as": str(self.subject.coverage()),
        }
        if untried := [feature for feature in verified.FEATURES if feature not in self.tried]:
            entry["not tried"] = untried
        if self.refuses_images:
            entry["refuses images"] = self.refuses_images
        if no_images := self.subject.reference.no_images:
            entry["no images"] = brief(no_images)
        return entry


def try_features(subject: Subject, pool: Pool, features: Collection[str] = LAYOUTS) -> Findings:
    findings = Findings(subject, features)
    for feature in filter(features.__contains__, LAYOUTS):
        if feature == "sequence" and "tensor" in findings.refused:
            findings.refused[feature] = "it needs tensor ranks"
        elif fault := lasting_fault(partial(_fault, feature, findings, pool), subject):
            findings.refused[feature] = fault
    return findings


def lasting_fault(run: Callable[[Subject], str | None], subject: Subject) -> str | None:
    """As at loading, a difference counts only if other weights show one too: a near tie can fail a right model once."""
    fault = run(subject)
    if fault is None or DIFFERS not in fault:
        return fault
    with Subject.of(subject.cls, subject.model.config, seed=1) as other:
        return run(other)


def _fault(feature: str, findings: Findings, pool: Pool, subject: Subject) -> str | None:
    for layout in LAYOUTS[feature]:
        # Only a feature's first layout is also fused, saved, and required to divide the blocks.
        is_first = layout is LAYOUTS[feature][0]
        fusings = _fusings(feature, may_fuse=is_first and "fused" not in findings.refused)
        saves = is_first and feature in ("tensor", "pipeline", "expert")
        try:
            comparisons = subject.compare(pool, fusings, saves, **layout)
        except (RankError, ValueError) as error:
            return reason_of(error)
        findings.firsts.setdefault(feature, comparisons[0])
        if refusal := next((one.refusal for one in comparisons if one.refusal), None):
            findings.refuses_images[feature] = brief(refusal)
        if fault := first_fault(comparisons, feature if is_first and feature in _DIVIDE_THE_BLOCKS else None):
            return fault
    return None


def reason_of(error: Exception) -> str:
    """Why a run failed, here or on a rank."""
    return brief(getattr(error, "summary", str(error)))


def _fusings(feature: str, may_fuse: bool) -> tuple[bool, ...]:
    """For each run at a layout, whether it is fused."""
    if feature == "fused":
        return (True,)
    return (False, True) if may_fuse else (False,)
