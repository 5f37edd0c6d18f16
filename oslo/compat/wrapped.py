"""Finds oslo's model inside the wrappers of other libraries."""

from typing import Any

from torch import nn


def model_in(wrapped: object) -> Any:
    """The model from oslo inside an engine or an adapter, or None."""
    parts = wrapped.modules() if isinstance(wrapped, nn.Module) else ()
    return next((part for part in parts if hasattr(type(part), "_placement")), None)
