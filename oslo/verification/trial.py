"""The ranks' side of `oslo check`: loads a tiny checkpoint at a layout, and reports what it computes."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

import oslo
from oslo.families import anatomy_of, verified
from oslo.families.description import Family
from oslo.kernels import native
from oslo.modeling.mixin import drop_in
from oslo.modeling.trial import Outcome, observe


@dataclass
class Report:
    """What one rank computed, and how."""

    outcome: Outcome
    held: int  # how many of the blocks' parameters it holds
    kinds: set[str]  # the classes of the modules in its blocks
    kernels: set[str]  # the native ones that ran


def block_parameters(model: PreTrainedModel) -> int:
    """How many parameters this rank holds in its blocks. One that blocks share counts once."""
    parameters = {parameter for block in anatomy_of(model).local_blocks for parameter in block.parameters()}
    return sum(parameter.numel() for parameter in parameters)


def _report(model: PreTrainedModel) -> Report:
    native.launched.clear()
    outcome = observe(model, model.mpu.device)
    modules = (module for block in anatomy_of(model).local_blocks for module in block.modules())
    kinds = {cls.__name__ for module in modules for cls in type(module).__mro__}
    return Report(outcome, block_parameters(model), kinds, set(native.launched))


def on_rank(
    cls: type[PreTrainedModel],
    folder: Path,
    layout: dict[str, Any],
    fusings: tuple[bool, ...],
    saved: Path | None,
    families: list[Family],
) -> list[Report]:
    """Loads the checkpoint in `folder` at the layout, and reports once for each of `fusings`: fused if that is True.

    It first registers the caller's `families`, and writes a merged save to `saved` unless that is None.
    """
    transformers.logging.set_verbosity_error()
    for family in families:
        oslo.register_family(family)
    with verified.checking(), warnings.catch_warnings(action="ignore"):
        model = drop_in(cls).from_pretrained_with_parallel(folder, micro_batch_size=2, **layout)
        if saved:
            model.save_pretrained_with_parallel(saved, save_with_merging=True)
        return [_report(model.fuse() if is_fused else model) for is_fused in fusings]
