"""A trainer for sharded models, with its config, data, optimizers, monitors and evaluators."""

import importlib
from typing import Any

_NAMES = {
    "callbacks": ["Callback"],
    "config": ["TrainConfig"],
    "data.dataset": ["DatasetForTraining"],
    "data.image_dataset": ["DatasetWithImages"],
    "reporting.evaluators": [
        *("Evaluator", "EvaluatorForClassification", "EvaluatorForGeneration", "EvaluatorForPerplexity"),
        *("AccuracyMetric", "BaseMetric", "DecodeMetric", "LossMetric", "PPLMetric"),
    ],
    "data.loader": ["ParallelDataLoader"],
    "loops": [
        "AnnealingScheduler",
        "CycledDataLoader",
        "all_gather_tensors",
        "all_reduce_mean",
        "all_reduce_sum",
        "is_rank_0",
    ],
    "loss": ["GPTLMLoss"],
    "reporting.monitors": [
        "BaseMonitor",
        "EvalMonitor",
        "LRMonitor",
        "LossMonitor",
        "MFUMonitor",
        "MemoryMonitor",
        "StepTimeMonitor",
        "TGSMonitor",
    ],
    "presets": ["PRESETS", "ModelInfo", "PeftType", "TrainLimit"],
    "reporting.provider": ["BaseProvider", "GradioProvider"],
    "trainer": ["Trainer"],
}
_MODULES = {name: f"{__name__}.{module}" for module, names in _NAMES.items() for name in names}
_MODULES.update(AdaLomo="oslo.optim.lomo", Lomo="oslo.optim.lomo", Muon="oslo.optim.muon", to_device="oslo.nested")
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a config is checked before torch has loaded."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
