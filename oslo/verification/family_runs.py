"""Runs a published checkpoint's switches through each column of the twelve families' table."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from oslo.families import tiny, verified
from oslo.families.config_fields import switches_of
from oslo.families.verified import Entry
from oslo.modeling.trial import Case, Inputs, Outcome, Reference, gradients_of
from oslo.runtime.isolation import isolates_documents
from oslo.verification.check import Subject, class_for
from oslo.verification.features import (
    DIFFERS,
    LAYOUTS,
    Findings,
    brief,
    first_fault,
    lasting_fault,
    reason_of,
    try_features,
)
from oslo.verification.lora_run import lora_faults
from oslo.verification.low_precision import write_low_precision
from oslo.verification.published import CHECKPOINTS, PublishedCheckpoint
from oslo.workers.pool import Pool

# Each ability, and the title of its column.
ABILITIES = {
    "heads": "Tensor ranks, by head",
    "pipeline": "Stages",
    "context": "Context ranks",
    "expert": "Expert ranks",
    "packing": "Packing",
    "whole": "Whole blocks",
    "images": "Images",
    "quantized": "Quantized files",
    "lora": "LoRA",
}
_SPLITS = (LAYOUTS["tensor"][0], LAYOUTS["pipeline"][0])
_WHOLE_GROUPS = 96  # features: three groups of 32 that share a scale, so that two tensor ranks cut through one
_BLOCK = (32, 32)  # of weights that share a scale
_DOCUMENTS = (7, 3, 10)  # no edge falls on that of a chunk or of a group of pooled keys


def published_verdict(name: str, pool: Pool) -> Entry:
    """Checks a checkpoint's config, with its tower, on a pool of two ranks."""
    checkpoint = CHECKPOINTS[name]
    config = checkpoint.config()
    try:
        with Subject.of(class_for(config, with_images=True), config) as subject:
            findings = try_features(subject, pool)
            entry = findings.entry(switches_of(config))
            faults = _faults(checkpoint, findings, entry, pool)
    except Exception as error:
        reason = brief(str(error))
        return {
            "refused": dict.fromkeys(verified.FEATURES, reason),
            "has": [],
            "lacks": dict.fromkeys(ABILITIES, reason),
        }
    entry["has"] = [ability for ability, fault in faults.items() if fault is None]
    entry["lacks"] = {ability: fault for ability, fault in faults.items() if fault}
    entry["isolates documents"] = faults["packing"] is None
    return entry


def _faults(checkpoint: PublishedCheckpoint, findings: Findings, entry: Entry, pool: Pool) -> dict[str, str | None]:
    """For each ability that applies, why it fails, or None."""
    subject, refused = findings.subject, findings.refused
    faults = {
        "heads": refused.get("tensor") or _heads_fault(findings),
        "pipeline": refused.get("pipeline"),
        "context": refused.get("context"),
        "packing": _or_error(_packing_fault, subject, pool),
        "whole": refused.get("fused") or subject.coverage().obstacle,
        "lora": _or_error(_lora_fault, subject, pool),
    }
    if entry["has experts"]:
        faults["expert"] = refused.get("expert")
    if subject.reference.images or subject.reference.no_images:
        faults["images"] = entry.get("no images") or _images_fault(findings)
    if checkpoint.low_precision:
        faults["quantized"] = _or_error(_quantized_fault, subject, pool, checkpoint.low_precision)
    return faults


def _or_error(run: Callable[..., str | None], subject: Subject, *arguments: Any) -> str | None:
    try:
        return lasting_fault(lambda one: run(one, *arguments), subject)
    except Exception as error:
        return reason_of(error)


def _heads_fault(findings: Findings) -> str | None:
    whole = findings.firsts["tensor"].whole_mixers
    return f"{min(whole)} is split by layers" if whole else None


def _images_fault(findings: Findings) -> str | None:
    faults = findings.refuses_images | findings.refused
    return next((faults[feature] for feature in ("fused", "tensor", "pipeline", "context") if feature in faults), None)


def _packing_fault(subject: Subject, pool: Pool) -> str | None:
    if not (allowed := isolates_documents(subject.model)):
        return brief(allowed.reason)
    packed = copy.copy(subject)
    packed.reference = Reference(_documents_alone(subject), None, None)
    return _first_fault_at((LAYOUTS["fused"][0], LAYOUTS["tensor"][0]), packed, pool, (False, True))


def _documents_alone(subject: Subject) -> Case:
    """One packed row, and what plain transformers computes from each of its documents in a call of its own."""
    model = subject.model
    tokens = tiny.padded_tokens(model, "right")["input_ids"]
    documents = tokens[tokens > 0][: sum(_DOCUMENTS)].split(_DOCUMENTS)
    input_ids = torch.cat(documents)[None]
    position_ids = torch.cat([torch.arange(length) for length in _DOCUMENTS])[None]
    labels = input_ids.masked_fill(position_ids == 0, -100)

    model.train().zero_grad()
    logits = torch.cat([model(input_ids=document[None], use_cache=False).logits for document in documents], dim=1)
    loss = F.cross_entropy(logits[0, :-1], labels[0, 1:])
    loss.backward()
    batch: dict[str, Any] = {"input_ids": input_ids, "position_ids": position_ids, "labels": labels, "use_cache": False}
    return Case(Inputs(batch, None), Outcome(loss.detach(), logits.detach(), gradients_of(model)))


def _lora_fault(subject: Subject, pool: Pool) -> str | None:
    wrong = lora_faults(subject, pool, _SPLITS)
    return f"its {', '.join(wrong)} {DIFFERS} peft's" if wrong else None


def _quantized_fault(subject: Subject, pool: Pool, form: str) -> str | None:
    config = copy.deepcopy(subject.model.config)
    text = config.get_text_config()
    text.update(
        {name: _WHOLE_GROUPS for name in ("intermediate_size", "moe_intermediate_size") if vars(text).get(name)}
    )
    folder = subject.folder / form
    write_low_precision(tiny.random_model(subject.cls, config), folder / "tiny", form, folder / "widened", _BLOCK)
    return _first_fault_at(_SPLITS, Subject(subject.cls, folder, "widened"), pool, (False,))


def _first_fault_at(
    layouts: Iterable[dict[str, Any]], subject: Subject, pool: Pool, fusings: tuple[bool, ...]
) -> str | None:
    faults = (first_fault(subject.compare(pool, fusings, saves=False, **layout)) for layout in layouts)
    return next(filter(None, faults), None)
