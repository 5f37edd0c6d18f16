"""Hooks around the step of every torch optimizer, for those that update a model that is divided or balanced."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oslo.optim.slices import check_optimizer
from oslo.parallel.tensor import exposure
from oslo.runtime.state import ParallelModel

_IS_REPLACED = "_oslo_is_replaced"  # the attribute that marks a parameter whose slice has taken its place


class _Checked(NamedTuple):
    """What is known of an optimizer, for as long as it has these many parameters."""

    parameters: int
    models: weakref.WeakSet[ParallelModel]


_watched: weakref.WeakSet[ParallelModel] = weakref.WeakSet()
_checked: weakref.WeakKeyDictionary[Optimizer, _Checked] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def watch(model: ParallelModel) -> None:
    if model not in _watched:
        _watched.add(model)
        _checked.clear()
        _install_hooks()


def note_replaced(parameters: Iterable[nn.Parameter]) -> None:
    """An optimizer that was made before the model was sharded has these, and would never train their slices."""
    for parameter in parameters:
        vars(parameter)[_IS_REPLACED] = True


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _parameters_of(model: nn.Module) -> Iterator[nn.Parameter]:
    """Past the model's own `named_modules`, which would take an engine that is being built now for its own."""
    for child in model.children():
        yield from child.parameters()


def _models_of(optimizer: Optimizer) -> Iterable[ParallelModel]:
    """The watched models that the optimizer updates. Raises if it would do so wrongly."""
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if optimizer not in _checked or _checked[optimizer].parameters != count:
        updated = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        models = [model for model in _watched if not updated.isdisjoint(_parameters_of(model))]
        if any(_IS_REPLACED in vars(parameter) for parameter in updated):
            raise ValueError("This optimizer has the model's weights from before it was sharded. Make it afterwards.")
        for model in models:
            check_optimizer(optimizer, model)
        _checked[optimizer] = _Checked(count, weakref.WeakSet(models))
    return _checked[optimizer].models


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for model in _models_of(optimizer):
        placement = model._placed()
        if placement.router_biases is not None:
            placement.router_biases.check_counted()
        placement.took_step = True
        exposure.hide_tags()
        if placement.gradients is not None:
            placement.gradients.untag()  # or the optimizer's state would inherit the tags


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for model in _models_of(optimizer):
        exposure.restore_tags()
        placement = model._placed()
        if placement.gradients is not None:
            placement.gradients.tag()
        if placement.router_biases is not None:
            placement.router_biases.move(getattr(optimizer, "found_inf", None))  # a scaler's flag for a fused optimizer
