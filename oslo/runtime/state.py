"""What oslo remembers about a model from one call to the next."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from oslo.call_context import current
from oslo.decoding.model import ModelDecoder
from oslo.distributed.mesh import Mesh
from oslo.mixers.rows import Following
from oslo.parallel.balancing import RouterBiases
from oslo.parallel.data.averaging import AfterBackward
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.fsdp_units import Units
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.tensor.exposure import SliceGuard
from oslo.runtime.gradients import Gradients
from oslo.runtime.mask_probe import MaskVerdict

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Model
else:
    _Model = object  # a mixin comes before the model's own class


@dataclass
class Placement:
    """Where a parallelized model stands. The model keeps it as `_placement`."""

    mesh: Mesh
    stage: Stage | None  # None without pipeline stages
    micro_batch_size: int
    splits_tokens: bool  # sequence parallelism
    vocab_size: int | None  # rows of the whole embedding
    guard: SliceGuard | None = None  # for tensor ranks without stages
    units: Units | None = None  # FSDP2's hooks, under fsdp=True
    fusing_refusal: str | None = None  # if the config failed its check when fused at this layout
    is_on_host: bool = False  # the weights were loaded to the host, for ZeRO 3 to partition one at a time
    gradients: Gradients | None = None  # if ranks divide the weights
    router_biases: RouterBiases | None = None  # with a router_bias_rate
    took_step: bool | None = None  # whether an optimizer has, since the last call. None until one does
    after_backward: AfterBackward = field(default_factory=AfterBackward)

    @property
    def is_sharded(self) -> bool:
        """Whether the model has tensor, context or expert ranks, or stages. FSDP2 or ZeRO alone does not count."""
        return self.mesh.replica.size > 1 or self.mesh.expert.size > 1


class ParallelModel(_Model):
    """A transformers model with oslo's state. The names are private only so that none can clash with a model's own."""

    _placement: Placement | None = None
    _fuses_head = False
    _following: Following | None = None  # of all its blocks, on any stage
    _decoder: ModelDecoder | None = None  # see oslo/decoding
    _mask_verdict: MaskVerdict | None = None  # see runtime/masks.py
    _replaced_classes: frozenset[type] = frozenset()  # whose code the fused modules do not run

    def _placed(self) -> Placement:
        if self._placement is None:
            raise ValueError("This model is not parallel. Use from_pretrained_with_parallel or oslo.parallelize.")
        return self._placement

    @property
    def _is_sharded(self) -> bool:
        return self._placement is not None and self._placement.is_sharded

    @property
    def _calling_engine(self) -> Engine | None:
        """The engine that is calling this model now, if it has said so."""
        engine = current.engine
        return engine if engine is not None and engine.model is self else None

    @property
    def _has_fsdp(self) -> bool:
        return self._placement is not None and self._placement.units is not None

    @property
    def mpu(self) -> Mesh | None:
        """Megatron's "model-parallel unit": this rank's groups and its place in each. None if not parallelized."""
        return self._placement.mesh if self._placement else None
