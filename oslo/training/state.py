"""Where a run stands."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from pydantic import ConfigDict

if TYPE_CHECKING:
    from peft import PeftModel

    from oslo.modeling.mixin import ParallelMixin

# A model from oslo, or its adapter, which passes on whatever it does not define.
TrainedModel: TypeAlias = "ParallelMixin | PeftModel"
History = dict[str, list[tuple[int, Any]]]  # what the monitors gave: for each name, its values by step


@dataclass
class TrainerState:
    """With the seed, the step also fixes the place in the data and every random stream."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    step: int = 0  # optimizer steps taken
    best_value: float | None = None
    best_checkpoint: str | None = None  # a folder's name in output_dir
    checkpoints: list[str] = field(default_factory=list)  # those that this run saved there and has kept
    evaluated_at: int | None = None
    history: History = field(default_factory=dict)


@dataclass(frozen=True)
class StepReport:
    """What the monitors are given. It is the same on every rank, but for the time and the rate."""

    step: int
    epoch: float
    loss: float  # the mean over the global batch's targets
    learning_rate: float
    grad_norm: float | None
    seconds: float
    tokens: int  # in the global batch, without padding
    devices: int
    peak_memory: int  # bytes, on the fullest rank, since the process began
    flops: float = 0.0  # that the global batch needs: see reporting/flops.py
