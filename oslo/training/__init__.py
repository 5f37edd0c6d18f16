"""A trainer for sharded models, with its config, data, optimizers, monitors and evaluators."""

import importlib
from typing import Any

_NAMES = {
    "adalomo": ["AdaLomo"],
    "callbacks": ["Callback"],
    "config": ["TrainConfig"],
    "dataset": ["DatasetForTraining"],
    "evaluators": ["Evaluator", "EvaluatorForClassification", "EvaluatorForGeneration", "EvaluatorForPerplexity"],
    "gradio_page": ["GradioProvider"],
    "loader": ["ParallelDataLoader"],
    "lomo": ["Lomo"],
    "loops": [
        "AnnealingScheduler",
        "CycledDataLoader",
        "all_gather_tensors",
        "all_reduce_mean",
        "all_reduce_sum",
        "is_rank_0",
        "to_device",
    ],
    "loss": ["GPTLMLoss"],
    "metrics": ["AccuracyMetric", "BaseMetric", "DecodeMetric", "LossMetric", "PPLMetric"],
    "monitors": [
        "BaseMonitor",
        "EvalMonitor",
        "LRMonitor",
        "LossMonitor",
        "MemoryMonitor",
        "StepTimeMonitor",
        "TGSMonitor",
    ],
    "presets": ["PRESETS", "ModelInfo", "PeftType", "TrainLimit"],
    "provider": ["BaseProvider"],
    "trainer": ["Trainer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a config is checked before torch has loaded."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
