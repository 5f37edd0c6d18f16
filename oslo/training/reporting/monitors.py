"""What a run records. Monitors are called on rank 0 alone, and return figures by name."""

from typing import Any

from oslo.training.state import StepReport


class BaseMonitor:
    def __init__(self, config: Any = None) -> None:
        self.config = config

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {}

    def after_evaluation(self, results: dict[str, Any]) -> dict[str, Any]:
        return {}


class StepTimeMonitor(BaseMonitor):
    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"step_seconds": report.seconds}


class TGSMonitor(BaseMonitor):
    """Tokens per second on each device. Padding does not count."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"tokens_per_second_per_device": report.tokens / report.seconds / report.devices}


class MemoryMonitor(BaseMonitor):
    """The fullest rank's peak: of tensors on a GPU, and of the whole process on a CPU."""

    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"peak_memory_gb": report.peak_memory / 1e9}


class LossMonitor(BaseMonitor):
    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"loss": report.loss} | ({} if report.grad_norm is None else {"grad_norm": report.grad_norm})


class LRMonitor(BaseMonitor):
    def after_step(self, report: StepReport) -> dict[str, Any]:
        return {"learning_rate": report.learning_rate}


class EvalMonitor(BaseMonitor):
    def after_evaluation(self, results: dict[str, Any]) -> dict[str, Any]:
        return {f"eval/{name}": value for name, value in results.items()}


EVERY_MONITOR = (LossMonitor, EvalMonitor, LRMonitor, TGSMonitor, StepTimeMonitor, MemoryMonitor)
