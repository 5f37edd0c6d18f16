"""What the native step is given: the structs of csrc/cpu/decode/model.h and step.h, field for field."""

from collections.abc import Sequence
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


class NativeAttention(NamedTuple):
    inputs: Sequence[NativeLinear]  # side by side they give all the heads, and then the gate if there is one
    out: NativeLinear
    heads: int
    kv_heads: int
    head_dim: int
    places: Sequence[int]  # of each query head, then each key head and value head, among the heads of `inputs`
    scale: float
    clip: float  # 0 for none, as for the cap and the window
    softcap: float
    query_norm: NativeNorm | None
    key_norm: NativeNorm | None
    inner_norm: NativeNorm | None
    norms_all_heads: bool
    norms_after_rotary: bool
    has_gate: bool
    rotary: NativeRotary | None
    sinks: Tensor | None
    window: int


class NativeMlp(NamedTuple):
    columns: Sequence[NativeLinear]  # side by side they give the gate's features if it is gated, and then up's
    down: NativeLinear
    activation: int
    is_gated: bool
    inner_norm: NativeNorm | None = None


class NativeRouter(NamedTuple):
    scores: NativeLinear
    selection_bias: Tensor | None
    top_k: int
    is_sigmoid: bool
    normalizes: bool
    scale: float
    first_expert: int  # of those that this rank holds


class NativeMixture(NamedTuple):
    router: NativeRouter
    experts: Sequence[NativeMlp]
    shared: NativeMlp | None
    shared_gate: NativeLinear | None


NativeBody = NativeAttention | NativeMlp | NativeMixture  # binding.cpp tells them apart by their names


class NativeBranch(NamedTuple):
    """`stream = norm_of_sum(stream + multiplier * norm_after(body(norm_before(input))))`. A block is a list of them."""

    body: NativeBody
    norm_before: NativeNorm | None
    norm_after: NativeNorm | None
    norm_of_sum: NativeNorm | None
    multiplier: float
    is_partial: bool  # the body gives this rank's part of a sum over the tensor ranks
    is_parallel: bool  # its input is that of the branch before it, and not the stream as that one leaves it


class NativeHead(NamedTuple):
    """`softcap * tanh(scale * layer(norm(x)) / softcap)`."""

    norm: NativeNorm | None
    layer: NativeLinear
    scale: float
    softcap: float
    first_token: int  # of those that this rank holds
    is_partial: bool  # other tensor ranks hold other tokens


class NativeContext(NamedTuple):
    """One attention branch's cache. It serves for as many tokens as it has room for."""

    keys: Tensor  # (rows, kv_heads, capacity, head_dim). A paged cache has one row, whose tokens are the slots
    values: Tensor
    dropped: int  # the tokens that a row has seen before the first in the cache
    window: int  # the most keys that a query sees, or 0
    tables: int  # which of the call's it takes for RoPE


class NativeCall(NamedTuple):
    x: Tensor  # (rows, 1, hidden_size)
    mask: Tensor | None  # (rows or 1, heads or 1, 1, tokens), bool or added to the scores
    first_masked: int  # the token of the mask's first column
    slots: Tensor | None  # for a paged cache, (rows, seen)
    adapters: Tensor | None  # (rows): the number of each row's own
    seen: int  # tokens in a row, with the new one and with padding
    tables: Sequence[tuple[Tensor, Tensor]]  # RoPE's cosines and sines, each (rows or 1, steps, width)
    step: int  # the row of those tables
