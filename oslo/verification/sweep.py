"""Checks transformers' causal-LM and image-text types and the published checkpoints of twelve families.

It writes `families/verified.json` and docs/models.md.
"""

import argparse
import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from oslo.families import verified
from oslo.families.config_fields import switches_of
from oslo.families.tiny import config_for
from oslo.families.verified import IMAGE_TEXT, Entry
from oslo.verification.check import Subject, class_for
from oslo.verification.defaults import VARIANTS, default_config
from oslo.verification.family_runs import published_verdict
from oslo.verification.features import brief, try_features
from oslo.verification.models_page import page
from oslo.verification.published import CHECKPOINTS, FAMILIES
from oslo.workers.pool import Pool

OTHER_TYPES = ("bart (encoder-decoder)", "oslo_baichuan2", "t5 (encoder-decoder)", "vit")
EVERY_TYPE = (*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHER_TYPES)
IMAGE_TYPES = tuple(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_WITH_IMAGES = ("fused", "tensor", "pipeline")


def verdict(key: str, pool: Pool) -> Entry:
    """Checks a type's default config and its variants on a pool of two ranks."""
    entry = _verdict_on_config(key, {}, pool, verified.FEATURES)
    variants = VARIANTS.get(key, {})
    if variants:
        entry["variants"] = {
            name: _verdict_on_config(key, variants[name], pool, verified.FEATURES) for name in variants
        }
    return entry


def image_verdict(model_type: str, pool: Pool) -> Entry:
    """Checks the image-text class of a type's default config."""
    return _verdict_on_config(model_type + IMAGE_TEXT, {}, pool, _WITH_IMAGES)


def _verdict_on_config(key: str, switches: dict[str, object], pool: Pool, features: Collection[str]) -> Entry:
    with_images = key.endswith(IMAGE_TEXT)
    try:
        config = default_config(key, **switches)
        cls = class_for(config, with_images)
        with Subject.of(cls, config) as subject:
            if with_images and subject.reference.images is None:
                why = subject.reference.no_images or "its class takes none"
                raise ValueError(f"plain transformers does not run it with images at a tiny size: {why}")
            entry = try_features(subject, pool, features).entry(switches_of(config_for(cls, config)))
            runs_as = verified.key_of(subject.model.config)
    except Exception as error:
        return {"refused": dict.fromkeys(features, brief(str(error)))}
    if runs_as != key and not with_images:
        entry["runs as"] = runs_as
    return entry


class _Table(NamedTuple):
    """One part of `verified.json`."""

    keys: Collection[str]
    stored: Callable[[], dict[str, Entry]]
    verdict: Callable[[str, Pool], Entry]


_TABLES = {
    "published": _Table(CHECKPOINTS, verified.published, published_verdict),
    "types": _Table(EVERY_TYPE, verified.results, verdict),
    "image-text types": _Table(IMAGE_TYPES, verified.image_results, image_verdict),
}


def _chosen(names: list[str]) -> set[str]:
    """The names, with a family's checkpoints in its place."""
    return {key for name in names for key in ([one.name for one in FAMILIES[name]] if name in FAMILIES else [name])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="check only these types, families or checkpoints again, and keep the other results"
    )
    parser.add_argument("--only", choices=_TABLES, help="check only this part again")
    parser.add_argument("--page", type=Path, default=Path("docs/models.md"), help="default: %(default)s")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen = _chosen(options.names)
    if unknown := chosen.difference(*(table.keys for table in _TABLES.values())):
        parser.error(f"not a type, a family or one of their checkpoints: {', '.join(sorted(unknown))}")
    if (chosen or options.only) and verified.versions()["transformers"] != transformers.__version__:
        parser.error(f"the other results are for transformers {verified.versions()['transformers']}; sweep all types")

    results = {}
    with Pool(2, timeout=120) as pool:
        for title, table in _TABLES.items():
            results[title] = {key: entry for key, entry in table.stored().items() if key in table.keys}
            for key in table.keys:
                if options.only in (None, title) and (not chosen or key in chosen):
                    results[title][key] = table.verdict(key, pool)
                    print(f"{title}: {key}", *_faults(results[title][key]), file=sys.stderr, flush=True)
    write(results, options.page)


def _faults(entry: Entry) -> list[str]:
    with_images = {f"{feature} with images": reason for feature, reason in entry.get("refuses images", {}).items()}
    return [f"{what}: {reason}." for what, reason in (entry["refused"] | with_images | entry.get("lacks", {})).items()]


def write(results: dict[str, dict[str, Entry]], page_path: Path) -> None:
    """Writes `verified.json`, with a line for each result so that a change shows in a diff, and the models page."""
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    parts = [f' "verified against": {json.dumps(versions)}']
    for title, entries in results.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(entries.items()))
        parts.append(f' "{title}": {{\n{lines}\n }}')
    verified.PATH.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
    text = page(
        results["published"], results["types"], results["image-text types"], OTHER_TYPES, transformers.__version__
    )
    page_path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
