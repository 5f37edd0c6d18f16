"""The frozen policy that DPO and GRPO compare with: a second model, or the adapter as it was at the start."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.distributed.collectives import all_gather_objects
from oslo.parallel.data.choice import engine_of
from oslo.runtime.state import ParallelModel


def layout_of(model: ParallelModel) -> dict[str, Any]:
    """The arguments of `from_pretrained_with_parallel` that give each rank the same parts as it has of this model."""
    placement = model._placed()
    mesh = placement.mesh
    layout: dict[str, Any] = {
        "tensor_parallel_size": mesh.tensor.size,
        "pipeline_parallel_size": mesh.pipeline.size,
        "context_parallel_size": mesh.context.size,
        "expert_parallel_size": mesh.expert.size,
        "sequence_parallel": placement.splits_tokens,
    }
    if placement.stage is not None:
        layout["pipeline_schedule"] = placement.stage.schedule
        layout["pipeline_split"] = [len(chunk) for chunk in placement.stage.chunks]
    return layout | engine_of(model).loading_arguments()


def frozen_copy(policy: PreTrainedModel) -> PreTrainedModel:
    """The policy as it is now, at the same layout. The checkpoint that TRL would load may have other weights."""
    reference = engine_of(policy).copy_model()
    vars(reference).pop("forward", None)  # an earlier trainer's, which would call the policy
    return reference.requires_grad_(False).eval()


def weights_digest(model: nn.Module) -> str:
    """A hash of all the ranks' weights, by which TRL finds cached log-probabilities. Call it on every rank."""
    engine = engine_of(model)
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        values = engine.stored_value(parameter.detach()).cpu().contiguous()
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return "".join(all_gather_objects(digest.hexdigest(), engine.mesh.world))


class StartingAdapter:
    """Stands for the frozen copy of an adapter that TRL adds as `ref`, since a parallel model takes only one."""

    def __init__(self, adapted: PeftModel) -> None:
        """Call it on every rank."""
        self._engine = engine_of(adapted)
        self._values: list[tuple[nn.Module, str, Tensor]] = []
        compute_dtype = self._engine.loading_arguments().get("fsdp_param_dtype")
        for path, module in adapted.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad or adapted.active_adapter in f"{path}.{name}".split("."):
                    value = self._engine.gathered_value(parameter).to(
                        self._engine.mesh.device, compute_dtype, copy=True
                    )
                    self._values.append((module, name, value))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """In the body the adapter's layers read the starting values. Their parameters and graphs are not touched."""
        # FSDP2 looks its parameters up by name in its first call, and must not find the starting values.
        with torch.no_grad():
            self._engine.before_call()
            self._engine.with_weights(lambda: None)
        for module, name, value in self._values:
            vars(module)[name] = value  # an instance attribute is found before a parameter of that name
        try:
            yield
        finally:
            for module, name, _ in self._values:
                del vars(module)[name]
