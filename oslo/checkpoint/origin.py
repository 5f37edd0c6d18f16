"""What a parallel model remembers of where its weights came from, so that it can be saved like its source."""

import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint import load
from oslo.checkpoint.hub import HubOptions, without
from oslo.checkpoint.preprocessors import Files, read_source_files
from oslo.checkpoint.published import ConvertedReader, Naming, conversions_by_key
from oslo.checkpoint.reader import Reader, Selection, is_ordinary
from oslo.checkpoint.split import SplitReader
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import build_on_meta, named_class, set_used_conversions, takes_config
from oslo.distributed.shard import Shard

Read = Callable[[Tensor], Tensor]  # called on every replica, since ZeRO 3 and FSDP2 collect a tensor from them all
Held = dict[str, tuple[Tensor, Shard]]  # tensors with their records, by name

_SAMPLE = 4096  # elements, which show at little cost that a tensor has trained


@dataclass(frozen=True, eq=False)
class SourceWeights:
    """What a save needs of the source: the tensors that the model does not hold, or holds in another dtype.

    Whether a tensor has trained is read from its values, so nothing has to watch the model.

    Attributes:
        reader: the source, with its tensors as the model has them.
        entries: for each of the model's tensors that came from the source whole, its name in `reader`.
        carried: the source's tensors that the model does not hold, such as a tower, as they are stored.
    """

    reader: Reader = field(default_factory=lambda: Reader([]))
    entries: dict[str, str] = field(default_factory=dict)
    carried: Reader = field(default_factory=lambda: Reader([]))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def hold_open(self, dtypes: dict[str, torch.dtype]) -> None:
        """Keeps the files that a save will read, in case they are deleted or replaced. `dtypes` are the model's."""
        rounded = [entry for name, entry in self.entries.items() if self._was_rounded(name, dtypes[name])]
        for file in (*self.carried.files, *self.reader.files_of(rounded)):
            file.hold()

    def release_memory(self) -> None:
        for file in (*self.carried.files, *self.reader.files):
            file.release_memory()

    def in_another_dtype(self, held: Held) -> list[str]:
        """The names of those floating-point tensors that the source has in another dtype."""
        names = []
        for name, (tensor, shard) in held.items():
            if name in self.entries and self.reader.shapes[self.entries[name]] == shard.shape:
                stored = self._dtype(name)
                if stored != tensor.dtype and is_ordinary(stored) and is_ordinary(tensor.dtype):
                    names.append(name)
        return names

    def has_trained(self, name: str, value: Tensor, shard: Shard) -> bool:
        """Whether saving this part of a tensor as the source has it would change the model."""
        if self._was_rounded(name, value.dtype):
            return not torch.equal(self._stored_part(name, shard).to(value.dtype), value.cpu())
        parts = (value.flatten()[:_SAMPLE], value)
        return not all(torch.equal(part.to(self._dtype(name)).to(value.dtype), part) for part in parts)

    def restoring(self, names: set[str], held: Held, read: Read) -> tuple[Held, Read]:
        """`held` and `read`, changed so that these tensors are saved with the source's bytes."""
        restored = {name: held[name] for name in names & held.keys()}
        stand_ins = {name: torch.empty(0, dtype=self._dtype(name), device="meta") for name in restored}
        name_of = {stand_in: name for name, stand_in in stand_ins.items()}

        def read_or_restore(tensor: Tensor) -> Tensor:
            if tensor not in name_of:
                return read(tensor)
            name = name_of[tensor]
            own, shard = restored[name]
            return self._stored_part(name, shard) if self._was_rounded(name, own.dtype) else read(own).to(tensor.dtype)

        return held | {name: (stand_ins[name], shard) for name, (_, shard) in restored.items()}, read_or_restore

    def _dtype(self, name: str) -> torch.dtype:
        return self.reader.dtypes[self.entries[name]]

    def _was_rounded(self, name: str, held: torch.dtype) -> bool:
        """Whether some values of the stored dtype have no equal in the one that the model holds."""
        stored = self._dtype(name)
        return is_ordinary(stored) and is_ordinary(held) and torch.promote_types(stored, held) != held

    def _stored_part(self, name: str, shard: Shard) -> Tensor:
        with self.reader.open(self.entries[name]) as stored:
            return shard.take(stored, torch.empty(shard.local_shape, dtype=self._dtype(name), device="cpu"))


