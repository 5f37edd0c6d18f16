"""What a save of a model consists of, whichever way its weights are written: configs, names, dtypes, other files."""

import copy
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import as_dtype, dtypes_when_loaded, with_dtype
from oslo.checkpoint.generation import write_generation_config
from oslo.checkpoint.origin import Held, Read, origin_of
from oslo.checkpoint.published import Publisher, conversion_key
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.split import Manifest
from oslo.checkpoint.tensor_file import MetaTensors
from oslo.compat.mixins import original_classes
from oslo.distributed.shard import Shard

Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's
_OF_ONE_CONFIG = ("architectures", "model_type", "quantization_config", "_name_or_path")
_OF_QUANTIZED_FILES = ("quantization_config", "compression_config", "expert_dtype")


class SavedForm:
    """It takes all that it needs from the model as it is made, so that another thread can use it.

    Args:
        options: `save_pretrained`'s, and two more. `dtype` is the one to merge into, or "auto". `preprocessor_files`
            are saved in place of the source's, and replace the folder's. The source's replace nothing.
        is_writer: whether this is the rank that writes the configs and the carried tensors.

    Attributes:
        dtype: the one that was asked for, if any.
        carried: the source's tensors that the model does not hold.
    """

    def __init__(self, model: PreTrainedModel, options: dict[str, Any], is_writer: bool) -> None:
        asked = options.get("dtype")
        self.dtype = None if asked in (None, "auto") else as_dtype(asked)
        self._origin = origin = origin_of(model)
        own_dtype = _main_dtype(model)
        self._may_be_conversion = asked is None and own_dtype != origin.dtype and not origin.new_weights
        self._given_files = options.get("preprocessor_files")
        self._class = _rebuildable_class(model)
        self._model_config = copy.deepcopy(model.config)
        self._generation_config = copy.deepcopy(model.generation_config) if model.can_generate() else None
        self._naming = origin.naming
        self.carried = origin.weights.carried

        whole_config = origin.whole_config
        if not options.get("save_original_format", True):
            self._naming = replace(origin.naming, conversions=(), stored_as={})
            whole_config = None
        if is_writer and not self._can_carry():
            self.carried, whole_config = Reader([]), None
        self._text_class = type(model).__name__ if whole_config else None
        if whole_config is None:
            self._config = with_dtype(model.config, self.dtype) if self.dtype else copy.deepcopy(model.config)
            self._config.dtype = self.dtype or own_dtype
            self._config.architectures = [type(model).__name__]
        else:
            self._config = with_dtype(_around(model.config, whole_config), self.dtype or own_dtype)
        for part in (self._config, self._config.get_text_config(decoder=True)):
            for name in _OF_QUANTIZED_FILES:  # a model that is saved has been widened
                vars(part).pop(name, None)

    def _can_carry(self) -> bool:
        try:
            for file in self.carried.files:
                file.check()
        except OSError as error:  # no fault of the source may cost the trained weights
            first, *others = self.carried.shapes
            warnings.warn(f"The model is saved without {first} and {len(others)} more tensors: {error}", stacklevel=2)
            return False
        return True

    def with_untrained_restored(self, held: Held, read: Read, gather: Gather) -> tuple[Held, Read]:
        """Gives the source's bytes to each tensor that is held in another dtype and has not trained.

        A model that was cast and in which nothing has trained is being converted, and keeps its new dtype.
        """
        if self.dtype:
            return held, read
        weights = self._origin.weights
        cast = weights.in_another_dtype(held)
        trained = [name for name in cast if self._has_trained(name, read(held[name][0]), held[name][1])]
        all_cast, all_trained = (set().union(*names) for names in zip(*gather((cast, trained)), strict=True))
        if self._may_be_conversion and not all_trained:
            return held, read
        return weights.restoring(all_cast - all_trained, held, read)

    def _has_trained(self, name: str, value: Tensor, shard: Shard) -> bool:
        try:
            return self._origin.weights.has_trained(name, value, shard)
        except OSError as error:
            warnings.warn(f"Tensors that were rounded as they loaded are saved rounded: {error}", stacklevel=2)
            return True

    def publisher(self, tensors: MetaTensors) -> Publisher:
        """Plans a merged save of the model's whole tensors."""
        dtypes = dtypes_when_loaded(self._class, self._model_config, self.dtype, tensors) if self.dtype else {}
        return Publisher(tensors, self._naming, self._model_config, dtypes, self.carried)

    def note_in(self, manifest: Manifest) -> None:
        """Adds to a split checkpoint's manifest what `oslo merge` needs to write the merged form."""
        manifest.conversions = list(map(conversion_key, self._naming.conversions))
        manifest.stored_as = dict(self._naming.stored_as)
        manifest.text_class = self._text_class

    def write_configs(self, path: Path) -> None:
        self._config.save_pretrained(path)
        if self._generation_config is not None:
            write_generation_config(self._generation_config, path)

    def write_preprocessors(self, path: Path, folder: Path) -> None:
        """Writes in `path` those that are to be moved into `folder`."""
        files = self._given_files
        if files is None:
            files = preprocessors.missing_from(path, preprocessors.missing_from(folder, self._origin.files))
        preprocessors.write_files(files, path)

    def tidy(self, folder: Path, is_writer: bool) -> None:
        """Call it once the save has taken effect."""
        self._origin.weights.release_memory()
        if self._given_files and is_writer:
            preprocessors.remove_earlier_tokenizer(folder, self._given_files)


def _main_dtype(model: PreTrainedModel) -> torch.dtype:
    """That of the largest parameter. `model.dtype` is the first one's, which some types keep in fp32."""
    floating = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    return max(floating, key=torch.numel).dtype if floating else model.dtype


def _rebuildable_class(model: PreTrainedModel) -> type | None:
    """The model's own class, unless that needs more than a config."""
    cls = original_classes(type(model))[0]
    try:
        inspect.signature(cls).bind(model.config)
    except TypeError:
        return None
    return cls


def _around(text: PreTrainedConfig, whole: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of a multimodal config, with the changes that have been made to its language model's."""
    whole = copy.deepcopy(whole)
    part = whole.get_text_config()
    for name, value in vars(text).items():
        if name not in _OF_ONE_CONFIG and vars(part).get(name) != value:
            vars(part)[name] = copy.deepcopy(value)
            if name in vars(whole):  # such as tie_word_embeddings, which both have
                vars(whole)[name] = copy.deepcopy(value)
    return whole
