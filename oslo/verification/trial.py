"""The ranks' side of `oslo check`: loads a tiny checkpoint at a layout, and reports what it computes."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

import oslo
from oslo.families import anatomy_of, verified
from oslo.kernels import native
from oslo.modeling.mixin import drop_in
from oslo.modeling.trial import Outcome, observe


@dataclass
class Report:
    outcome: Outcome
    held: int  # of the blocks' parameters
    kinds: set[str]  # the classes of the modules in its blocks
    kernels: set[str]  # the native ones that ran


def block_parameters(model: PreTrainedModel) -> int:
    """How many this rank holds."""
    return sum(p.numel() for p in {p for block in anatomy_of(model).local_blocks for p in block.parameters()})


def _report(model: PreTrainedModel) -> Report:
    native.launched.clear()
    outcome = observe(model, model.mpu.device)
    modules = (module for block in anatomy_of(model).local_blocks for module in block.modules())
    kinds = {cls.__name__ for module in modules for cls in type(module).__mro__}
    return Report(outcome, block_parameters(model), kinds, set(native.launched))


def on_rank(
    cls: Any, folder: Path, layout: dict[str, Any], fusings: tuple[bool, ...], saved: Path | None, families: list[Any]
) -> list[Report]:
    """A report for each of `fusings`."""
    transformers.logging.set_verbosity_error()
    for family in families:
        oslo.register_family(family)
    with verified.checking(), warnings.catch_warnings(action="ignore"):
        model = drop_in(cls).from_pretrained_with_parallel(folder, micro_batch_size=2, **layout)
        if saved:
            model.save_pretrained_with_parallel(saved, save_with_merging=True)
        return [_report(model.fuse() if is_fused else model) for is_fused in fusings]
