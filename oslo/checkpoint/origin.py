"""What a parallel model remembers of where its weights came from, so that it can be saved like its source."""

import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from oslo.checkpoint.hub import HubOptions, without
from oslo.checkpoint.preprocessors import Files, read_source_files
from oslo.checkpoint.published import Naming
from oslo.checkpoint.source_weights import SourceWeights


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
