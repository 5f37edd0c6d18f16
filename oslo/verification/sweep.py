"""Runs the check over every causal-LM type in transformers, and writes `families/verified.json` and docs/models.md."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oslo.families import verified
from oslo.families.config_fields import switches_of
from oslo.families.tiny import config_for
from oslo.families.verified import Entry
from oslo.modeling.trial import MOST_SHARE
from oslo.runtime.isolation import isolates_documents
from oslo.verification.check import Comparison, Subject, class_for, coverage
from oslo.verification.defaults import VARIANTS, default_config
from oslo.verification.models_page import page
from oslo.workers.pool import Pool, RankError

OTHER_TYPES = ("bart (encoder-decoder)", "oslo_baichuan2", "t5 (encoder-decoder)", "vit")
EVERY_TYPE = (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHER_TYPES)
# Interleaving cuts the pipeline between every two blocks, and so finds whatever else passes from one to the next.
_LAYOUTS: dict[str, list[dict[str, Any]]] = {
    "fused": [{}],
    "tensor": [{"tensor_parallel_size": 2}],
    "sequence": [{"tensor_parallel_size": 2, "sequence_parallel": True}],
    "pipeline": [{"pipeline_parallel_size": 2}, {"pipeline_parallel_size": 2, "pipeline_schedule": "interleaved"}],
    "context": [{"context_parallel_size": 2}],
    "expert": [{"expert_parallel_size": 2}],
}
_DIVIDE_THE_BLOCKS = ("tensor", "sequence", "pipeline")
# The tensor pass's classes, and the way of splitting that each shows.
_SPLIT_BY = {"ColumnParallel": "heads and features", "ExpertParallel": "experts", "GatheredColumnParallel": "layers"}


def _brief(message: str) -> str:
    """An error's first sentence, without its prefixes, as a reason of at most 200 characters."""
    message = re.sub(r"On rank \d+: ", "", message)
    message = re.sub(r"(StrictDataclass\w+: )?Class validation error for validator '\w+':\s+\w+: ", "", message)
    message = re.sub(r"Context ranks cannot divide the rows of a \S+ model: ", "", message)
    sentence = re.split(r"\. [A-Z]", " ".join(message.removeprefix("ValueError: ").split()))[0].rstrip(".")
    sentence = re.sub(r"^\w+(Error|Iteration):", "its forward fails there with \\g<0>", sentence).rstrip(":")
    return sentence if len(sentence) <= 200 else f"{sentence[:197]}..."


def _first_fault(comparisons: list[Comparison], divider: str | None) -> str | None:
    """Why a layout fails, or None. With `divider`, the feature, it also fails if that hardly divides the blocks."""
    for comparison in comparisons:
        if comparison.faults:
            return f"its {', '.join(comparison.faults)} would differ from transformers'"
        # Stages of a few unequal blocks are uneven, and fail only if they hold the same parameters.
        share = comparison.mean_share if divider == "pipeline" else comparison.share
        if divider and share > MOST_SHARE:
            return f"one of two ranks would hold {comparison.share:.0%} of the blocks"
    return None


def verdict(key: str, pool: Pool) -> Entry:
    """Checks a type's default config and its variants on a pool of two ranks."""
    entry = _verdict_on_config(key, {}, pool)
    variants = {name: _verdict_on_config(key, switches, pool) for name, switches in VARIANTS.get(key, {}).items()}
    if variants:
        entry["variants"] = variants
    return entry


def _verdict_on_config(key: str, switches: dict[str, Any], pool: Pool) -> Entry:
    try:
        config = default_config(key, **switches)
        cls = class_for(config)
        with Subject.of(cls, config) as subject:
            refused, kinds = _try_features(subject, pool)
            isolates = bool(isolates_documents(subject.model))
            has_experts = any("expert" in name for name, _ in subject.model.named_parameters())
            fused_as = str(coverage(subject.model))
            runs_as = verified.key_of(subject.model.config)
        digest = switches_of(config_for(cls, config))
    except Exception as error:
        return {"refused": dict.fromkeys(verified.FEATURES, _brief(str(error)))}
    split_by = [way for kind, way in _SPLIT_BY.items() if kind in kinds]
    entry: Entry = {"switches": digest, "split by": split_by, "refused": refused, "isolates documents": isolates}
    entry["has experts"] = has_experts
    entry["fused as"] = fused_as
    if runs_as != key:
        entry["runs as"] = runs_as
    return entry


def _try_features(subject: Subject, pool: Pool) -> tuple[dict[str, str], set[str]]:
    """Returns why each feature that failed did so, and the classes of the modules that the blocks were given."""
    refused: dict[str, str] = {}
    kinds: set[str] = set()
    for feature, layouts in _LAYOUTS.items():
        if feature == "sequence" and "tensor" in refused:
            refused[feature] = "it needs tensor ranks"
            continue
        for layout in layouts:
            # Only a feature's first layout is also fused, saved, and required to divide the blocks.
            is_first = layout is layouts[0]
            fusings = _fusings(feature, may_fuse=is_first and "fused" not in refused)
            saves = is_first and feature in ("tensor", "pipeline", "expert")
            try:
                comparisons = subject.compare(pool, fusings, saves, **layout)
            except (RankError, ValueError) as error:
                refused[feature] = _brief(getattr(error, "summary", str(error)))
                break
            kinds |= comparisons[0].kinds
            fault = _first_fault(comparisons, feature if is_first and feature in _DIVIDE_THE_BLOCKS else None)
            if fault:
                refused[feature] = fault
                break
    return refused, kinds


def _fusings(feature: str, may_fuse: bool) -> tuple[bool, ...]:
    """For each run at a layout, whether it is fused."""
    if feature == "fused":
        return (True,)
    return (False, True) if may_fuse else (False,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="check only these again, and keep the other results")
    parser.add_argument("--page", type=Path, default=Path("docs/models.md"), help="default: %(default)s")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if unknown := [key for key in options.types if key not in EVERY_TYPE]:
        parser.error(f"not a causal-LM type: {', '.join(unknown)}")
    if options.types and verified.versions()["transformers"] != transformers.__version__:
        parser.error(f"the other results are for transformers {verified.versions()['transformers']}; sweep all types")

    results = {}
    with Pool(2, timeout=120) as pool:
        for key in options.types or EVERY_TYPE:
            results[key] = verdict(key, pool)
            reasons = [f"{feature}: {reason}." for feature, reason in results[key]["refused"].items()]
            print(key, *reasons, file=sys.stderr, flush=True)
    earlier = {key: entry for key, entry in verified.results().items() if key in EVERY_TYPE}
    write(earlier | results, options.page)


def write(results: dict[str, Entry], page_path: Path) -> None:
    """Writes `verified.json`, with a line for each type so that a change shows in a diff, and the models page."""
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(results.items()))
    text = f'{{\n "verified against": {json.dumps(versions)},\n "types": {{\n{lines}\n }}\n}}\n'
    verified.PATH.write_text(text, encoding="utf-8")
    page_path.write_text(page(results, OTHER_TYPES, transformers.__version__), encoding="utf-8")


if __name__ == "__main__":
    main()
