"""Reads a checkpoint under the names and shapes that the model has in memory, by transformers' own conversions."""

import copy
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from oslo.checkpoint.published import by_kind, run_converter
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.weight_file import WeightFile
from oslo.compat.slices import StoredTensor


class ConvertedReader(Reader):
    """A renamed tensor is still read by slices. One that is built, as experts are stacked, is read whole.

    Args:
        model: the whole model, on the meta device.
        key_mapping: `from_pretrained`'s.

    Attributes:
        stored: the reader of the tensors as they are stored.
        stored_as: for each of this reader's tensors, the stored ones that it comes from.
    """

    def __init__(self, stored: Reader, model: PreTrainedModel, key_mapping: dict[str, str] | None = None) -> None:
        super().__init__([])
        self.stored = stored
        self.files = stored.files
        self._renamed = {}
        self._built: dict[str, Callable[[Callable[[str], Tensor]], dict[str, Tensor]]] = {}
        mapping = get_model_conversion_mapping(model, key_mapping)
        wanted = model.state_dict()
        renamings, converters, by_pattern = by_kind(mapping)
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(stored.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name in wanted and pattern is not None:
                groups.setdefault(name, []).append((key, pattern))
            else:
                self._renamed[name if name in wanted else key] = key
        self.shapes = {name: stored.shapes[key] for name, key in self._renamed.items()}
        self.dtypes = {name: stored.dtypes[key] for name, key in self._renamed.items()}
        self.stored_as: dict[str, tuple[str, ...]] = {name: (key,) for name, key in self._renamed.items()}
        self.used_conversions = [conversion for conversion in mapping if conversion.was_used()]

        model = copy.deepcopy(model) if groups else model  # a conversion may read sizes that a pass changes
        for name, sources in groups.items():
            build = partial(_convert, model, name, by_pattern[sources[0][1]], sources)
            for target, like in build(stored.outline).items():
                self.shapes[target] = tuple(like.shape)
                self.dtypes[target] = like.dtype
                self.stored_as[target] = tuple(key for key, _ in sources)
                self._built[target] = build

    def files_of(self, names: Collection[str]) -> list[WeightFile]:
        return self.stored.files_of([key for name in names for key in self.stored_as[name]])

    def is_built(self, name: str) -> bool:
        return name in self._built

    def open(self, name: str) -> AbstractContextManager[StoredTensor]:
        if name in self._built:
            return nullcontext(self._built[name](self.stored.whole)[name])
        return self.stored.open(self._renamed[name])


def _convert(
    model: PreTrainedModel,
    name: str,
    converter: WeightConverter,
    sources: list[tuple[str, str]],
    read: Callable[[str], Tensor],
) -> dict[str, Tensor]:
    try:
        inputs = [(key, pattern, partial(read, key)) for key, pattern in sources]
        return run_converter(converter, name, inputs, model, model.config)
    except RuntimeError as error:
        raise ValueError(f"The checkpoint's entries for {name} are incomplete or do not fit: {error}") from error
