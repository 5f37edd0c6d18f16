"""What a run records. Monitors are called on rank 0 alone, and return figures by name."""

from typing import Any

import torch

from oslo.training import precision
from oslo.training.config import TrainConfig
from oslo.training.reporting.flops import nominal_rate
from oslo.training.state import StepReport


class BaseMonitor:
    """Turns a step or an evaluation into figures by name, for the logs. Subclass it with either method.

    Args:
        config: the run's, for a monitor that needs it.
    """

    def __init__(self, config: TrainConfig | None = None) -> None:
        self.config = config

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {}

    def after_evaluation(self, results: dict[str, Any]) -> dict[str, Any]:
        return {}


class StepTimeMonitor(BaseMonitor):
    """Records the seconds that each step takes."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"step_seconds": report.seconds}


class TGSMonitor(BaseMonitor):
    """Tokens per second on each device. Padding does not count."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"tokens_per_second_per_device": report.tokens / report.seconds / report.devices}


class MFUMonitor(BaseMonitor):
    """Model FLOPs utilization: the arithmetic that a step needs, as a share of the devices' peak in its time.

    The peak is the config's `device_tflops`, or else the maker's figure for a known GPU in 16 bits. Without one, it
    records nothing.
    """

    def after_step(self, report: StepReport) -> dict[str, Any]:
        rate = self._peak_rate()
        return {} if rate is None else {"mfu": report.flops / (report.seconds * report.devices * rate)}

    def _peak_rate(self) -> float | None:
        if self.config is not None and self.config.device_tflops:
            return self.config.device_tflops * 1e12
        if not torch.cuda.is_available() or (self.config is not None and precision.chosen(self.config) == "fp32"):
            return None
        return nominal_rate(torch.cuda.get_device_name())


class MemoryMonitor(BaseMonitor):
    """The fullest rank's peak: of tensors on a GPU, and of the whole process on a CPU."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"peak_memory_gb": report.peak_memory / 1e9}


class LossMonitor(BaseMonitor):
    """Records the loss, and the gradient norm before clipping."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"loss": report.loss} | ({} if report.grad_norm is None else {"grad_norm": report.grad_norm})


class LRMonitor(BaseMonitor):
    """Records the learning rate."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"learning_rate": report.learning_rate}


class EvalMonitor(BaseMonitor):
    """Records each metric of an evaluation, as `eval/NAME`."""

    def after_evaluation(self, results: dict[str, Any]) -> dict[str, Any]:
        return {f"eval/{name}": value for name, value in results.items()}


EVERY_MONITOR = (LossMonitor, EvalMonitor, LRMonitor, TGSMonitor, MFUMonitor, StepTimeMonitor, MemoryMonitor)
