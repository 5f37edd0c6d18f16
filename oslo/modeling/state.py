"""What oslo remembers about a model."""

from dataclasses import dataclass

from oslo.distributed.mesh import Mesh
from oslo.pipeline.stage import Stage


@dataclass
class Placement:
    """Where a parallelized model stands."""

    mesh: Mesh
    stage: Stage | None  # None without pipeline stages
    micro_batch_size: int
    splits_tokens: bool
    tokens: int | None  # in the whole embedding
    is_generating: bool = False
    took_scaled_step: bool = False  # under torch's own GradScaler, since the last call

    @property
    def is_sharded(self) -> bool:
        return self.mesh.model.size > 1
