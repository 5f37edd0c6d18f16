"""What a sharded model refuses in a call. Every rank raises, before any of them computes."""

import torch

from oslo.call_context import Batch
from oslo.fusion.fuse import refuse_late_patch
from oslo.parallel.data.other_wrappers import check_composed
from oslo.parallel.tensor.divisible import check_still_divisible
from oslo.runtime import batch as batches
from oslo.runtime import images
from oslo.runtime.losses.tasks import Task, task_of
from oslo.runtime.state import ParallelModel, Placement


@torch.compiler.disable
def fault_in_modules(model: ParallelModel) -> Exception | None:
    """What has been done to this rank's modules since they were sharded, if it would change the results."""
    try:
        _check_modules(model, model._placed())
    except (ValueError, RuntimeError) as error:
        return error
    return None


def _check_modules(model: ParallelModel, placement: Placement) -> None:
    refuse_late_patch(model._replaced_classes)
    stage = placement.stage
    if stage is not None and task_of(model) is None:
        raise ValueError(
            f"{type(model).__name__}'s forward was patched after the model was sharded, so oslo cannot tell how to add "
            "up its loss over micro-batches. Remove the patch, and pass a loss_fn."
        )
    in_blocks = set(stage.blocks.modules()) if stage is not None and stage.schedule == "1f1b" else set()
    for path, module in model.named_modules():
        check_composed(module, placement.mesh, may_be_composed=stage is None or module in in_blocks)
        check_still_divisible(path, module)


def check_options(model: ParallelModel, batch: Batch, trains_stages: bool, returns_micro_batches: bool) -> None:
    """Raises if the call asks for something that the layout cannot give."""
    placement = model._placed()
    splits_tokens = placement.splits_tokens and model.training and torch.is_grad_enabled()
    unavailable = ["output_attentions"]
    if placement.stage or splits_tokens:
        unavailable.append("output_hidden_states")
    for name in unavailable:
        argument = batch.get(name)
        is_asked_for = getattr(model.config, name) if argument is None else argument is not False
        if is_asked_for:
            raise ValueError(f"{name} is not available at this layout: no rank has them all. Leave it out.")
    images.check(model, batch, splits_tokens)
    if trains_stages and batches.has_cache(batch):
        raise ValueError("With pipeline stages, a training call cannot take a cache. Leave it out.")
    if returns_micro_batches and placement.stage and placement.stage.schedule != "1f1b":
        raise ValueError(
            f"The {placement.stage.schedule} schedule runs forward and backward passes together, so it cannot "
            "return micro-batches. Train with oslo.forward_backward(model, **batch), or evaluate under no_grad()."
        )


def check_batch(model: ParallelModel, task: Task, batch: Batch, has_own_loss: bool) -> None:
    """Raises if the labels do not match the rows, or an index is out of range."""
    rows = len(batches.main_input(batch))
    for name in task.labels:
        if (labels := batch.get(name)) is not None and labels.shape[:1] != (rows,):
            raise ValueError(f"{name} has the shape {tuple(labels.shape)}, but the batch has {rows} rows.")
    task.infer_problem_type(batch, model.config)
    classes = {} if has_own_loss else task.classes(batch, model.config)
    batches.check_indices(batch, model._placed().vocab_size, classes)
