"""The arguments that say how to spread a model over ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

import torch
from transformers import PreTrainedModel

from oslo.distributed.mesh import Mesh
from oslo.families import anatomy_of, verified
from oslo.parallel.activations.offload import check_offloading
from oslo.parallel.activations.tiles import check_tiling
from oslo.parallel.data import fsdp_weights
from oslo.parallel.expert.split import check_experts
from oslo.parallel.pipeline.balance import check_stages
from oslo.parallel.pipeline.checks import check_code, check_stack
from oslo.parallel.pipeline.two_chunks_order import SCHEDULES, chunk_owners
from oslo.parallel.tensor.split import check_tensors
from oslo.quantization.config import check_shardable
from oslo.runtime.context_probe import check_context
from oslo.runtime.losses.tasks import task_of

_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size", "expert_parallel_size")


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class Layout:
    """The fields are arguments of `from_pretrained_with_parallel`, whose docstring describes them."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    micro_batch_size: int = 1
    resize_token_embeddings: int | None = None
    seed: int | None = None
    pipeline_split: Sequence[int] | None = None
    timeout: float = 600
    deployment: bool = False
    sequence_parallel: bool = False
    pipeline_schedule: str = "1f1b"
    fsdp: bool = False
    fsdp_shard_size: int | None = None
    fsdp_param_dtype: torch.dtype | None = None
    fsdp_cpu_offload: bool = False
    context_parallel_size: int = 1
    expert_parallel_size: int = 1
    offload_activations: bool = False
    mlp_tile_size: int | None = None
    split_latent_attention: bool = True

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> "Layout":
        """Removes the layout's arguments from `kwargs`."""
        return cls(**{field.name: kwargs.pop(field.name) for field in fields(cls) if field.name in kwargs})

    def __post_init__(self) -> None:
        for name in (*_SIZES, "micro_batch_size"):
            check_positive(name, getattr(self, name))
        for name in ("resize_token_embeddings", "mlp_tile_size"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.seed is not None and not isinstance(self.seed, int):
            raise ValueError(f"seed must be a whole number or None, not {self.seed!r}.")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.pipeline_schedule not in SCHEDULES:
            raise ValueError(f"pipeline_schedule must be one of {SCHEDULES}, not {self.pipeline_schedule!r}.")
        for name in ("sequence_parallel", "fsdp", "fsdp_cpu_offload", "offload_activations", "split_latent_attention"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        self._check_fsdp_options()
        if self.deployment:
            raise ValueError(
                "Workers load the weights themselves. Pass deployment=True to from_pretrained_with_parallel."
            )

    def _check_fsdp_options(self) -> None:
        if self.fsdp_shard_size is not None:
            check_positive("fsdp_shard_size", self.fsdp_shard_size)
        if self.fsdp_param_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"fsdp_param_dtype must be a dtype such as torch.bfloat16, not {self.fsdp_param_dtype!r}.")
        for name in ("fsdp_shard_size", "fsdp_param_dtype", "fsdp_cpu_offload"):
            if getattr(self, name) and not self.fsdp:
                raise ValueError(f"{name} is an option of FSDP2. Pass fsdp=True as well.")

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the tensor, pipeline, context and expert axes."""
        return tuple(getattr(self, name) for name in _SIZES)

    @property
    def fewest_ranks(self) -> int:
        """The number of processes must be a multiple of this."""
        return math.prod(self.sizes)

    @property
    def splits_tokens(self) -> bool:
        return self.sequence_parallel and self.tensor_parallel_size > 1

    @property
    def features(self) -> list[str]:
        """Those of `verified.FEATURES` that the layout uses."""
        is_used = {
            "tensor": self.tensor_parallel_size > 1,
            "sequence": self.splits_tokens,
            "pipeline": self.pipeline_parallel_size > 1,
            "context": self.context_parallel_size > 1,
            "expert": self.expert_parallel_size > 1,
        }
        return [feature for feature in is_used if is_used[feature]]

    def check_model(self, model: PreTrainedModel) -> None:
        """Raises if the model cannot have this layout. Takes the whole model, with or without weights."""
        anatomy = anatomy_of(model)
        config = model.config
        stages = self.pipeline_parallel_size
        if self.tensor_parallel_size > 1 or stages > 1 or self.expert_parallel_size > 1 or self.fsdp:
            check_shardable(model)
        if self.features and anatomy.family.refuse and (reason := anatomy.family.refuse(config)):
            raise ValueError(f"This {config.model_type} model cannot be sharded: {reason}.")
        if self.tensor_parallel_size > 1:
            check_tensors(anatomy, self.tensor_parallel_size, self.splits_tokens)
        chunks = len(chunk_owners(self.pipeline_schedule, stages)) if stages > 1 else 1
        if stages > 1 or self.pipeline_split is not None:
            check_stages(len(check_stack(anatomy)), stages, chunks, self.pipeline_split)
        if stages > 1:
            check_code(anatomy)
        if self.splits_tokens and (config.is_encoder_decoder or getattr(config, "add_cross_attention", False)):
            raise ValueError("sequence_parallel does not cover cross-attention. Leave it out.")
        if self.splits_tokens and anatomy.has_layerdrop:
            raise ValueError("sequence_parallel does not work with layerdrop. Leave one of them out.")
        if stages > 1 and task_of(model) is None:
            raise ValueError(
                f"{type(model).__name__} has a forward or a loss of its own, so oslo cannot tell how to add up its "
                "loss over micro-batches. Use tensor_parallel_size, or another head and a loss_fn."
            )
        if self.expert_parallel_size > 1:
            check_experts(anatomy, self.expert_parallel_size, self.tensor_parallel_size)
        if self.context_parallel_size > 1:
            check_context(anatomy)
        if self.offload_activations:
            check_offloading(anatomy.local_blocks)
        if self.mlp_tile_size:
            check_tiling(anatomy)
        if self.fsdp:
            fsdp_weights.check_parameters(model)
        if self.fsdp and anatomy.has_layerdrop:
            raise ValueError("With layerdrop, FSDP2's replicas would gather different blocks. Turn it off, or use DDP.")
        verified.require(config, self.features)

    def mesh(self) -> Mesh:
        """Joins the other processes. Call it on every rank."""
        mesh = Mesh.create(
            self.tensor_parallel_size,
            self.pipeline_parallel_size,
            timedelta(seconds=self.timeout),
            self.context_parallel_size,
            self.expert_parallel_size,
        )
        if mesh.data.size % (self.fsdp_shard_size or 1):
            raise ValueError(
                f"fsdp_shard_size={self.fsdp_shard_size} must divide the number of replicas, which is {mesh.data.size}."
            )
        return mesh
