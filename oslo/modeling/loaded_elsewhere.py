"""The origin of a model that transformers has loaded, which keeps no more of its source than the name."""

import copy
import warnings
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from oslo.checkpoint import load
from oslo.checkpoint.converted_reader import ConvertedReader
from oslo.checkpoint.origin import Origin
from oslo.checkpoint.published import Naming
from oslo.checkpoint.source import open_weights
from oslo.checkpoint.survey import survey
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import build_on_meta, used_conversions
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects
from oslo.modeling.configs import read_config
from oslo.quantization.config import fields_in

_FROM_THE_CACHE = {"local_files_only": True}
_TENSORS_COMPARED = 8


def trace_origin(model: PreTrainedModel, world: Axis) -> Origin:
    """Takes the whole model. Call it on every rank.

    A save gives back the source's other tensors only if the name still leads to the weights that the model has.
    """
    source = model.name_or_path if used_conversions(model) is not None else None
    bare = Origin(Naming.of(model), source)
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    found = _survey(model, source) if source and not is_quantized else None
    if not all(all_gather_objects(found is not None, world)) or found is None:
        return bare
    if all(all_gather_objects(_has_the_weights(model, found), world)):
        found.weights.release_memory()
        return found
    if found.weights.carried.shapes and world.rank == 0:
        first, *others = found.weights.carried.shapes
        warnings.warn(
            f"The model's weights are not those that {source} has now, so its {first} and {len(others)} more tensors "
            "will not be saved with the model. from_pretrained_with_parallel keeps them.",
            stacklevel=4,
        )
    return bare


def _survey(model: PreTrainedModel, source: str) -> Origin | None:
    try:
        config = read_config(source, _FROM_THE_CACHE, None, {})[0]
        if fields_in(config):  # transformers has widened it
            return None
        stored = open_weights(source, _FROM_THE_CACHE, config=config)
        twin = build_on_meta(original_classes(type(model))[0], copy.deepcopy(model.config), dtype=model.dtype)
        matching = load.match(twin, ConvertedReader(stored, twin), (), ignore_mismatch=True)
    except (OSError, ValueError, TypeError):  # it is no longer there, or the class needs more than a config
        return None
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else stored.dtype()
    return replace(survey(twin, matching, config), source=source, dtype=dtype, new_weights=frozenset())


def _has_the_weights(model: PreTrainedModel, origin: Origin) -> bool:
    """Judged by the first rows of a few matrices, which differ if the model came from another revision."""
    weights, own = origin.weights, model.state_dict()
    reader = weights.reader
    assert isinstance(reader, ConvertedReader)
    names = [name for name, entry in weights.entries.items() if name in own and not reader.is_built(entry)]
    names = [name for name in names if own[name].ndim == 2]
    sample = names[:: max(1, len(names) // _TENSORS_COMPARED)]
    first_rows = {name: next(reader.blocks_of_rows(weights.entries[name])) for name in sample}
    return bool(sample) and all(
        torch.equal(rows.to(own[name].dtype), own[name][: len(rows)].cpu()) for name, rows in first_rows.items()
    )
