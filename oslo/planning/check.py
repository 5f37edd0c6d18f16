"""Compares a shrunken model, sharded and fused, with plain transformers in one process."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig

from oslo import families, vendors
from oslo.families import verified
from oslo.modeling.build import read_config
from oslo.modeling.layout import Layout
from oslo.modules.transformers_private import auto_model_class, build_on_meta
from oslo.pipeline.plan import chunk_owners
from oslo.planning import trial
from oslo.planning.defaults import default_config
from oslo.planning.shrink import shrink
from oslo.workers.pool import Pool

TOLERANCE = 1e-4
_MOST_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class Comparison:
    """Each difference is the largest on any rank, as a fraction of the reference's largest value."""

    differences: dict[str, float]
    share: float  # of the blocks' parameters, on the rank that holds most
    kinds: set[str]
    kernels: set[str]

    @property
    def faults(self) -> list[str]:
        return [name for name, difference in self.differences.items() if not difference <= TOLERANCE]


def class_for(config: PreTrainedConfig) -> Any:
    """The head that the check trains."""
    heads = ("Seq2SeqLM",) * config.is_encoder_decoder + ("CausalLM", "MaskedLM", "ImageClassification")
    found = (auto_model_class(getattr(transformers, f"AutoModelFor{head}"), config) for head in heads)
    if cls := vendors.model_class(config) or next(filter(None, found), None):
        return cls
    raise ValueError(f"oslo checks language models and image classifiers, and {config.model_type!r} has neither head.")


class Subject:
    """A tiny checkpoint in a temporary folder, and what plain transformers computes from it."""

    def __init__(self, cls: Any, folder: Path) -> None:
        self.cls, self.folder = cls, folder
        self.model = cls.from_pretrained(folder / "tiny")
        self.expected = trial.observe(self.model, is_parallel=False)
        if not self.expected.loss.isfinite():
            raise ValueError("its loss is not finite")

    @classmethod
    @contextlib.contextmanager
    def of(cls, model_class: Any, config: PreTrainedConfig, heads: int = 4, blocks: int = 4) -> Iterator["Subject"]:
        with TemporaryDirectory(prefix="oslo-") as folder, warnings.catch_warnings(action="ignore"):
            try:
                tiny = _config_for(model_class, shrink(config, heads, blocks))
                if build_on_meta(model_class, tiny).num_parameters() > _MOST_PARAMETERS * max(1, heads // 4) ** 2:
                    raise ValueError("it has sizes that oslo does not know")
                trial.write_checkpoint(model_class, tiny, Path(folder, "tiny"))
                subject = cls(model_class, Path(folder))
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                raise ValueError(f"plain transformers does not run it at a tiny size: {cause}") from error
            yield subject

    def compare(self, pool: Pool, fusings: tuple[bool, ...], saves: bool = True, **layout: Any) -> list[Comparison]:
        """One comparison for each of `fusings`. The first includes a merged save, reloaded by plain transformers."""
        with verified.checking():
            Layout(**layout).check_model(self.model)
        saved = self.folder / "saved" if saves else None
        own = [replace(family, refuse=None) for family in families.registered.values()]  # it may not pickle
        results = pool.run(trial.on_rank, self.cls, self.folder / "tiny", layout, fusings, saved, own)
        comparisons = [self._comparison(outcomes) for outcomes in zip(*results, strict=True)]
        if saved:
            weights, reloaded = self.model.state_dict(), self.cls.from_pretrained(saved).state_dict()
            comparisons[0].differences["saved weights"] = _worst(_difference(reloaded[k], weights[k]) for k in weights)
        return comparisons

    def _comparison(self, outcomes: tuple[trial.Outcome, ...]) -> Comparison:
        expected, differences = self.expected, {}
        for name in ("loss", "logits", "generated_logits", "tokens"):
            if (whole := getattr(expected, name)) is not None:
                differences[name.replace("_", " ")] = _worst(_difference(getattr(o, name), whole) for o in outcomes)
        differences["gradients"] = _worst(self._gradient_differences(outcomes))
        share = max(outcome.held for outcome in outcomes) / max(1, expected.held)
        kinds, kernels = ({name for o in outcomes for name in getattr(o, field)} for field in ("kinds", "kernels"))
        return Comparison(differences, share, kinds, kernels)

    def _gradient_differences(self, outcomes: tuple[trial.Outcome, ...]) -> Iterator[float]:
        wholes = {name: gradient for name, (_, gradient) in self.expected.gradients.items()}
        missing = {name: gradient.numel() for name, gradient in wholes.items()}
        # Some gradients, such as that of a key's bias, are zero but for rounding.
        least = 1e-2 * max(float(gradient.abs().max()) for gradient in wholes.values() if gradient.numel())
        for shard, gradient in (pair for outcome in outcomes for pair in outcome.gradients.values()):
            assert shard is not None
            part = shard.take(wholes[shard.name], torch.empty(shard.local_shape))
            missing[shard.name] -= part.numel() * shard.is_primary
            yield _difference(gradient, part, least)
        if any(count > 0 for count in missing.values()):
            yield math.inf


def check(source: str, **layout: Any) -> tuple[str, list[Comparison]]:
    """The class that was checked, and its comparisons unfused and fused. `source` may be a model type."""
    is_type = not os.path.exists(source) and (source in CONFIG_MAPPING or source in verified.results())
    key = whole if (whole := source + verified.ENCODER_DECODER) in verified.results() else source
    config = default_config(key) if is_type else read_config(source, {}, None, {})[0]
    cls, chosen = class_for(config), Layout(**layout)
    with verified.checking():
        chosen.check_model(build_on_meta(cls, _config_for(cls, config)))
    tensor, stages = chosen.tensor_parallel_size, chosen.pipeline_parallel_size
    heads, blocks = 4 * math.ceil(tensor / 4), max(4, len(chunk_owners(chosen.pipeline_schedule, stages)))
    with Subject.of(cls, config, heads, blocks) as subject, Pool(tensor * stages) as pool:
        return cls.__name__, subject.compare(pool, (False, True), **layout)


def _config_for(cls: Any, config: PreTrainedConfig) -> PreTrainedConfig:
    return config if isinstance(config, cls.config_class) else config.get_text_config()


def _difference(found: Tensor, expected: Tensor, least: float = 1e-30) -> float:
    if found.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    gaps = (found.double() - expected.double()).masked_fill(found == expected, 0)
    return float(gaps.abs().max()) / max(float(expected.double().nan_to_num(0, 0, 0).abs().max()), least)


def _worst(differences: Iterator[float]) -> float:
    return max(math.inf if math.isnan(difference) else difference for difference in differences)