@dataclass
class Origin:
    """
    Attributes:
        naming: under which names the model's tensors are stored.
        source: the folder or hub name. None for a model that was built from a config.
        hub: the options with which the source was found. Their `revision` is pinned to the commit that was read.
        variant: of the source's weights.
        dtype: the one in which transformers would load the source, whichever was asked for. None if unknown.
        new_weights: the parameters that the source did not supply, or supplied for another vocabulary.
        weights: what a save takes from the source.
        whole_config: the source's, if the model is only its language model.
        published_form: the source's `quantization_config`, if it has weights in a published form to which they may
            return under an adapter.
        has_merged_adapter: whether an adapter has been added into the weights since.
    """

    naming: Naming = field(default_factory=Naming)
    source: str | None = None
    hub: HubOptions = field(default_factory=dict)
    variant: str | None = None
    dtype: torch.dtype | None = None
    new_weights: frozenset[str] = frozenset()
    weights: SourceWeights = field(default_factory=SourceWeights)
    whole_config: PreTrainedConfig | None = None
    published_form: dict[str, Any] | None = None
    has_merged_adapter: bool = False

    def __post_init__(self) -> None:
        if self.source and os.path.isdir(self.source):
            self.source = os.path.abspath(self.source)  # the working directory may change before a save

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model must not give away the hub's access token."""
        return vars(self) | {"hub": without(self.hub, "token")}

    @cached_property
    def files(self) -> Files:
        """The source's tokenizer, chat template and processor files. They are read at the first save."""
        if not self.source:
            return {}
        try:
            return read_source_files(self.source, self.hub)
        except Exception as error:  # no fault of the source or the network may cost the trained weights
            message = f"The model is saved without the tokenizer and processor files of {self.source}: {error}"
            warnings.warn(message, stacklevel=2)
            return {}


def remember_origin(model: nn.Module, origin: Origin) -> None:
    vars(model)["_origin"] = origin


def origin_of(model: nn.Module) -> Origin:
    """Takes the transformers model itself, and not an adapter or an engine around it."""
    return vars(model).get("_origin") or Origin()


def survey(model: PreTrainedModel, matching: load.Matching, stored_config: PreTrainedConfig) -> Origin:
    """Compares a model with the checkpoint that it is loaded from. Returns its origin, but for where the source is.

    Args:
        model: the whole model, on the meta device.
        stored_config: the checkpoint's own, without the caller's changes.
    """
    cls = original_classes(type(model))[0]
    architecture = named_class(stored_config)
    is_complete = not matching.missing
    is_text_form = is_complete and model.can_generate() and _is_part(model.config, stored_config)
    keeps_architecture = is_text_form or cls is architecture or (architecture is None and is_complete)

    reader = matching.reader
    if isinstance(reader, SplitReader):  # which stands for the source of the model that saved it
        set_used_conversions(model, conversions_by_key(model, reader.manifest.conversions))
        stored_as, carried = reader.manifest.stored_as, reader.carried
    else:
        assert isinstance(reader, ConvertedReader)
        set_used_conversions(model, reader.used_conversions)
        stored_as = _stored_as(matching.entries, reader)
        unused = reader.stored.shapes.keys() - {key for keys in stored_as.values() for key in keys}
        if unused and (matching.unused or not keeps_architecture):
            # What the caller has done away with, such as the old head or some blocks, is not carried.
            unused -= _used_by(cls if is_text_form else architecture or cls, stored_config, reader.stored)
        carried = Selection(reader.stored, sorted(unused))

    naming = Naming.of(model)
    whole = {name: entry for name, entry in matching.sources.items() if name not in matching.resized}
    weights = SourceWeights(reader, whole, carried)
    weights.hold_open({name: tensor.dtype for name, tensor in model.state_dict().items()})
    return Origin(
        naming=replace(naming, stored_as=_worth_noting(stored_as, naming)) if keeps_architecture else naming,
        new_weights=frozenset([*matching.missing, *matching.resized]),
        weights=weights,
        whole_config=stored_config if is_text_form else None,
    )


def _is_part(config: PreTrainedConfig, whole: PreTrainedConfig) -> bool:
    return type(config) is not type(whole) and type(config) is type(whole.get_text_config())


def _stored_as(entries: dict[str, list[str]], reader: ConvertedReader) -> dict[str, tuple[str, ...]]:
    """For each of the model's tensors that the checkpoint has, its names there. A tied one may have several."""
    keys = {name: [key for entry in found for key in reader.stored_as[entry]] for name, found in entries.items()}
    return {name: tuple(dict.fromkeys(found)) for name, found in keys.items() if found}


def _used_by(cls: type[PreTrainedModel], config: PreTrainedConfig, stored: Reader) -> set[str]:
    """The stored tensors that a model of this class takes under the checkpoint's own config."""
    config = copy.deepcopy(config)
    try:
        model = build_on_meta(cls, config if takes_config(cls, config) else config.get_text_config())
        reader = ConvertedReader(stored, model)
    except Exception:  # the config needs the caller's changes, so nothing is known to have been done away with
        return set()
    return {key for keys in _stored_as(load.entries_of(model, reader), reader).values() for key in keys}


def _worth_noting(stored_as: dict[str, tuple[str, ...]], naming: Naming) -> dict[str, tuple[str, ...]]:
    """Leaves out the tensors that would be stored under these names anyway."""
    if naming.conversions:
        return stored_as
    special = naming.left_out | naming.tied.keys()
    return {name: keys for name, keys in stored_as.items() if keys != (name,) or name in special}
