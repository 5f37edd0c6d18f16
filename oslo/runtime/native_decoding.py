"""Where a call of a model, and `generate`'s loop, hand a token to the native step in oslo/decoding."""

from collections.abc import Callable
from functools import partial
from typing import Any

from oslo.call_context import current
from oslo.decoding.loop import generate_tokens
from oslo.decoding.model import ModelDecoder
from oslo.decoding.step import is_decoding_mode
from oslo.runtime.call import Call
from oslo.runtime.state import ParallelModel


def run_call(model: ParallelModel, forward: Callable[..., Any], batch: dict[str, Any]) -> Any:
    """`Call(...).run()`. One token goes past `Call` if that would have nothing to compare or to relay."""
    decoder = _decoder_of(model)
    if decoder is None or "loss_fn" in batch or not decoder.is_one_token(batch):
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
    if not is_decoding_mode() or current.head is not None or current.embed is not None or model._has_fsdp:
        return None
    return model._decoder


def _needs_no_exchange(model: ParallelModel) -> bool:
    return not model._is_sharded or (model._placed().stage is None and current.generating_model is model)
