"""The frozen policy that DPO and GRPO compare with: a second model, or the adapter as it was at the start."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oslo.checkpoint.origin import origin_of
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.random import seeded
from oslo.distributed.shard import records
from oslo.fusion.fuse import fused_classes
from oslo.parallel.data.choice import engine_of


def layout_of(model: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained_with_parallel` that give each rank the same parts as it has of this model."""
    placement = model._placement
    mesh = placement.mesh
    layout = {
        "tensor_parallel_size": mesh.tensor.size,
        "pipeline_parallel_size": mesh.pipeline.size,
        "context_parallel_size": mesh.context.size,
        "expert_parallel_size": mesh.expert.size,
        "sequence_parallel": placement.splits_tokens,
        "micro_batch_size": placement.micro_batch_size,
        "timeout": mesh.timeout.total_seconds(),
    }
    if placement.stage is not None:
        layout["pipeline_schedule"] = placement.stage.schedule
        layout["pipeline_split"] = [len(chunk) for chunk in placement.stage.chunks]
    if placement.units is not None:
        options = placement.units.options
        layout["fsdp"] = True
        layout["fsdp_shard_size"] = options.device_mesh.shape[-1] // mesh.context.size
        layout["fsdp_param_dtype"] = options.param_dtype
        layout["fsdp_cpu_offload"] = options.cpu_offload
    return layout


def fused_like(policy: Any, reference: Any) -> Any:
    if policy._fuses_head:
        return reference.fuse()
    classes = fused_classes(policy)
    return reference.fuse(classes) if classes else reference


@torch.no_grad()
def load_reference(policy: Any) -> Any:
    """Loads a parallel model's checkpoint again, as TRL does, but at the same layout. Call it on every rank.

    The weights that no checkpoint has, such as those of added tokens, are copied from the policy.
    """
    origin = origin_of(policy)
    options = {**layout_of(policy), "dtype": policy.dtype, "attn_implementation": policy.config._attn_implementation}
    with seeded(0, policy.mpu.device):  # loading seeds torch's generators
        if origin.source is None:
            reference = type(policy).from_config_with_parallel(policy.config, **options)
        else:
            options |= {**origin.hub, "variant": origin.variant, "ignore_mismatched_sizes": True}
            reference = type(policy).from_pretrained_with_parallel(origin.source, config=policy.config, **options)
    for name, parameter in policy.named_parameters():
        if origin.source is None or _whole_name(policy, name) in origin.new_weights:
            reference.get_parameter(name).copy_(parameter)
    return fused_like(policy, reference.requires_grad_(False).eval())


def _whole_name(model: nn.Module, name: str) -> str:
    path, _, attribute = name.rpartition(".")
    return records(model.get_submodule(path))[attribute].name


def weights_digest(model: Any) -> str:
    """A hash of all the ranks' weights, by which TRL finds cached log-probabilities. Call it on every rank."""
    engine = engine_of(model)
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        values = engine.stored_value(parameter.detach()).cpu().contiguous()
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return "".join(all_gather_objects(digest.hexdigest(), model.mpu.world))


class StartingAdapter:
    """Stands for the frozen copy of an adapter that TRL adds as `ref`, since a parallel model takes only one."""

    def __init__(self, adapted: Any) -> None:
        """Call it on every rank."""
        self._engine = engine_of(adapted)
        self._values: list[tuple[nn.Module, str, Tensor]] = []
        compute_dtype = layout_of(adapted.get_base_model()).get("fsdp_param_dtype")
        for path, module in adapted.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if adapted.active_adapter in f"{path}.{name}".split("."):
                    value = self._engine.gathered_value(parameter).to(adapted.mpu.device, compute_dtype, copy=True)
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
