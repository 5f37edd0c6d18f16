"""What a parallel model remembers of where its weights came from, so that it can be saved like its source."""

import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from oslo.checkpoint.preprocessors import Files, read_source_files
from oslo.checkpoint.published import Naming


@dataclass
class Origin:
    """
    Attributes:
        naming: how transformers would store the model's tensors.
        source: the folder or hub name. None for a model that was built from a config.
        hub: the options with which the source was found, such as `revision`.
        variant: of the source's weights.
        dtype: the one in which transformers would load the source, whichever was asked for. None if unknown.
        new_weights: the parameters that the source did not supply, or supplied for another vocabulary.
        has_merged_adapter: whether an adapter has been added into the weights since.
    """

    naming: Naming = field(default_factory=Naming)
    source: str | None = None
    hub: dict[str, Any] = field(default_factory=dict)
    variant: str | None = None
    dtype: torch.dtype | None = None
    new_weights: frozenset[str] = frozenset()
    has_merged_adapter: bool = False

    def __post_init__(self) -> None:
        if self.source and os.path.isdir(self.source):
            self.source = os.path.abspath(self.source)  # the working directory may change before a save

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model must not give away the hub's access token."""
        return vars(self) | {"hub": {name: value for name, value in self.hub.items() if name != "token"}}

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
