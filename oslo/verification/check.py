"""Compares a shrunken model, sharded and fused, with plain transformers, and finds how much `fuse()` covers."""

import contextlib
import copy
import inspect
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from oslo import families
from oslo.checkpoint import vendors
from oslo.checkpoint.hub import hub_options_in
from oslo.compat.mixins import original_classes
from oslo.distributed.layout import Layout
from oslo.families import anatomy_of, tiny, verified
from oslo.families.answer import in_one_line
from oslo.families.assumptions import argument_names
from oslo.families.block import Block
from oslo.families.description import Family
from oslo.kernels import native
from oslo.kernels.closeness import difference
from oslo.mixers import blocks_of
from oslo.modeling.adapted_source import checkpoint_behind
from oslo.modeling.build import outline_from_config
from oslo.modeling.configs import read_config
from oslo.modeling.mixin import drop_in
from oslo.modeling.passes import check_layout
from oslo.modeling.trial import Inputs, Reference, Results, faults, heads_and_blocks, results_of
from oslo.parallel.tensor.layers import RowParallel
from oslo.runtime.state import ParallelModel
from oslo.verification.defaults import default_config
from oslo.workers.pool import Pool

WHOLE = "whole blocks"


class Coverage(NamedTuple):
    """Counts of a model's blocks. In those that are not whole, norms, linear layers and activations are still fused."""

    blocks: int
    whole: int  # that run by their formula, residual adds included
    obstacle: str | None  # why the first of the others does not

    @property
    def is_whole(self) -> bool:
        return 0 < self.whole == self.blocks

    def __str__(self) -> str:
        """A few words for a table."""
        if self.is_whole:
            return WHOLE
        return "some whole blocks" if self.whole else "by layers"


def coverage(tiny_model: PreTrainedModel, batch: dict[str, torch.Tensor] | None = None) -> Coverage:
    """Runs one batch through a small model that is not sharded, to see which of its blocks follow a formula."""
    blocks = {block.module: block for block in blocks_of(anatomy_of(tiny_model))}
    obstacles = {module: block.obstacle for module, block in blocks.items()}

    def note_arguments(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(argument_names(block), args, strict=False), **kwargs)
        obstacles[block] = obstacles[block] or _unknown_argument(blocks[block], arguments)

    hooks = [block.register_forward_pre_hook(note_arguments, with_kwargs=True) for block in blocks]
    try:
        with tiny.undisturbed(), torch.no_grad():
            tiny_model(**(batch or tiny.labelled_batch(tiny_model)))
    finally:
        for hook in hooks:
            hook.remove()
    reasons = [reason for reason in obstacles.values() if reason is not None]
    return Coverage(len(blocks), len(blocks) - len(reasons), next(iter(reasons), None))


def _unknown_argument(block: Block, arguments: dict[str, Any]) -> str | None:
    formulas = [*(branch.derived for branch in block.branches), block.whole]
    names = [name for derived in formulas if derived is not None for name in derived.unknown_arguments]
    given = [name for name in names if arguments.get(name) is not None]
    return f"it is given {given[0]}" if given else None


@dataclass(frozen=True)
class Comparison:
    """How a model at one layout, fused or not, differs from plain transformers."""

    differences: dict[str, float]  # the largest on any rank, as a fraction of the reference's largest value
    share: float  # of the blocks' parameters, on the rank that holds most
    mean_share: float  # likewise, on average over the ranks
    kinds: set[str]  # the classes of the modules in the blocks, which show how they were split
    kernels: set[str]  # the native kernels that ran
    whole_mixers: set[str]  # the classes of the mixers that tensor ranks did not divide by head
    refusal: str | None  # the error that images met, if text alone ran
    coverage: Coverage | None = None  # of the blocks by `fuse`. `check` gives it to its fused comparison

    @property
    def faults(self) -> list[str]:
        return faults(self.differences)


def class_for(config: PreTrainedConfig, with_images: bool = False) -> type[PreTrainedModel]:
    """The model class that the check trains for this config. `with_images` prefers one that has the config's tower."""
    multimodal = tiny.image_text_class(config) if with_images else None
    if cls := vendors.model_class(config) or multimodal or tiny.head_class(config):
        return cls
    raise ValueError(f"oslo checks language models and image classifiers, and {config.model_type!r} has neither head.")


@dataclass
class _RankReport:
    """What one rank computed, and how."""

    results: Results
    held: int  # how many of the blocks' parameters it holds
    kinds: set[str]  # the classes of the modules in its blocks
    kernels: set[str]  # the native ones that ran
    whole_mixers: set[str]


def _block_parameters(model: PreTrainedModel) -> int:
    """How many parameters this rank holds in its blocks. One that blocks share counts once."""
    parameters = {parameter for block in anatomy_of(model).local_blocks for parameter in block.parameters()}
    return sum(parameter.numel() for parameter in parameters)


def _whole_mixers(model: PreTrainedModel) -> set[str]:
    """The classes of the blocks' children that take a mask, and do not end in a sum over the tensor ranks' heads."""
    children = (child for block in anatomy_of(model).local_blocks for child in block.children())
    classes = {child: original_classes(type(child))[0] for child in children}
    return {
        cls.__name__
        for child, cls in classes.items()
        if "attention_mask" in inspect.signature(cls.forward).parameters
        and not any(isinstance(module, RowParallel) for module in child.modules())
    }


def _report(model: ParallelModel, inputs: tuple[Inputs | None, Inputs | None]) -> _RankReport:
    native.launched.clear()
    device = model._placed().mesh.device
    with tiny.in_exact_fp32(device):
        results = results_of(model, device, *inputs)
    modules = (module for block in anatomy_of(model).local_blocks for module in block.modules())
    kinds = {cls.__name__ for module in modules for cls in type(module).__mro__}
    return _RankReport(results, _block_parameters(model), kinds, set(native.launched), _whole_mixers(model))


