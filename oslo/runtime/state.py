"""What oslo remembers about a model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from oslo.distributed.mesh import Mesh
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.tensor.guard import SliceGuard


@dataclass
class Placement:
    """Where a parallelized model stands."""

    mesh: Mesh
    stage: Stage | None  # None without pipeline stages
    micro_batch_size: int
    splits_tokens: bool
    tokens: int | None  # in the whole embedding
    guard: SliceGuard | None = None  # for tensor ranks without stages
    fusing_refusal: str | None = None  # if the config failed its check when fused at this layout
    took_scaled_step: bool = False  # under torch's own GradScaler, since the last call

    @property
    def is_sharded(self) -> bool:
        return self.mesh.model.size > 1


def model_in(wrapped: Any) -> Any:
    """The model from oslo inside an engine or an adapter, or None."""
    parts = wrapped.modules() if isinstance(wrapped, nn.Module) else ()
    return next((part for part in parts if hasattr(type(part), "_placement")), None)
