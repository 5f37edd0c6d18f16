"""compressed-tensors' forms, such as INT4 and NVFP4. The library reads their config, and gives their values."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oslo import extras
from oslo.quantization.config import COMPRESSED_TENSORS, method_of
from oslo.quantization.formats import QuantizedPart
from oslo.quantization.scaled import FP4, ScaledFormat, as_float, from_bytes

PACKED_INTEGERS = "pack-quantized"
# For each of the library's formats that oslo reads, the dtypes that its codes are stored in.
CODE_DTYPES = {
    PACKED_INTEGERS: (torch.int32,),
    "nvfp4-pack-quantized": (torch.uint8,),
    "mxfp4-pack-quantized": (torch.uint8,),
    "mxfp8-quantized": (torch.float8_e4m3fn,),
    "float-quantized": (torch.float8_e4m3fn,),
    "int-quantized": (torch.int8,),
    "naive-quantized": (torch.float8_e4m3fn, torch.int8),
}


@functools.cache
def _library() -> Any:
    extras.require("compressed-tensors", "A compressed-tensors checkpoint", "compressed_tensors")
    import compressed_tensors

    return compressed_tensors


@dataclass(frozen=True)
class Scheme:
    """One of a config's groups.

    Attributes:
        targets: names of modules, patterns for them, or names of classes.
        format: a key of `CODE_DTYPES`.
        weights: the library's `QuantizationArgs`, as JSON.
        block: (height, width), where the config says.
    """

    targets: tuple[str, ...]
    format: str
    weights: str
    bits: int
    is_symmetric: bool
    block: tuple[int, ...] | None

    def names(self, module: str) -> bool:
        return any(_library().match_name(module, target) for target in self.targets)


def schemes_in(fields: Mapping[str, Any]) -> list[Scheme]:
    """Those that quantize weights. `fields` are a `quantization_config`'s, which has none under another method."""
    if method_of(fields) != COMPRESSED_TENSORS:
        return []
    library = _library()
    config = library.QuantizationConfig.model_validate(dict(fields))
    schemes = []
    for group in config.config_groups.values():
        if (weights := group.weights) is None:
            continue
        format = group.format or config.format
        if format == "mixed-precision":
            format = library.compressors.format.infer_module_format(nn.Linear, group)
        format = getattr(format, "value", format)
        if format not in CODE_DTYPES:
            raise ValueError(f"oslo does not read compressed-tensors' format {format}. Load another checkpoint.")
        block = weights.block_structure or ((1, weights.group_size) if (weights.group_size or 0) > 0 else None)
        text = weights.model_dump_json()
        targets = tuple(group.targets)
        schemes.append(Scheme(targets, format, text, weights.num_bits, weights.symmetric, block and tuple(block)))
    return schemes


def unpack_zero_points(packed: Tensor, bits: int, rows: int) -> Tensor:
    """The library packs them down the rows: (words, blocks) -> (rows, blocks), in int8."""
    return _library().unpack_from_int32(packed, bits, torch.Size((rows, packed.shape[1])), packed_dim=0)


@dataclass(frozen=True, kw_only=True)
class CompressedFormat(ScaledFormat):
    """Here a scale is divided by the factor, and the library rounds each value to 16 bits if its scale has no more.

    Attributes:
        is_exact: the values are not rounded, as transformers does not round those of FP8 experts.
    """

    scheme: Scheme
    is_exact: bool = False

    def _fields(self, columns: int) -> dict[str, tuple[torch.dtype, int]]:
        fields = super()._fields(columns)
        return fields if self.scheme.is_symmetric else fields | {"zero_points": (torch.int8, fields["scales"][1])}

    def values(self, part: QuantizedPart, columns: int, dtype: torch.dtype) -> Tensor:
        library, scheme = _library(), _scheme_of_rows(self.scheme.weights, self.is_by_row)
        fields = self._unpacked(part.scales, columns)
        is_packed = self.scheme.format == PACKED_INTEGERS
        state = {"weight_scale": fields["scales"].float() if self.is_exact else fields["scales"]}
        if is_packed:
            shape = torch.tensor([len(part.codes), columns], device="cpu")
            state |= {"weight_packed": from_bytes(part.codes, torch.int32), "weight_shape": shape}
        elif self.element == FP4:
            state["weight_packed"] = part.codes
        else:
            state["weight"] = part.codes.view(self.element)
        if self.has_factor:
            state["weight_global_scale"] = fields["factor"] if self.is_by_row else fields["factor"][..., None]
        if (zero_points := fields.get("zero_points")) is not None:
            if is_packed and scheme.weights.block_structure is None:
                zero_points = library.pack_to_int32(zero_points, self.bits, packed_dim=0)
            state["weight_zero_point"] = zero_points
        compressor = library.BaseCompressor.get_value_from_registry(self.scheme.format)
        return compressor.decompress(state, scheme)["weight"].to(dtype)

    def _scales(self, part: QuantizedPart, columns: int) -> Tensor:
        fields = self._unpacked(part.scales, columns)
        scales = as_float(fields["scales"])
        return scales / fields["factor"] if self.has_factor else scales

    def _by_kernel(self, part: QuantizedPart, columns: int, dtype: torch.dtype) -> Tensor | None:
        if not self.scheme.is_symmetric:
            return None
        rounded = super()._by_kernel(part, columns, torch.bfloat16 if self.element == FP4 else self.scale_dtype)
        return None if rounded is None else rounded.to(dtype)

    def _table(self) -> Tensor:
        return super()._table() if self.element == FP4 else torch.arange(-8, 8, dtype=torch.float32, device="cpu")


@functools.cache
def _scheme_of_rows(weights: str, is_by_row: bool) -> Any:
    """The library's scheme for a part in which each row has scales of its own, and which may have only some columns."""
    library = _library().quantization
    arguments = library.QuantizationArgs.model_validate(json.loads(weights))
    scheme = library.QuantizationScheme(targets=["Linear"], weights=arguments)
    if is_by_row:
        changes: dict[str, Any] = {"strategy": "channel", "block_structure": None}
    else:
        changes = {"block_structure": arguments.block_structure and [1, arguments.block_structure[1]]}
    return scheme.model_copy(update={"weights": arguments.model_copy(update=changes)})
