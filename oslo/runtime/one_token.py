"""The ways past call.py for one new token: the native step in oslo/decoding, and a graph that a GPU can replay.

With a static cache, `generate` compiles the model's call. The checks in call.py run on the host and would break that
graph, so such a step has none. `generate` compares the ranks' prompts before it, and their tokens after it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Cache

from oslo.call_context import Batch, current
from oslo.decoding.loop import generate_tokens
from oslo.decoding.model import ModelDecoder
from oslo.decoding.step import is_decoding_mode
from oslo.runtime.call import Call
from oslo.runtime.state import ParallelModel, Placement


def run_call(model: ParallelModel, forward: Callable[..., Any], batch: dict[str, Any]) -> Any:
    """`Call(...).run()`. New tokens go past `Call` if that would have nothing to compare or to relay."""
    decoder = _decoder_of(model)
    if decoder is None or "loss_fn" in batch or not decoder.is_for_step(batch):
        return Call(model, forward, batch).run()
    if _needs_no_exchange(model):
        output = decoder.try_forward(model, batch)
        return Call(model, forward, batch).run() if output is None else output
    return Call(model, partial(decoded_or, model, forward), batch).run()


def decoded_or(model: ParallelModel, forward: Callable[..., Any], /, **batch: Any) -> Any:
    """`forward(**batch)`, which is transformers' own, or the same result from the native step."""
    decoder = _decoder_of(model)
    output = None if decoder is None else decoder.try_forward(model, batch)
    return forward(**batch) if output is None else output


def token_loop(model: ParallelModel, stock: Callable[..., Any]) -> Callable[..., Any]:
    """What `generate` runs for greedy decoding and sampling. `stock` is transformers' loop."""
    decoder = _decoder_of(model)
    if decoder is None or not _needs_no_exchange(model):
        return stock
    mesh = model.mpu
    if mesh is not None and mesh.replica.size > mesh.tensor.size:  # only tensor ranks agree on the loop
        return stock
    return partial(generate_tokens, model, decoder, stock)


def _decoder_of(model: ParallelModel) -> ModelDecoder | None:
    """None also in a call that has a graph, or a head or an embedding of its own, or weights to gather."""
    if not is_decoding_mode() or current.head is not None or current.embed is not None:
        return None
    units = None if model._placement is None else model._placement.units
    return model._decoder if units is None or units.is_gathered else None


def _needs_no_exchange(model: ParallelModel) -> bool:
    return not model._is_sharded or (model._placed().stage is None and current.generating_model is model)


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
