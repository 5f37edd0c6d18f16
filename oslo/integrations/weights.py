"""Reads a checkpoint's weights into a model that is already sharded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import peft
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.adapters.model import AdaptedModel
from oslo.adapters.outline import Outline
from oslo.checkpoint.published import ConvertedReader
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import open_weights
from oslo.checkpoint.split import SplitReader
from oslo.compat.transformers_private import keys_left_out_of_saves, meta_twin
from oslo.distributed.shard import local_shards
from oslo.optim.resume import TRAINED, check_shapes
from oslo.parallel.data.engine import Engine


def read(model: nn.Module, engine: Engine, folder: Path) -> Callable[[], None]:
    """Checks that the folder's weights fit, and returns a function that loads them. Neither communicates.

    Args:
        model: the trainer's, with its adapter if it has one.
    """
    if not folder.is_dir():
        raise FileNotFoundError(f"The checkpoint {folder} is not a folder that this rank can see.")
    shards = local_shards(engine.model).items()
    if model is engine.model:
        reader = _model_reader(engine.model, folder)
        needed = [shard for _, shard in shards if shard.name not in keys_left_out_of_saves(engine.model)]
    else:
        reader = _adapter_reader(cast(AdaptedModel, model), folder)
        needed = [shard for parameter, shard in shards if parameter.requires_grad and shard.is_primary]
    check_shapes(reader, needed, folder)
    return partial(engine.read_weights, reader)


def _model_reader(model: PreTrainedModel, folder: Path) -> Reader:
    reader = open_weights(str(folder), {})
    if isinstance(reader, SplitReader):
        return reader
    return ConvertedReader(reader, meta_twin(model))


def _adapter_reader(model: AdaptedModel, folder: Path) -> Reader:
    if (folder / TRAINED.manifest).is_file():
        return SplitReader(folder / TRAINED.manifest)
    outline = Outline(model.get_base_model(), model.peft_config[model.active_adapter], model.active_adapter)
    source = outline.subfolder(folder)
    if not (source / peft.utils.CONFIG_NAME).is_file():
        raise FileNotFoundError(f"The model has an adapter, and {source} has none.")
    values = outline.read(str(source), peft.load_peft_weights(str(source), "cpu"))
    return _InMemory({shard.name: values[key] for key, (_, shard) in model.by_whole_name().items() if key in values})


class _InMemory(Reader):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__([])
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def open(self, name: str) -> AbstractContextManager[Tensor]:
        return nullcontext(self._tensors[name])
