"""A module whose frozen weight is held quantized, as two parameters in its place: `<name>_codes` and `<name>_scales`.

Both are bytes, so that no cast of the model touches them and FSDP2 gathers them together. Their first dimension runs
over this rank's output features, or over its experts. A stack counts as one matrix, with its experts' rows end to end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from oslo.compat.mixins import without_mixins
from oslo.compat.torch_private import LazyTensor, member_tables, substituted
from oslo.distributed.shard import Partition, Shard, records
from oslo.kernels.experts import WidensWeights
from oslo.quantization.formats import NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, dequantize
from oslo.quantization.scaled import ScaledFormat

CODES, SCALES, NESTED = "_codes", "_scales", "_nested"  # after the weight's name
_TABLE_SIZE = 256
_MOST_AT_ONCE = 1 << 26  # values of a stack that are widened, since that takes fp32 copies of them
_READ_ONLY = (
    "This weight is quantized, so it cannot be changed. Call model.dequantize() first, or merge_and_unload() on the "
    "result of oslo.get_peft_model."
)


@dataclass(frozen=True)
class WeightPacking:
    """Which part of which quantized matrix a rank computes with."""

    format: Format | ScaledFormat
    shard: Shard  # of the floating-point weight that it stands for
    is_transposed: bool  # whether that has its last two dimensions the other way round

    @property
    def is_stack(self) -> bool:
        return len(self.shard.shape) == 3

    @property
    def is_nested(self) -> bool:
        return isinstance(self.format, Format) and self.format.is_nested

    @cached_property
    def expert_rows(self) -> int:
        """The rows that belong to one index of the codes' first dimension."""
        return self.format.shape[0] // self.shard.shape[0] if self.is_stack else 1

    @cached_property
    def rows(self) -> list[range]:
        dim = int(self.is_transposed and not self.is_stack)
        held = self.shard.ranges_by_dim().get(dim, [range(self.shard.shape[dim])])
        return [range(span.start * self.expert_rows, span.stop * self.expert_rows) for span in held]

    @cached_property
    def columns(self) -> range:
        held = {} if self.is_stack else self.shard.ranges_by_dim()
        (columns,) = held.get(1 - self.is_transposed, [range(self.format.shape[1])])
        return columns

    @cached_property
    def stored_columns(self) -> range:
        """`columns`, and the rest of any block that a tensor rank's cut goes through."""
        return self.format.covering(self.columns)

    @cached_property
    def height(self) -> int:
        """The rows that have one row of scales between them: a block's, or fewer if a cut goes through a block."""
        edges = (
            [self.expert_rows] if self.is_stack else [edge for span in self.rows for edge in (span.start, span.stop)]
        )
        return math.gcd(self.format.height, *edges)

    def record(self, suffix: str) -> Shard:
        """Of the codes or the scales."""
        format, columns, shard = self.format, self.stored_columns, self.shard
        place, height = (0, 1) if suffix == CODES else (1, self.height)
        width, before, own = (format.row_bytes(size)[place] for size in (format.shape[1], columns.start, len(columns)))
        record = replace(shard, name=shard.name + suffix)
        if self.is_stack:
            return replace(record, shape=(shard.shape[0], self.expert_rows // height, width))
        partition = shard.tensor
        if partition.ranges is not None and partition.dim == self.is_transposed:
            spans = tuple(range(span.start // height, span.stop // height) for span in partition.ranges)
            partition = replace(partition, dim=0, ranges=spans)
        elif partition.ranges is not None:
            start = min(before, width - own)  # every rank has what belongs to the whole row
            partition = Partition(1, (range(start, start + own),))
        return replace(record, shape=(math.ceil(format.shape[0] / height), width), tensor=partition)

    def rows_in(self, record: Shard, suffix: str) -> list[range]:
        """The rows of the matrix that a rank stores the codes or the scales of. Under FSDP2 it computes with more."""
        unit = self.expert_rows if self.is_stack or suffix == CODES else self.height
        held = record.ranges_by_dim().get(0, [range(record.shape[0])])
        return [range(span.start * unit, span.stop * unit) for span in held]


class Quantized(WidensWeights):
    """The base of the mixins that `restore_weights` removes. The weight's own name gives its values, to be read only.

    Under double quantization there is also the buffer `<name>_nested`, with the fields of `Nested` as bytes.

    Attributes:
        weight_dtype: the one that the weights would have.
    """

    _packings: dict[str, WeightPacking]  # by the weight's name
    weight_dtype: torch.dtype

    @property
    def packings(self) -> dict[str, WeightPacking]:
        return self._packings

    def stored(self, name: str) -> tuple[nn.Parameter, ...]:
        return (getattr(self, name + CODES), getattr(self, name + SCALES)) if name in self._packings else ()

    def weight_names(self) -> set[str]:
        own = {name + suffix for name in self._packings for suffix in (CODES, SCALES)}
        return {name for name, _ in self.named_parameters()} - own | self._packings.keys()

    def part(self, name: str, codes: Tensor, scales: Tensor, rows: Sequence[range]) -> QuantizedPart:
        """Some rows as their format takes them, given their codes and scales, which are (rows, bytes)."""
        packing = self._packings[name]
        format = packing.format
        if isinstance(format, ScaledFormat):
            return QuantizedPart(codes, scales[:, None].expand(-1, packing.height, -1).flatten(0, 1))
        if not format.is_nested:
            return QuantizedPart(codes, scales.view(torch.float32))
        values = getattr(self, name + NESTED).view(torch.float32)
        nested = Nested(*values.tensor_split([_TABLE_SIZE, _TABLE_SIZE + 1]))
        numbers = torch.cat([torch.arange(span.start, span.stop, device=codes.device) for span in rows])
        return QuantizedPart(codes, nested.expand(scales, format.blocks_of(numbers, packing.stored_columns)))

    def matrix(self, name: str, codes: Tensor, scales: Tensor, rows: Sequence[range], dtype: torch.dtype) -> Tensor:
        """The values of those rows, in this rank's columns."""
        packing = self._packings[name]
        format, columns, stored = packing.format, packing.columns, packing.stored_columns
        if codes.is_meta:  # `oslo plan` does without the formats' libraries
            return codes.new_empty((len(codes), len(columns)), dtype=dtype)
        part = self.part(name, codes, scales, rows)
        if isinstance(format, Format):
            values = dequantize(part, format, len(stored), dtype)
        else:  # rounded as in a model that is widened while it loads
            rounding = dtype if self.weight_dtype.itemsize > 2 else self.weight_dtype
            values = format.widen(part, len(stored), rounding).to(dtype)
        return values if columns == stored else values.narrow(1, columns.start - stored.start, len(columns))

    def widened(self, name: str, stored: Sequence[Tensor], dtype: torch.dtype, experts: range | None = None) -> Tensor:
        packing = self._packings[name]
        codes, scales = (tensor.contiguous() for tensor in stored)
        if packing.is_stack:
            values = self._experts(name, codes, scales, dtype, experts or range(len(codes)))
        else:
            values = self.matrix(name, codes, scales, packing.rows, dtype)
        return values.mT if packing.is_transposed else values

    def _experts(self, name: str, codes: Tensor, scales: Tensor, dtype: torch.dtype, experts: range) -> Tensor:
        packing = self._packings[name]
        size, (own,) = packing.expert_rows, packing.rows
        step = math.ceil(_MOST_AT_ONCE / (size * len(packing.columns)))
        if len(experts) <= step or codes.is_meta:
            codes, scales = (tensor[experts.start : experts.stop].flatten(0, 1) for tensor in (codes, scales))
            rows = own[experts.start * size : experts.stop * size]
            return self.matrix(name, codes, scales, [rows], dtype).contiguous().unflatten(0, (-1, size))
        values = codes.new_empty((len(experts), size, len(packing.columns)), dtype=dtype)
        for start in range(0, len(experts), step):
            values[start : start + step] = self._experts(name, codes, scales, dtype, experts[start : start + step])
        return values

    def __getattr__(self, name: str) -> Any:
        """For code that reads a weight, as peft does. Its shape, dtype and device cost nothing."""
        value: Any = super().__getattr__(name)
        if value is None and name in self._packings:
            shape, device = self._packings[name].shard.local_shape, self.stored(name)[0].device
            value = _WidenedWeight.with_shape(shape, self.weight_dtype, device)
            value.owner = self, name
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._packings:
            super().__setattr__(name, value)
        elif not isinstance(value, _WidenedWeight):  # peft gives a layer its own weight back as it unwraps it
            raise ValueError(_READ_ONLY)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and `bfloat16`."""
        device = self.stored(next(iter(self._packings)))[0].device
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype, device=device)).dtype
        return super()._apply(fn, recurse)


class _WidenedWeight(LazyTensor):
    """A quantized weight, which has the module's present values whenever an operator reads it."""

    refusal_of_writes = _READ_ONLY
    owner: tuple[Quantized, str]

    def build(self) -> Tensor:
        module, name = self.owner
        return module.widened(name, module.stored(name), module.weight_dtype).contiguous()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise ValueError(_READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.build())


def quantized_modules(model: nn.Module) -> list[Quantized]:
    return [module for module in model.modules() if isinstance(module, Quantized)]


@contextmanager
def showing_stacks(model: nn.Module) -> Iterator[None]:
    """In the body, quantized stacks have parameters under their weights' names, by which peft finds its targets.

    Those are zeros that take no memory.
    """
    with ExitStack() as undo:
        for module in quantized_modules(model):
            for name in [name for name, packing in module.packings.items() if packing.is_stack]:
                like = getattr(module, name)
                zeros = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
                undo.enter_context(substituted(module, name, nn.Parameter(zeros, requires_grad=False)))
        yield


def weight_record(module: nn.Module, name: str = "weight") -> Shard:
    """The shard record of a weight, or of the one that a quantized module's bytes stand for."""
    if isinstance(module, Quantized) and name in module.packings:
        return module.packings[name].shard
    return records(module)[name]


def pack_weight(module: nn.Module, name: str, format: Format | ScaledFormat, is_transposed: bool) -> None:
    """Puts parameters on the meta device in the place of a weight, which may be a slice. A mixin has to follow."""
    packing = WeightPacking(format, records(module).pop(name).gathered, is_transposed)
    _, parameters, _ = member_tables(module)
    vars(module)["weight_dtype"] = parameters[name].dtype
    vars(module).setdefault("_packings", {})[name] = packing
    parameters[name] = None  # which keeps its place, for a stand-in or for its values
    for suffix in (CODES, SCALES):
        record = records(module)[name + suffix] = packing.record(suffix)
        outline = torch.empty(record.local_shape, dtype=torch.uint8, device="meta")
        module.register_parameter(name + suffix, nn.Parameter(outline, requires_grad=False))
    if isinstance(format, Format) and format.is_nested:
        groups = math.ceil(math.prod(format.shape) / format.block_size / NESTED_BLOCK_SIZE)
        nested = torch.empty(4 * (_TABLE_SIZE + 1 + groups), dtype=torch.uint8, device="meta")
        module.register_buffer(name + NESTED, nested, persistent=False)


def restore_weights(module: Quantized, values: dict[str, Tensor], requires_grad: bool = False) -> None:
    """Makes it an ordinary module again, with these values for all its quantized weights."""
    packings, held = module.packings, records(module)
    module.__class__ = without_mixins(type(module), Quantized)
    del vars(module)["_packings"], vars(module)["weight_dtype"]
    for name, packing in packings.items():
        held[name] = packing.shard
        del held[name + CODES], held[name + SCALES]
        for suffix in (CODES, SCALES, NESTED) if packing.is_nested else (CODES, SCALES):
            delattr(module, name + suffix)
        setattr(module, name, nn.Parameter(values[name], requires_grad))
