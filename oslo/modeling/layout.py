"""The arguments that say how to spread a model over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from transformers import PreTrainedConfig

from oslo.distributed.mesh import Mesh
from oslo.families import family_of
from oslo.pipeline.balance import check_stages
from oslo.pipeline.plan import SCHEDULES, chunk_owners
from oslo.tensor.split import check_tensor_size


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class Layout:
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

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> "Layout":
        """Removes the layout's arguments from `kwargs`."""
        return cls(**{field.name: kwargs.pop(field.name) for field in fields(cls) if field.name in kwargs})

    def __post_init__(self) -> None:
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "micro_batch_size"):
            check_positive(name, getattr(self, name))
        if self.resize_token_embeddings is not None:
            check_positive("resize_token_embeddings", self.resize_token_embeddings)
        if self.seed is not None and not isinstance(self.seed, int):
            raise ValueError(f"seed must be a whole number or None, not {self.seed!r}.")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.pipeline_schedule not in SCHEDULES:
            raise ValueError(f"pipeline_schedule must be one of {SCHEDULES}, not {self.pipeline_schedule!r}.")
        if not isinstance(self.sequence_parallel, bool):
            raise ValueError(f"sequence_parallel must be True or False, not {self.sequence_parallel!r}.")
        if self.deployment:
            raise NotImplementedError("This version of oslo has no deployment=True. Start the ranks with torchrun.")

    @property
    def splits_tokens(self) -> bool:
        return self.sequence_parallel and self.tensor_parallel_size > 1

    def check_model(self, config: PreTrainedConfig) -> None:
        family_of(config)
        check_tensor_size(config, self.tensor_parallel_size)
        stages = self.pipeline_parallel_size
        chunks = len(chunk_owners(self.pipeline_schedule, stages)) if stages > 1 else 1
        check_stages(config.num_hidden_layers, stages, chunks, self.pipeline_split)
        if getattr(config, "quantization_config", None):
            raise ValueError("oslo cannot shard a quantized model. Load an unquantized checkpoint.")
        if self.pipeline_parallel_size > 1 and getattr(config, "add_cross_attention", False):
            raise ValueError("Pipeline stages do not carry cross-attention. Use tensor_parallel_size instead.")
        if self.splits_tokens and getattr(config, "add_cross_attention", False):
            raise ValueError("sequence_parallel does not cover cross-attention. Leave it out.")

    def mesh(self) -> Mesh:
        return Mesh.create(self.tensor_parallel_size, self.pipeline_parallel_size, timedelta(seconds=self.timeout))
