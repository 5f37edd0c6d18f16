"""What loading needs of a source that has an adapter."""

from oslo.adapters.base import adapter_folder, base_and_arguments, checkpoint_behind, has_adapter

__all__ = ["adapter_folder", "base_and_arguments", "checkpoint_behind", "has_adapter"]
