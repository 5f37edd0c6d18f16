"""What the parts of oslo tell each other during one call of a model, past transformers' own `forward`.

The state is per thread, so one thread may train while another generates. It is a `threading.local` because
`torch.compile` traces one, and cannot trace a `ContextVar`.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

# Takes transformers' `forward` and a batch, on the rank that has the model's head. With stages, it gets one micro-batch
# at a time, and each tensor in the output that it returns has an entry for each row.
Head = Callable[[Callable[..., Any], Mapping[str, Any]], Any]


class CallContext(threading.local):
    # The model whose ranks have already compared their prompt, so that each token's call need not compare again.
    generating_model: nn.Module | None = None

    # Requests to the next call of a model. That call clears them, so a model that it calls in turn does not see them.
    backward_follows: bool = False  # `forward_backward` is the caller
    embed: Callable[[Tensor], Tensor] | None = None  # turns each micro-batch's input_ids into inputs_embeds
    head: Head | None = None  # replaces the model's head and loss

    # With stages, a training call returns one ordinary output for the whole batch, in place of micro-batches.
    returns_whole_batch: bool = False

    # Calling this layer calls `diversion` in its place. The loss takes the head's input that way.
    diverted_layer: nn.Module | None = None
    diversion: Callable[[Tensor], Tensor] | None = None


current = CallContext()


@contextmanager
def using(**values: Any) -> Iterator[None]:
    """Sets fields of this thread's context for the length of the body."""
    before = {name: getattr(current, name) for name in values}
    for name, value in values.items():
        setattr(current, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(current, name, value)