def _on_rank(
    cls: type[PreTrainedModel],
    folder: Path,
    layout: dict[str, Any],
    fusings: tuple[bool, ...],
    saved: Path | None,
    registered: list[Family],
    inputs: tuple[Inputs | None, Inputs | None],
) -> list[_RankReport]:
    """Loads the checkpoint in `folder` at the layout, and reports once for each of `fusings`: fused if that is True.

    It first registers the caller's `registered` families, and writes a merged save to `saved` unless that is None.
    """
    transformers.logging.set_verbosity_error()
    for family in registered:
        families.register_family(family)
    with verified.checking(), warnings.catch_warnings(action="ignore"):
        model = drop_in(cls).from_pretrained_with_parallel(folder, micro_batch_size=2, **layout)
        if saved:
            model.save_pretrained_with_parallel(saved, save_with_merging=True)
        return [_report(model.fuse() if is_fused else model, inputs) for is_fused in fusings]


class Subject:
    """A tiny checkpoint in a temporary folder, and what plain transformers computes from it."""

    def __init__(self, cls: type[PreTrainedModel], folder: Path, plain: str = "tiny") -> None:
        """The ranks load `folder / "tiny"`, and transformers `folder / plain`."""
        self.cls = cls
        self.folder = folder
        self.model = cls.from_pretrained(folder / plain)
        self.weights = copy.deepcopy(self.model.state_dict())  # a model may change its own as it runs
        self.reference = Reference.of(self.model, tiny.CPU)

    def coverage(self) -> Coverage:
        return coverage(self.model, next(filter(None, self.reference.inputs)).batch)

    @classmethod
    @contextlib.contextmanager
    def of(
        cls,
        model_class: type[PreTrainedModel],
        config: PreTrainedConfig,
        heads: int = 4,
        blocks: int = 4,
        seed: int = 0,
    ) -> Iterator["Subject"]:
        """Shrinks the config and saves random weights, which last for the length of the body."""
        with TemporaryDirectory(prefix="oslo-") as folder, warnings.catch_warnings(action="ignore"):
            try:
                small = tiny.tiny_config(model_class, config, heads, blocks)
                tiny.random_model(model_class, small, seed).save_pretrained(Path(folder, "tiny"))
                subject = cls(model_class, Path(folder))
            except Exception as error:
                raise ValueError(f"plain transformers does not run it at a tiny size: {in_one_line(error)}") from error
            yield subject

    def compare(self, pool: Pool, fusings: tuple[bool, ...], saves: bool = True, **layout: Any) -> list[Comparison]:
        """One comparison for each of `fusings`. The first includes a merged save, reloaded by plain transformers."""
        with verified.checking():
            check_layout(self.model, Layout(**layout))
        saved = self.folder / "saved" if saves else None
        # A `refuse` function may not pickle, and has had its say above.
        registered = [replace(family, refuse=None) for family in families.registered.values()]
        inputs = self.reference.inputs
        results = pool.run(_on_rank, self.cls, self.folder / "tiny", layout, fusings, saved, registered, inputs)
        comparisons = [self._comparison(reports) for reports in zip(*results, strict=True)]
        if saved:
            reloaded = self.cls.from_pretrained(saved).state_dict()
            gaps = [difference(reloaded[name], weight) for name, weight in self.weights.items()]
            comparisons[0].differences["saved weights"] = max(gaps)
        return comparisons

    def _comparison(self, reports: tuple[_RankReport, ...]) -> Comparison:
        ranks = [report.results for report in reports]
        found = self.reference.differences(ranks)
        outcomes = filter(None, (one.text or one.images for one in ranks))
        held = sum(part.numel() for one in outcomes for shard, part in one.gradients.items() if shard.is_primary)
        if held < self.model.num_parameters():
            found["gradients"] = math.inf  # some are on no rank
        shares = [report.held / max(1, _block_parameters(self.model)) for report in reports]
        kinds = {kind for report in reports for kind in report.kinds}
        return Comparison(
            found,
            max(shares),
            sum(shares) / len(shares),
            kinds,
            {kernel for report in reports for kernel in report.kernels},
            {name for report in reports for name in report.whole_mixers},
            next((one.refusal for one in ranks if one.refusal), None),
        )


def _config_of(source: str, revision: str | None) -> PreTrainedConfig:
    """The config of a folder or a hub name, or the default one of a model type."""
    is_model_type = not os.path.exists(source) and (source in CONFIG_MAPPING or source in verified.results())
    if not is_model_type:
        checkpoint, arguments = checkpoint_behind(source, {"revision": revision})
        return read_config(checkpoint, hub_options_in(arguments), arguments.get("variant"), {})[0]
    if source in verified.image_results():
        return default_config(source + verified.IMAGE_TEXT)
    as_encoder_decoder = source + verified.ENCODER_DECODER
    return default_config(as_encoder_decoder if as_encoder_decoder in verified.results() else source)


def check(source: str, revision: str | None = None, **layout: Any) -> tuple[str, list[Comparison]]:
    """The class that was checked, and its comparisons unfused and fused. `source` may be a model type."""
    config = _config_of(source, revision)
    cls = class_for(config, with_images=True)
    chosen = Layout(**layout)
    with verified.checking():
        check_layout(outline_from_config(cls, tiny.config_for(cls, config)), chosen)
    with Subject.of(cls, config, *heads_and_blocks(chosen)) as subject, Pool(chosen.fewest_ranks) as pool:
        unfused, fused = subject.compare(pool, (False, True), **layout)
        return cls.__name__, [unfused, replace(fused, coverage=subject.coverage())]
