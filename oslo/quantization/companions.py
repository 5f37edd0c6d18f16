"""Finds the weights that a checkpoint has in published forms, by the tensors that are stored beside them.

    form                          codes                    beside them
    FP8, MXFP8, and FP4 in int8   weight                   weight_scale_inv, scale or qscale_weight
    FBGEMM's and ModelOpt's FP8   weight                   weight_scale
    ModelOpt's NVFP4              weight                   weight_scale and weight_scale_2
    gpt-oss's MXFP4               down_proj_blocks         down_proj_scales
    compressed-tensors'           weight, weight_packed    weight_scale, and others as its config says

Only names, shapes and dtypes are read, since a checkpoint may have a hundred thousand tensors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from oslo.checkpoint.reader import Reader
from oslo.quantization.compressed import CODE_DTYPES, CompressedFormat, Scheme, schemes_in
from oslo.quantization.config import COMPRESSED_TENSORS, is_published, method_of
from oslo.quantization.matrices import PublishedTensor, ScaledMatrix
from oslo.quantization.scaled import FP4, ScaledFormat

_USUAL_BLOCK = (128, 128)
_MXFP4_WORD = 16  # bytes, the last dimension of gpt-oss's codes
_OF_THE_WEIGHT = ("_shape", "_zero_point", "_global_scale", "_scale_2")
# oslo quantizes neither activations nor the KV cache, so it has no use for their scales.
_OF_ACTIVATIONS = (
    *("activation_scale", "qscale_act", "input_scale", "input_global_scale", "input_zero_point", "input_scale_ub"),
    *("output_scale", "output_zero_point"),
)
_OF_THE_CACHE = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")
_UNREAD = ("weight_g_idx", "pre_quant_scale", "input_quantizer._pre_quant_scale")  # which change the values


def _beside(name: str, attribute: str) -> str:
    """The name of another tensor of the same layer, or for the same weight of a stack."""
    return name.removesuffix("weight") + attribute if name.endswith(".weight") else f"{name}_{attribute}"


class Companions:
    """
    Args:
        fields: the checkpoint's `quantization_config`, which may be empty.
        model_names: the last parts of the names of the model's own tensors.

    Attributes:
        tensors: the weights, by the names that they would have in a plain checkpoint.
        used: the stored tensors that those stand for.
    """

    def __init__(self, reader: Reader, fields: Mapping[str, Any], model_names: set[str]) -> None:
        self._reader = reader
        self._fields = fields
        self._schemes = schemes_in(fields)
        self.tensors: dict[str, PublishedTensor] = {}
        self.used: set[str] = set()
        for key, shape in reader.shapes.items():
            if len(shape) > 1:
                self._add(key)
        if self.tensors or is_published(fields):
            of_cache = (key for key in reader.shapes if key.endswith(_OF_THE_CACHE))
            self.used |= {key for key in of_cache if key.rpartition(".")[2] not in model_names}
            self._check_all_are_scaled()

    def _add(self, key: str) -> None:
        dtype = self._reader.dtypes[key]
        is_compressed = method_of(self._fields) == COMPRESSED_TENSORS
        if key.endswith("_blocks") and dtype == torch.uint8:
            self._add_mxfp4(key.removesuffix("_blocks"), key)
        elif key.endswith("_packed") and not dtype.is_floating_point:
            self._add_compressed(key.removesuffix("_packed"), key)
        elif self._first(f"{key}_scale_inv"):
            self._add_scaled(key, f"{key}_scale_inv", FP4 if dtype == torch.int8 else dtype)
        elif dtype.itemsize > 1:
            return
        elif scales := self._first(f"{key}_scale"):
            if is_compressed:
                self._add_compressed(key, key)
            else:
                factor = self._first(f"{key}_scale_2")
                self._add_scaled(key, scales, FP4 if factor and dtype == torch.uint8 else dtype, factor)
        elif scales := self._first(_beside(key, "scale"), _beside(key, "qscale_weight")):
            self._add_scaled(key, scales, FP4 if dtype == torch.int8 else dtype)

    def _first(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self._reader.shapes), None)

    def _required(self, key: str) -> str:
        require(self._reader, key)
        return key

    def _add_scaled(self, name: str, scales: str, element: torch.dtype, factor: str | None = None) -> None:
        *leading, rows, words = self._reader.shapes[name]
        if not element.is_floating_point:
            _refuse(name, f"{element} with {scales}")
        if element == FP4 and self._reader.dtypes[scales] == torch.float8_e4m3fn:
            factor = self._required(f"{name}_scale_2")  # as all NVFP4 has
        shape = (*leading, rows, 2 * words if element == FP4 else words)
        block = self._fields.get("weight_block_size") or _USUAL_BLOCK
        format = ScaledFormat(
            element=element,
            bits=4 if element == FP4 else 8 * element.itemsize,
            word=element.itemsize,
            has_factor=factor is not None,
            **self._geometry(name, shape, scales, block),
        )
        self._register(name, shape, ScaledMatrix(self._reader, format, name, scales, factor))

    def _add_mxfp4(self, name: str, codes: str) -> None:
        *leading, blocks, word = self._reader.shapes[codes]
        scales = self._required(f"{name}_scales")
        if word != _MXFP4_WORD or len(leading) != 2 or self._reader.shapes[scales] != (*leading, blocks):
            _refuse(codes, f"the shape {self._reader.shapes[codes]}, with scales of {self._reader.shapes[scales]}")
        shape = (*leading, 2 * word * blocks)
        format = ScaledFormat(element=FP4, bits=4, word=word, **self._geometry(name, shape, scales, None))
        self._register(name, shape, ScaledMatrix(self._reader, format, codes, scales), is_transposed=True)

    def _add_compressed(self, name: str, codes: str) -> None:
        dtype = self._reader.dtypes[codes]
        scheme = self._scheme(name, dtype)
        scales = self._required(f"{name}_scale")
        *leading, rows, words = self._reader.shapes[codes]
        element = FP4 if dtype == torch.uint8 else dtype
        bits = scheme.bits if codes != name else 8
        columns = words * 8 * dtype.itemsize // bits
        if dtype == torch.int32 and scheme.block and scheme.block[0] == 1:  # the last word may have bits to spare
            columns = self._reader.shapes[scales][-1] * scheme.block[1]
        elif dtype == torch.int32:
            columns = int(self._reader.whole(self._required(f"{name}_shape"))[-1])
        shape = (*leading, rows, columns)
        factor = self._required(f"{name}_global_scale") if scheme.format.startswith("nvfp4") else None
        zero_points = None if scheme.is_symmetric else self._required(f"{name}_zero_point")
        format = CompressedFormat(
            element=element,
            bits=bits,
            word=dtype.itemsize,
            has_factor=factor is not None,
            scheme=scheme,
            is_exact=scheme.format == "float-quantized" and ".experts." in name,
            **self._geometry(name, shape, scales, scheme.block),
        )
        if format.row_bytes(columns)[0] != words * dtype.itemsize:
            raise ValueError(f"{codes} does not hold {columns} values of {bits} bits a row. Check quantization_config.")
        self._register(name, shape, ScaledMatrix(self._reader, format, codes, scales, factor, zero_points))

    def _scheme(self, name: str, dtype: torch.dtype) -> Scheme:
        """Of those whose codes have this dtype, the one that names the layer, or else the one that names a class."""
        fitting = [scheme for scheme in self._schemes if dtype in CODE_DTYPES[scheme.format]]
        if len(fitting) > 1:
            named = [scheme for scheme in fitting if scheme.names(name.removesuffix(".weight"))]
            fitting = named or [scheme for scheme in fitting if "Linear" in scheme.targets]
        if not fitting:
            _refuse(name, f"{dtype}, and no group of a compressed-tensors quantization_config describes it")
        return fitting[0]

    def _geometry(self, name: str, shape: Sequence[int], scales: str, block: Sequence[int] | None) -> dict[str, Any]:
        """The fields of a format that follow from the shapes. `block` is the config's, which may not be this one's."""
        *leading, rows, columns = shape
        stored = self._reader.shapes[scales]
        grid = _grid(stored, tuple(leading), rows)
        if block is None or grid != (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            if grid is None or rows % grid[0] or columns % grid[1]:
                raise ValueError(
                    f"{scales} has the shape {stored}, which does not fit {name}, of shape {tuple(shape)}. Check "
                    "weight_block_size in the config's quantization_config."
                )
            block = rows // grid[0], columns // grid[1]
        sizes = {"shape": (rows, columns), "height": block[0], "width": min(block[1], columns)}
        return sizes | {"scale_dtype": self._reader.dtypes[scales]}

    def _register(self, name: str, shape: tuple[int, ...], matrix: ScaledMatrix, is_transposed: bool = False) -> None:
        if unread := self._first(*(_beside(name, attribute) for attribute in _UNREAD)):
            _refuse(name, f"the further tensor {unread}")
        matrices = [replace(matrix, expert=expert) for expert in range(shape[0])] if len(shape) == 3 else [matrix]
        self.tensors[name] = PublishedTensor(matrices, shape, is_transposed)
        others = [name + suffix for suffix in _OF_THE_WEIGHT] + [_beside(name, other) for other in _OF_ACTIVATIONS]
        self.used |= {key for key in (matrix.codes, matrix.scales, *others) if key in self._reader.shapes}

    def _check_all_are_scaled(self) -> None:
        """Codes that were taken for values would give a model that runs, and answers nonsense."""
        suffix = "_scale_inv" if method_of(self._fields) in ("fp8", "mxfp8") else "_scale"
        for key, dtype in self._reader.dtypes.items():
            is_weight = dtype.is_floating_point or key.endswith(".weight")
            if key not in self.used and len(self._reader.shapes[key]) > 1 and dtype.itemsize == 1 and is_weight:
                require(self._reader, key + suffix)


def _grid(stored: tuple[int, ...], leading: tuple[int, ...], rows: int) -> tuple[int, ...] | None:
    """The blocks down and across one matrix, given the shape of the scales. None if that cannot be theirs."""
    if len(leading) > 1:
        return None
    if len(stored) == len(leading) + 2:
        return stored[-2:] if stored[:-2] == leading else None
    if stored in ((), (1,), leading, (*leading, 1)):
        return 1, 1
    if stored == (*leading, rows):
        return rows, 1
    return stored[::2] if not leading and stored[1::2] == (1, 1) else None  # ModelOpt's blocks


def require(reader: Reader, *keys: str) -> None:
    if missing := [key for key in keys if key not in reader.shapes]:
        raise OSError(f"The quantized checkpoint is incomplete: it has no {missing[0]}.")


def _refuse(name: str, form: str) -> NoReturn:
    raise ValueError(f"oslo does not know the quantized form of {name}, which has {form}. Load another checkpoint.")
