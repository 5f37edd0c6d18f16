"""Reads a checkpoint under the names and shapes that the model has in memory, by transformers' own conversions."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from oslo.checkpoint.reader import Reader


class ConvertedReader(Reader):
    """A renamed tensor is still read by slices. One that is built, as experts are stacked, is read whole."""

    def __init__(self, reader: Reader, model: PreTrainedModel) -> None:
        super().__init__([])
        self._reader = reader
        self._renamed = {}
        self._built: dict[str, Callable[[Callable[[str], Tensor]], dict[str, Tensor]]] = {}
        mapping = get_model_conversion_mapping(model)
        wanted = model.state_dict()
        renamings, converters = (
            [t for t in mapping if isinstance(t, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(reader.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name in wanted and pattern is not None:
                groups.setdefault(name, []).append((key, pattern))
            else:
                self._renamed[name if name in wanted else key] = key
        self.shapes = {name: reader.shapes[key] for name, key in self._renamed.items()}
        self.used_conversions = [conversion for conversion in mapping if conversion.was_used()]

        self._model = copy.deepcopy(model) if groups else model  # a conversion may read sizes that a pass changes
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name, sources in groups.items():
            build = partial(self._convert, name, by_pattern[sources[0][1]], sources)
            for target, like in build(lambda key: torch.empty(reader.shapes[key], device="meta")).items():
                self.shapes[target] = tuple(like.shape)
                self._built[target] = build

    def _convert(
        self, name: str, converter: Any, sources: list[tuple[str, str]], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(converter)
        for key, pattern in sources:
            converter.add_tensor(name, key, pattern, partial(read, key))
        try:
            made = converter.convert(name, model=self._model, config=self._model.config)
        except RuntimeError as error:
            raise ValueError(f"The checkpoint's entries for {name} are incomplete or do not fit: {error}") from error
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def _whole(self, key: str) -> Tensor:
        with self._reader.open(key) as stored:
            return stored[...]

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        if name in self._built:
            yield self._built[name](self._whole)[name]
        else:
            with self._reader.open(self._renamed[name]) as stored:
                yield stored
