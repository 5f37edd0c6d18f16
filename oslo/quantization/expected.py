"""The forms that a published model's weights would have, from its config alone. `oslo plan` counts their bytes."""

import math
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from oslo.quantization.config import COMPRESSED_TENSORS, MODELOPT, method_of
from oslo.quantization.scaled import FP4, ScaledFormat

_LISTS_OF_PLAIN_LAYERS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_Kind = tuple[int, tuple[int, int] | None, torch.dtype]  # bits, the block if there is one, and the scales' dtype
_MXFP4: _Kind = 4, (1, 32), torch.uint8
_NVFP4: _Kind = 4, (1, 16), torch.float8_e4m3fn
_PLAIN_FP8: _Kind = 8, None, torch.float32


class ExpectedFormats:
    """A config names layers as they are stored, so one that transformers renames may be counted wrongly."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        listed = [pattern for name in _LISTS_OF_PLAIN_LAYERS for pattern in fields.get(name) or ()]
        self._plain = list(map(_in_blocks, listed))
        by_layer = fields.get("quantized_layers") or {}
        self._algorithms = {_in_blocks(path): entry["quant_algo"] for path, entry in by_layer.items()}

    def of(self, name: str, shape: tuple[int, ...]) -> ScaledFormat | None:
        """For a linear layer's weight, or a stack's. None if it is not quantized."""
        paths = list(_stored_paths(name, len(shape) == 3))
        if any(_matches(path, pattern) for pattern in self._plain for path in paths):
            return None
        kind = self._kind(paths, len(shape) == 3)
        if kind is None:
            return None
        bits, block, scale_dtype = kind
        height, width = block or shape[-2:]
        return ScaledFormat(
            shape=(math.prod(shape[:-1]), shape[-1]),
            element=FP4 if bits == 4 else torch.float8_e4m3fn,
            bits=bits,
            word=1,
            height=math.gcd(height, shape[-2]),
            width=width,
            scale_dtype=scale_dtype,
        )

    def _kind(self, paths: list[str], is_stack: bool) -> _Kind | None:
        fields, method = self._fields, method_of(self._fields)
        if method == "mxfp4" or (is_stack and fields.get("expert_dtype") == "fp4"):
            return _MXFP4 if is_stack else None
        if method == MODELOPT:
            by_layer = (self._algorithms[path] for path in paths if path in self._algorithms)
            algorithm = next(by_layer, None) if self._algorithms else fields["quant_algo"]
            return algorithm and (_NVFP4 if "NVFP4" in algorithm else _PLAIN_FP8)
        if method == COMPRESSED_TENSORS:
            return self._of_group(paths)
        block = fields.get("weight_block_size")
        return 8, block and tuple(block), torch.uint8 if fields.get("scale_fmt") == "ue8m0" else torch.float32

    def _of_group(self, paths: list[str]) -> _Kind | None:
        groups = [group for group in self._fields["config_groups"].values() if group.get("weights")]
        named = (
            group
            for group in groups
            if any(_matches(path, _in_blocks(target)) for target in group["targets"] for path in paths)
        )
        group = next(named, None) or next((group for group in groups if "Linear" in group["targets"]), None)
        if group is None:
            return None
        weights = group["weights"]
        width = weights.get("group_size") or 0
        block = weights.get("block_structure") or ((1, width) if width > 0 else None)
        is_fp4 = (weights.get("type"), weights["num_bits"]) == ("float", 4)
        return weights["num_bits"], block and tuple(block), torch.uint8 if is_fp4 else torch.bfloat16


def _in_blocks(path: str) -> str:
    """From the list of blocks on, since what comes before that differs between a checkpoint and its model."""
    return path if path.startswith("re:") else re.sub(r"^.*?(?=layers\.)", "model.", path, count=1)


def _stored_paths(name: str, is_stack: bool) -> Iterator[str]:
    """The module's path, and for a stack that of one expert's layer."""
    path = _in_blocks(name.rpartition(".")[0])
    yield path
    if is_stack:
        yield f"{path}.0.down_proj"


def _matches(path: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), path) is not None
    if "*" in pattern:
        return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")
    return path.endswith(pattern) or path.startswith(f"{pattern}.")
