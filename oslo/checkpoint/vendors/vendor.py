"""Describes a vendor's checkpoint format, and reads it as if it held the tensors of transformers' own model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from oslo.checkpoint.reader import Reader
from oslo.compat.slices import SliceIndex, StoredTensor, slices_in

_BUFFERS = re.compile(r"\.(inv_freq|causal_mask)$")
ConfigFields = dict[str, Any]

_SAME_EVERYWHERE = ("dtype", "torch_dtype", "initializer_range", "use_cache")


@dataclass(frozen=True)
class PackedQkv:
    """One layer that holds, for each of `groups` in turn, its query rows, its key rows and its value rows."""

    layer: str
    groups: int
    query_rows: int  # of one group
    key_rows: int

    @property
    def total_rows(self) -> int:
        return self.groups * (self.query_rows + 2 * self.key_rows)

    def spans(self) -> dict[str, list[range]]:
        """The packed rows of each of transformers' layers."""
        starts = range(0, self.total_rows, self.total_rows // self.groups)
        keys, values, end = (self.query_rows + count * self.key_rows for count in range(3))
        edges = {"q_proj": (0, keys), "k_proj": (keys, values), "v_proj": (values, end)}
        return {name: [range(start + low, start + high) for start in starts] for name, (low, high) in edges.items()}


@dataclass(frozen=True)
class Translation:
    renamed: dict[str, str] = field(default_factory=dict)  # regular expressions and replacements, applied in order
    qkv: PackedQkv | None = None


@dataclass(frozen=True)
class _Source:
    name: str
    spans: list[range] | None = None  # of rows; None for the whole tensor


def translate(reader: Reader, weights: Translation) -> Reader:
    """A tensor that `weights` does not mention keeps its name, so that loading reports it if it is not used."""
    sources = {}
    qkv = weights.qkv
    for stored, shape in reader.shapes.items():
        if _BUFFERS.search(stored):
            continue
        name = stored
        for pattern, replacement in weights.renamed.items():
            name = re.sub(pattern, replacement, name)
        if qkv is None or not name.endswith((f".{qkv.layer}.weight", f".{qkv.layer}.bias")):
            sources[name] = _Source(stored)
            continue
        if shape[:1] != (qkv.total_rows,):
            raise ValueError(
                f"{stored} has the shape {shape}, but the heads in config.json need {qkv.total_rows} rows."
            )
        for layer, spans in qkv.spans().items():
            sources[name.replace(qkv.layer, layer)] = _Source(stored, spans)
    unchanged = sources == {name: _Source(name) for name in reader.shapes}
    return reader if unchanged else _TranslatedReader(reader, sources)


class _TranslatedReader(Reader):
    def __init__(self, reader: Reader, sources: dict[str, _Source]) -> None:
        super().__init__([])
        self._reader = reader
        self._sources = sources
        self.files = reader.files
        for name, source in sources.items():
            shape = reader.shapes[source.name]
            self.dtypes[name] = reader.dtypes[source.name]
            self.shapes[name] = shape if source.spans is None else (sum(map(len, source.spans)), *shape[1:])

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        source = self._sources[name]
        with self._reader.open(source.name) as stored:
            yield stored if source.spans is None else _Rows(stored, source.spans)


class _Rows:
    """Some spans of a stored tensor's rows, end to end. Slicing it reads only the rows asked for."""

    def __init__(self, stored: StoredTensor, spans: list[range]) -> None:
        self._stored = stored
        self._spans = spans

    def __getitem__(self, index: SliceIndex) -> Tensor:
        rows, *others = slices_in(index) or (slice(None),)
        first, last, step = rows.indices(sum(map(len, self._spans)))
        pieces = []
        offset = 0
        for span in self._spans:
            if wanted := span[max(first - offset, 0) : max(last - offset, 0)]:
                pieces.append(self._stored[(slice(wanted.start, wanted.stop), *others)])
            offset += len(span)
        return torch.cat(pieces)[::step] if pieces else self._stored[(slice(0, 1), *others)][:0]


@dataclass(frozen=True)
class Vendor:
    """`config` and `weights` are given the fields of config.json, on top of `defaults`."""

    model_type: str
    architectures: tuple[str, ...]  # other classes reuse the model type, with more layers or another head
    defaults: ConfigFields  # what the vendor's config class assumes for a field that is left out
    config: Callable[[ConfigFields], PreTrainedConfig]
    weights: Callable[[ConfigFields], Translation]

    def native_config(self, stored: ConfigFields) -> PreTrainedConfig:
        fields = self.defaults | stored
        if fields.get("quantization_config"):
            raise refusal(fields, "quantization_config", QUANTIZED)
        if not set(fields.get("architectures") or ()) <= set(self.architectures):
            raise refusal(fields, "architectures", f"only {' or '.join(self.architectures)} is translated")
        return self.config(fields)


QUANTIZED = "oslo cannot shard a quantized model. Load the unquantized checkpoint"


def refusal(fields: ConfigFields, name: str, reason: str) -> ValueError:
    return ValueError(f"Cannot load this {fields['model_type']} checkpoint with {name}={fields.get(name)!r}: {reason}.")


def carried(fields: ConfigFields, *names: str) -> ConfigFields:
    """The fields that mean the same to transformers. Any other stays behind, `auto_map` above all."""
    return {name: fields[name] for name in (*_SAME_EVERYWHERE, *names) if name in fields}
