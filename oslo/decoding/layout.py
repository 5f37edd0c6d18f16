"""What the native step is given: the structs of csrc/cpu/decode/model.h and step.h, field for field."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

EVERY_ROW = -1  # in place of an adapter's number


class NativeLowRank(NamedTuple):
    a: Tensor  # (rank, in_features)
    b: Tensor  # (out_features, rank)
    scale: float
    adapter: int  # it applies to the rows of a call that have this number


class NativeLinear(NamedTuple):
    weight: Tensor  # (out_features, in_features)
    bias: Tensor | None
    int8: object = None  # a native `Int8Matrix`, which is read in place of the weight
    updates: Sequence[NativeLowRank] = ()
    first_output: int = 0
    all_outputs: int = 0  # unless 0, the tensor ranks each compute some of so many, and gather them


class NativeNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_centered: bool
    adds_one: bool


class NativeRotary(NamedTuple):
    columns_for_pair: int  # 2 if the tables hold each angle twice
    angle_step: int  # the angle of pair i is in column i * angle_step
    is_interleaved: bool
    is_reversed: bool
    is_optional: bool  # a call without tables turns nothing


class NativeAttention(NamedTuple):
    inputs: Sequence[NativeLinear]  # side by side they give all the heads
    out: NativeLinear
    heads: int
    kv_heads: int
    head_dim: int
    # Among the heads of `inputs`: each query head's, and unless another branch stores them each key's and each value's.
    places: Sequence[int]
    gates: Sequence[int]  # likewise for each query head, if it has a gate
    scale: float
    clip: float = 0.0  # for none, as for the cap
    softcap: float = 0.0
    query_norm: NativeNorm | None = None
    key_norm: NativeNorm | None = None
    value_norm: NativeNorm | None = None
    inner_norm: NativeNorm | None = None
    norms_all_heads: bool = False
    norms_after_rotary: bool = False
    rotary: NativeRotary | None = None
    sinks: Tensor | None = None


class NativeLatentAttention(NamedTuple):
    inputs: Sequence[NativeLinear]  # side by side they give the queries or their latent, the latent, and the shared key
    query_norm: NativeNorm | None
    query_up: NativeLinear | None
    latent_norm: NativeNorm
    out: NativeLinear
    heads: int
    own_dim: int  # the features of a head's query and key that come from the latent
    shared_dim: int
    latent_dim: int
    value_dim: int
    scale: float
    rotary: NativeRotary | None
    sorts_pairs: bool


class NativeColumns(NamedTuple):
    """Some neighbouring outputs of a recurrence's layers."""

    source: int  # 0 for `inputs`, and otherwise one more than the place in `later`
    first: int
    size: int


class NativeSharedGroup(NamedTuple):
    """For a tensor rank that computes a part of its one group's features."""

    groups: int  # of all ranks
    group: int
    first_feature: int


class NativeRule(IntEnum):
    CONVOLUTION = 0
    DELTA_RULE = 1
    SELECTIVE_SCAN = 2


class NativeRecurrence(NamedTuple):
    rule: NativeRule
    input_scale: float
    inputs: Sequence[NativeLinear]
    later: Sequence[NativeLinear]  # in turn they read the last outputs of `inputs`
    scales: Tensor | None  # of the first outputs of `inputs`
    order: Sequence[NativeColumns]  # end to end they are the formula's sections
    sizes: Sequence[int]  # of the sections
    conv: Tensor  # (channels, taps)
    conv_bias: Tensor | None
    heads: int
    groups: int
    head_dim: int
    group_dim: int
    shared_group: NativeSharedGroup | None
    log_rate: Tensor | None
    bias: Tensor | None
    skip: Tensor | None
    most_beta: float
    lowest_log_decay: float  # unless 0, the delta rule's is this times sigmoid(rate * (a + bias))
    least_step: float  # of the scan's dt in a prompt
    most_step: float
    gate: int  # its place in `Gate`
    norm: NativeNorm | None
    norm_size: int
    gates_first: bool
    norm_groups: int  # unless 0, so many of the norm's groups are divided among the ranks
    norm_group: int  # the one of which this rank has a part
    out: NativeLinear


