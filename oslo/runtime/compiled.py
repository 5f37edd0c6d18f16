"""A decoding step under `torch.compile`, as one graph that a GPU can replay.

With a static cache, `generate` compiles the model's call. The checks in call.py run on the host and would break that
graph, so such a step has none. `generate` compares the ranks' prompts before it, and their tokens after it.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache

from oslo.call_context import Batch
from oslo.runtime.state import Placement


def is_static_decoding(placement: Placement | None, kwargs: Batch) -> bool:
    """Whether the call computes logits over a static cache, with no stages to wait for and no weights to gather."""
    has_loss = kwargs.get("labels") is not None or "loss_fn" in kwargs or "output_logits" in kwargs
    if torch.is_grad_enabled() or has_loss or kwargs.get("output_attentions"):
        return False
    if placement is not None and (placement.stage is not None or placement.units is not None):
        return False
    return any(isinstance(value, Cache) and value.is_compileable for value in kwargs.values())


def decode_step(placement: Placement | None, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Batch) -> Any:
    """Runs transformers' own `forward`. Tensor ranks' all-reduces become a part of the graph."""
    if placement is None or placement.guard is None:
        return forward(*args, **kwargs)
    with placement.guard.checked_call(is_known_code=True):
        return forward(*args, **kwargs)
