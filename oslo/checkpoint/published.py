"""Between the tensors that a model has in memory and those that transformers stores for it, a few at a time.

transformers converts some checkpoints as it loads them: it renames tensors, stacks experts and splits packed layers.
`ConvertedReader` runs those conversions. transformers undoes them when it saves, on the whole state dict at once.
`Publisher` runs the same reverse conversions, first on the meta device to learn every stored name and shape, and then
on each conversion's own inputs.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from oslo.checkpoint.dtypes import cast
from oslo.checkpoint.reader import Reader, WeightFile
from oslo.checkpoint.stacked import Assembly, Stacked, Transposed, assembly_of
from oslo.checkpoint.tensor_file import MetaTensors
from oslo.compat.slices import StoredTensor
from oslo.compat.transformers_private import is_tied_copy, keys_left_out_of_saves, used_conversions


@dataclass(frozen=True)
class Naming:
    """How a model's tensors are stored. By default, as they are in memory.

    Attributes:
        conversions: those to undo, in the order in which loading applies them.
        tied: for a tied weight that is not stored under the first of its names, that name and the stored one.
        left_out: tensors that follow from the config, and are not stored.
        stored_as: the names that tensors had in the model's source, which overrule all of the above.
    """

    conversions: tuple[WeightTransform, ...] = ()
    tied: Mapping[str, str] = field(default_factory=dict)
    left_out: frozenset[str] = frozenset()
    stored_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Naming":
        """What transformers' `save_pretrained` would do. Takes the whole model, with or without weights."""
        conversions = used_conversions(model)
        if conversions is None:  # no checkpoint was loaded, so none showed whether its names had a prefix
            known = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [conversion for conversion in known if not isinstance(conversion, PrefixChange)]

        names_by_tensor: dict[int, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            names_by_tensor.setdefault(id(tensor), []).append(name)
        tied = {}
        is_copy = is_tied_copy(model)
        for names in names_by_tensor.values():
            if len(names) > 1 and is_copy(names[0]):
                tied[names[0]] = next((name for name in names if not is_copy(name)), max(names))
        return cls(tuple(conversions), tied, frozenset(keys_left_out_of_saves(model)))


def conversion_key(conversion: WeightTransform) -> str:
    """Text that tells one of a model's conversions from the others."""
    patterns = f"{' '.join(conversion.source_patterns)} -> {' '.join(conversion.target_patterns)}"
    return f"{conversion.scope_prefix}: {patterns}" if conversion.scope_prefix else patterns


def conversions_by_key(model: PreTrainedModel, keys: list[str] | None) -> list[WeightTransform] | None:
    """None if the keys are unknown, or are those of a release of transformers that had other conversions."""
    if keys is None:
        return None
    known = {conversion_key(conversion): conversion for conversion in get_model_conversion_mapping(model)}
    return [known[key] for key in keys] if known.keys() >= set(keys) else None


def _by_kind(
    conversions: Sequence[WeightTransform],
) -> tuple[list[WeightRenaming], list[WeightConverter], dict[str, WeightConverter]]:
    """The renamings, the converters, and the converter for each pattern of a source."""
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    return renamings, converters, {pattern: one for one in converters for pattern in one.source_patterns}


def _run_converter(
    converter: WeightConverter, target: str, inputs: list[Any], model: object, config: PreTrainedConfig | None
) -> dict[str, Tensor]:
    """Each input is a name, the pattern that it matched, and its tensor or a function that reads it."""
    converter = copy.deepcopy(converter)
    for name, pattern, value in inputs:
        converter.add_tensor(target, name, pattern, value)
    made = converter.convert(target, model=model, config=config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass
class _Step:
    """One conversion, one tensor that is at most renamed, or one that is carried and has no input."""

    converter: WeightConverter | None
    target: str
    inputs: dict[str, str | None] = field(default_factory=dict)  # names in memory, with the pattern that each matched
    outputs: dict[str, Tensor] = field(default_factory=dict)  # stored names, with tensors on the meta device


class Publisher:
    """Plans a merged save, and then converts its tensors as they come.

    Attributes:
        inputs: the names in memory, in the order in which `convert` takes their values.
        outline: the stored tensors, in the order in which `convert` gives their values.
    """

    def __init__(
        self,
        tensors: MetaTensors,
        naming: Naming,
        config: PreTrainedConfig | None,
        dtypes: Mapping[str, torch.dtype],
        carried: Reader | None = None,
    ) -> None:
        """`dtypes` has the tensors to cast, by their names in memory. Those of `carried` are stored as they are."""
        self._config = config
        self._dtypes = dtypes
        self._carried = carried or Reader([])
        self._tensors = {name: like.to(dtypes.get(name, like.dtype)) for name, like in tensors.items()}
        self._model = _Shapes(self._tensors, config)
        steps = self._plan(naming)
        _take_source_names(steps, naming.stored_as)
        own = {name for step in steps for name in step.outputs}
        for name in self._carried.shapes:
            if name not in own:
                steps.append(_Step(None, name, {}, {name: self._carried.outline(name)}))
        # Widest dtype first, so that each tensor starts at a multiple of its element's size.
        self._steps = sorted(steps, key=lambda step: -max(like.itemsize for like in step.outputs.values()))
        self.inputs = [name for step in self._steps for name in step.inputs]
        self.outline = {name: like for step in self._steps for name, like in step.outputs.items()}
        self._step_of = {name: step for step in steps for name in step.outputs}
        if len(self.outline) < sum(len(step.outputs) for step in steps):
            raise ValueError("transformers would store two tensors under one name. Pass save_original_format=False.")

    def _plan(self, naming: Naming) -> list[_Step]:
        reverse = [conversion.reverse_transform() for conversion in reversed(naming.conversions)]
        renamings, converters, by_pattern = _by_kind(reverse)

        # Merging an adapter may have untied a weight, and each end then keeps its own name.
        tied = {first: stored for first, stored in naming.tied.items() if stored not in self._tensors}
        names = {tied.get(name, name): name for name in self._tensors}
        steps: list[_Step] = []
        conversions: dict[str, _Step] = {}
        for key in sorted(names, key=dot_natural_key):
            if key in naming.left_out and names[key] not in naming.stored_as:
                continue
            target, pattern = apply_converters(key, converters)
            if pattern is None:
                target = apply_renamings(key, renamings)
                steps.append(_Step(None, target, {names[key]: None}, {target: self._tensors[names[key]]}))
            else:
                conversions.setdefault(target, _Step(by_pattern[pattern], target)).inputs[names[key]] = pattern
        for step in conversions.values():
            made = self._run(step, {name: self._tensors[name] for name in step.inputs})
            step.outputs = {apply_renamings(name, renamings): like for name, like in made.items()}
        return [*steps, *conversions.values()]

    def convert(self, values: Iterator[Tensor]) -> Iterator[Tensor]:
        """A value that is given, or taken, is valid only until the next one is."""
        for step in self._steps:
            taken = {}
            for name in step.inputs:
                value = next(values)
                value = cast(name, value, self._dtypes.get(name, value.dtype))
                taken[name] = value.clone() if len(step.inputs) > 1 else value
                del value
            yield from self._outputs(step, taken)

    def open(self, name: str, reader: Reader) -> AbstractContextManager[StoredTensor]:
        """One stored tensor, as `Reader.open` gives it. `reader` has the tensors in memory, and none is cast."""
        step = self._step_of[name]
        if step.converter is not None:
            outputs = self._outputs(step, {source: reader.whole(source) for source in step.inputs})
            return nullcontext(outputs[list(step.outputs).index(name)])
        return reader.open(*step.inputs) if step.inputs else self._carried.open(name)

    def _outputs(self, step: _Step, values: dict[str, Tensor]) -> list[Tensor]:
        if step.converter is not None:
            return list(self._run(step, values).values())
        return list(values.values()) * len(step.outputs) if values else [self._carried.whole(step.target)]

    def _run(self, step: _Step, values: dict[str, Tensor]) -> dict[str, Tensor]:
        assert step.converter is not None
        inputs = [(name, pattern, values[name]) for name, pattern in step.inputs.items()]
        return _run_converter(step.converter, step.target, inputs, self._model, self._config)


def _take_source_names(steps: list[_Step], stored_as: Mapping[str, tuple[str, ...]]) -> None:
    """transformers adds the base model's prefix to a checkpoint that lacks it, and stores a tied weight once."""
    # A name that a tied weight had may now be that of a tensor of its own.
    taken = {name for step in steps if not step.inputs.keys() & stored_as.keys() for name in step.outputs}
    for step in steps:
        keys = [key for name in step.inputs for key in stored_as.get(name, ()) if key not in taken]
        keys = sorted(set(keys), key=dot_natural_key)
        if step.converter is None and keys:
            step.outputs = dict.fromkeys(keys, *step.outputs.values())
        elif len(keys) == len(step.outputs):
            key_for = dict(zip(sorted(step.outputs, key=dot_natural_key), keys, strict=True))
            if all(name.endswith(key) or key.endswith(name) for name, key in key_for.items()):
                step.outputs = {key_for[name]: like for name, like in step.outputs.items()}


class _Shapes:
    """Stands in for the whole model, which no rank has, where a conversion looks up a parameter's shape."""

    def __init__(self, tensors: MetaTensors, config: PreTrainedConfig | None) -> None:
        self._tensors = tensors
        self.config = config

    def get_parameter(self, name: str) -> nn.Parameter:
        return nn.Parameter(self._tensors[name], requires_grad=False)


class ConvertedReader(Reader):
    """A tensor that is renamed, stacked or transposed is still read by slices. Any other that is built is read whole.

    Args:
        model: the whole model, on the meta device.
        key_mapping: `from_pretrained`'s.

    Attributes:
        stored: the reader of the tensors as they are stored.
        stored_as: for each of this reader's tensors, the stored ones that it comes from.
        assemblies: for those that are read by slices, how those are put together.
    """

    def __init__(self, stored: Reader, model: PreTrainedModel, key_mapping: dict[str, str] | None = None) -> None:
        super().__init__([])
        self.stored = stored
        self.files = stored.files
        renamed = {}
        self._built: dict[str, Callable[[Callable[[str], Tensor]], dict[str, Tensor]]] = {}
        mapping = get_model_conversion_mapping(model, key_mapping)
        wanted = model.state_dict()
        renamings, converters, by_pattern = _by_kind(mapping)
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(stored.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name in wanted and pattern is not None:
                groups.setdefault(name, []).append((key, pattern))
            else:
                renamed[name if name in wanted else key] = key
        self.shapes = {name: stored.shapes[key] for name, key in renamed.items()}
        self.dtypes = {name: stored.dtypes[key] for name, key in renamed.items()}
        self.stored_as: dict[str, tuple[str, ...]] = {name: (key,) for name, key in renamed.items()}
        self.assemblies = {name: Assembly((key,)) for name, key in renamed.items()}
        self.used_conversions = [conversion for conversion in mapping if conversion.was_used()]

        model = copy.deepcopy(model) if groups else model  # a conversion may read sizes that a pass changes
        for name, sources in groups.items():
            converter = by_pattern[sources[0][1]]
            build = partial(_convert, model, name, converter, sources)
            for target, like in build(stored.outline).items():
                self.shapes[target] = tuple(like.shape)
                self.dtypes[target] = like.dtype
                self.stored_as[target] = tuple(key for key, _ in sources)
                self._built[target] = build
                if assembly := assembly_of(converter, sources, stored, self.shapes[target]):
                    self.assemblies[target] = assembly

    def files_of(self, names: Collection[str]) -> list[WeightFile]:
        return self.stored.files_of([key for name in names for key in self.stored_as[name]])

    def is_built(self, name: str) -> bool:
        return name in self._built

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        assembly, shape = self.assemblies.get(name), self.shapes[name]
        if assembly is None:
            yield self._built[name](self.stored.whole)[name]
        elif len(self.stored.shapes[assembly.keys[0]]) < len(shape):
            yield Stacked(self.stored, assembly.keys, shape)
        else:
            with self.stored.open(assembly.keys[0]) as stored:
                yield Transposed(stored, shape) if assembly.is_transposed else stored


def _convert(
    model: PreTrainedModel,
    name: str,
    converter: WeightConverter,
    sources: list[tuple[str, str]],
    read: Callable[[str], Tensor],
) -> dict[str, Tensor]:
    try:
        inputs = [(key, pattern, partial(read, key)) for key, pattern in sources]
        return _run_converter(converter, name, inputs, model, model.config)
    except RuntimeError as error:
        raise ValueError(f"The checkpoint's entries for {name} are incomplete or do not fit: {error}") from error
