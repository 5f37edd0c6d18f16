"""Writes a safetensors file one tensor at a time. The library's own writer needs them all in memory at once."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}

MetaTensors = Mapping[str, Tensor]  # tensors on the meta device, in the order in which their values will come


def outline_of(tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]]) -> dict[str, Tensor]:
    """Widest dtype first, so that each tensor starts at a multiple of its element's size."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1][1].itemsize)
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in ordered}


def write_tensors(path: Path, outline: MetaTensors, values: Iterator[Tensor], metadata: Mapping[str, str]) -> None:
    """Takes as many values as the outline has entries. The file is on the disk when this returns."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, like in outline.items():
        span = [offset, offset := offset + like.nbytes]
        header[name] = {"dtype": DTYPE_CODES[like.dtype], "shape": list(like.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    try:
        with open(path, "xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name, like in outline.items():
                file.write(_bytes(name, next(values), like))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say where
            error.filename = str(path)
        raise


def _bytes(name: str, value: Tensor, like: Tensor) -> memoryview:
    if (value.shape, value.dtype) != (like.shape, like.dtype):
        raise ValueError(f"{name} should be {like.dtype} {tuple(like.shape)}, not {value.dtype} {tuple(value.shape)}.")
    return value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
