"""What a parallel model remembers of where its weights came from, so that it can be saved like its source."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from oslo.checkpoint.hub import HubOptions, without
from oslo.checkpoint.preprocessors import Files, read_source_files
from oslo.checkpoint.published import Naming
from oslo.checkpoint.reader import Reader, is_ordinary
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
