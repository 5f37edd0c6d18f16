"""For the modules that have yet to import `TrainConfig`."""

from oslo.training.config import TrainConfig as TrainOptions

__all__ = ["TrainOptions"]
