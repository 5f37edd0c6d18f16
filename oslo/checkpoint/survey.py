"""Compares a model with the checkpoint that it is loaded from, to find what a save has to give back."""

import copy
from dataclasses import replace

from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint import load
from oslo.checkpoint.origin import Origin, SourceWeights
from oslo.checkpoint.published import ConvertedReader, Naming, conversions_by_key
from oslo.checkpoint.reader import Reader, Selection
from oslo.checkpoint.split import SplitReader
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import build_on_meta, named_class, set_used_conversions, takes_config


def survey(model: PreTrainedModel, matching: load.Matching, stored_config: PreTrainedConfig) -> Origin:
    """The model's origin, but for where the source is.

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
