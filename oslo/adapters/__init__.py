"""peft's adapters on a sharded or fused model."""

from oslo.adapters.attach import get_peft_model, load_peft_model

__all__ = ["get_peft_model", "load_peft_model"]