class NativeGating(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`."""

    is_interleaved: bool = False  # the gate's features and up's alternate. Otherwise the gate's come first
    limit: float = math.inf
    up_offset: float = 0.0
    sharpness: float = 0.0  # unless 0, the activation is gate * sigmoid(sharpness * gate)


class NativeMlp(NamedTuple):
    columns: Sequence[NativeLinear]
    down: NativeLinear
    activation: int
    gating: NativeGating | None
    inner_norm: NativeNorm | None = None
    takes_factor: bool = False  # it multiplies the activation by its block's part of the call's `factors`


class NativeRouter(NamedTuple):
    scores: NativeLinear
    logit_scale: float
    selection_bias: Tensor | None
    expert_scales: Tensor | None
    top_k: int
    is_sigmoid: bool
    normalizes: bool
    eps: float
    scale: float
    groups: int
    top_groups: int
    best_of_group: int
    first_expert: int  # of those that this rank holds


class NativeMixture(NamedTuple):
    router: NativeRouter
    experts: Sequence[NativeMlp]
    shared: NativeMlp | None = None
    shared_gate: NativeLinear | None = None
    to_latent: NativeLinear | None = None
    from_latent: NativeLinear | None = None
    sums_latents: bool = False  # over the tensor ranks, before `from_latent`


# binding.cpp tells them apart by their names.
NativeBody = NativeAttention | NativeLatentAttention | NativeRecurrence | NativeMlp | NativeMixture


class NativeExpertsBeside(NamedTuple):
    mixture: NativeMixture
    norm_of_body: NativeNorm
    router_norm: NativeNorm
    norm_before: NativeNorm
    norm_after: NativeNorm
    is_partial: bool


class NativeBranch(NamedTuple):
    """`stream = norm_of_sum(stream + multiplier * norm_after(body(norm_before(input))))`."""

    body: NativeBody
    norm_before: NativeNorm | None
    norm_after: NativeNorm | None
    norm_of_sum: NativeNorm | None
    multiplier: float
    is_partial: bool  # the body gives this rank's part of a sum over the tensor ranks
    is_parallel: bool  # its input is that of the branch before it, and not the stream as that one leaves it
    beside: NativeExpertsBeside | None


class NativeBlock(NamedTuple):
    branches: Sequence[NativeBranch]
    output_scale: Tensor | None


class NativeHead(NamedTuple):
    """`softcap * tanh(scale * layer(norm(x)) / softcap)`."""

    norm: NativeNorm | None
    layer: NativeLinear
    scale: float
    softcap: float
    first_token: int  # of those that this rank holds
    is_partial: bool  # other tensor ranks hold other tokens


class NativeKeys(NamedTuple):
    """One attention branch's cache. It serves for as many tokens as it has room for."""

    keys: Tensor  # (rows, kv_heads, capacity, width), or as in `Pages`
    values: Tensor
    dropped: int  # the tokens that a row has seen before the first in a cache that is not paged
    window: int  # the most keys that a query sees, or 0
    tables: int  # which of the call's it takes for RoPE
    pool: int  # which of a flat batch's tables of pages
    expansion: Tensor | None  # the matrix that expands latents to keys and values


class NativeStates(NamedTuple):
    """One recurrence's, as in `States`. A slot is a row, except in a flat batch."""

    inputs: Tensor
    recurrent: Tensor | None


class NativeContexts(NamedTuple):
    keys: Sequence[NativeKeys]
    states: Sequence[NativeStates]


class NativeFlatRows(NamedTuple):
    """As in `FlatTokens`, `Pages` and `StateSlots`."""

    chunks: Tensor
    positions: Tensor
    pages: Sequence[Tensor]  # by pool
    slots: Tensor | None = None
    snapshots: Tensor | None = None
    is_answer: Tensor | None = None


class NativeCall(NamedTuple):
    """A row is a token: the next of one sequence, or any of a flat batch."""

    x: Tensor  # (rows, 1, hidden_size), or for a flat batch (1, rows, hidden_size)
    tables: Sequence[tuple[Tensor, Tensor]]  # RoPE's cosines and sines: (rows or 1, steps, width), or (1, rows, width)
    adapters: Tensor | None  # (rows): the number of each row's own
    factors: Tensor | None  # (rows, blocks, width)
    wanted: Tensor | None  # the rows that the head computes, if not all
    is_autocast: bool
    flat: NativeFlatRows | None
    mask: Tensor | None  # (rows or 1, heads or 1, 1, tokens), bool or added to the scores
    first_masked: int  # the token of the mask's first column
    seen: int  # tokens in a sequence, with the new one and with padding
    step: int  # the row of the tables
