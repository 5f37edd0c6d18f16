"""What the parts of oslo tell each other during one call of a model, past transformers' own `forward`.

The state is per thread, so one thread may train while another generates. It is a `threading.local` because
`torch.compile` traces one, and cannot trace a `ContextVar`.
"""

import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Size, Tensor, UntypedStorage, nn

if TYPE_CHECKING:
    from oslo.kernels.permutation import Routes
    from oslo.mixers.rows import Rows
    from oslo.parallel.balancing import PassLoads
    from oslo.parallel.data.engine import Engine
    from oslo.parallel.pipeline.stubs import Boundary
    from oslo.parallel.tensor.region import Region
    from oslo.runtime.losses.router_loss import ReplicaShare
    from oslo.workers.shared_group import SharedGroup

# The keyword arguments of one call of a model. It is no TypedDict, since each model adds keywords of its own.
Batch = Mapping[str, Any]
# Takes transformers' `forward` and a batch, on the rank that has the model's head. With stages, it gets one micro-batch
# at a time, and each tensor in the output that it returns has an entry for each row.
Head = Callable[[Callable[..., Any], Batch], Any]
WeightCasts = dict[Hashable, tuple[UntypedStorage, int, Tensor]]  # see kernels/weight_casts.py


@dataclass
class RegionCall:
    """One pass through a tensor-parallel `Region`, from the start of its branch to its row-parallel layer."""

    region: "weakref.ref[Region]"
    needs_own_rng: bool  # the branch may have dropout, and this rank's random stream has not yet been started
    shared_rng: list[Tensor] | None = None  # the generators' states to go back to at the end
    last_input: tuple[Tensor, Tensor] | None = None  # what a column-parallel layer got, and that tensor once entered
    is_past_entry: bool = False  # an adapter has applied f, and now calls the layer that it wraps
    lora_output: Tensor | None = None  # an adapter's partial sum, which joins the row-parallel layer's


@dataclass
class StageCall:
    """One pass of a model's `forward` on a pipeline stage: what its stubs do with the hidden states."""

    boundary: "Boundary | None"  # of that model's stubs
    # Both also get the index of the block on the other side.
    enter: Callable[[Tensor, int], Tensor]  # given a placeholder, returns that block's output
    leave: Callable[[Tensor, int], object]  # given that block's input
    computed: Container[int] = ()  # the blocks that it runs
    crossed: set[int] = field(default_factory=set)  # each edge that has been passed, by the block that follows it
    last_stub: int = -1  # the block whose stub was called last
    elements: int = 0  # of the hidden states that a block's stub last got
    span: range = range(0)  # the blocks that all the stages run between them. `generate` runs an encoder's alone
    # What else than hidden states has come from the chunk before, or is about to go to the next, by argument.
    shared: dict[str, Any] = field(default_factory=dict)

    def cross_out(self, hidden: Tensor, block: int) -> None:
        """Sends the hidden states, and what is in `shared`, to the chunk that starts with the block."""
        self.leave(hidden, block)
        self.crossed.add(block)
        self.shared = {}

    def cross_in(self, placeholder: Tensor, block: int) -> Tensor:
        """Receives them for the chunk that starts with the block."""
        self.crossed.add(block)
        return self.enter(placeholder, block - 1)


class CallContext(threading.local):
    is_in_generate: bool = False  # of any model, sharded or not
    # The model whose ranks have already compared their prompt, so that each token's call need not compare again.
    generating_model: nn.Module | None = None
    checks_after_generating: list[Callable[[], None]] | None = None  # what would cost a wait for each token

    # The `SharedGroup`s whose answer this thread waits for. A streamer's callback, which it runs, cannot call them.
    awaited_groups: "tuple[SharedGroup, ...]" = ()

    # The data-parallel engine that is calling its model now, if it has said so.
    engine: "Engine | None" = None

    # Requests to the next call of a model. That call clears them, so a model that it calls in turn does not see them.
    backward_follows: bool = False  # `forward_backward` is the caller
    embed: Callable[[Tensor], Tensor] | None = None  # turns each micro-batch's input_ids into inputs_embeds
    head: Head | None = None  # replaces the model's head and loss

    stage_call: StageCall | None = None

    # With stages, a training call returns one ordinary output for the whole batch, in place of micro-batches.
    returns_whole_batch: bool = False

    # In a trainer's step with replicas: the `ReplicaShare` by which the routers' loss is that of the global batch.
    replica_share: "ReplicaShare | None" = None

    # In a training pass with a router_bias_rate: how many tokens have chosen each expert.
    expert_loads: "PassLoads | None" = None

    # The 16-bit copies of weights that micro-batches share under autocast.
    weight_casts: WeightCasts | None = None

    # Calling this layer calls `diversion` in its place. The loss takes the head's input that way.
    diverted_layer: nn.Module | None = None
    diversion: Callable[[Tensor], Tensor] | None = None

    # A head that tensor ranks divide gives only this rank's logits.
    divides_logits: bool = False

    # Of the whole batch, while a micro-batch or a part of its rows runs. See parallel/whole_batch_rope.py.
    largest_position: Tensor | None = None
    first_row: int = 0  # of a micro-batch, in the whole batch

    # Where this forward pass's documents start, and how context ranks divide its tokens.
    rows: "Rows | None" = None

    # Sequence parallelism: the (batch, length) of the tokens of which this rank holds a part. None if it has them all.
    split_tokens_between_blocks: Size | None = None

    # The fields below last for one block's `forward` at most, and are set inside it. Gradient checkpointing runs that
    # `forward` again after the model's call has ended, on a GPU on another thread, and so sets them again.

    rows_in_block: "Rows | None" = None
    sorted_rows: "tuple[Tensor, Routes] | None" = None  # that an expert rank gives its stack, one for each pair
    split_tokens_in_block: Size | None = None
    shared_seed_in_block: int = 0  # for what the tensor ranks must draw alike while their tokens are split

    def __init__(self) -> None:
        # The regions that have begun and not ended, by `Region.name`.
        self.region_calls: dict[str, RegionCall] = {}
        vars(self).update(_DEFAULTS)


# torch.compile in torch 2.11 reads the class's attribute in place of the thread's, so the class must keep none.
_DEFAULTS = {name: getattr(CallContext, name) for name in CallContext.__annotations__}
for _name in _DEFAULTS:
    delattr(CallContext, _name)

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
