"""How the model that gets an adapter differs from the checkpoint that the adapter will name as its base."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from oslo.checkpoint.adapter_record import LOCATION, BaseRecord
from oslo.checkpoint.hub import asked_revision
from oslo.checkpoint.origin import origin_of
from oslo.compat.mixins import original_classes
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.shard import local_shards
from oslo.modeling.build import outline
from oslo.modeling.configs import changes_from, fields_of
from oslo.runtime.state import ParallelModel


@dataclass(frozen=True)
class SourceModel:
    """
    Attributes:
        location: the checkpoint's `revision`, `subfolder` and `variant`, where they were given.
        config: its config's fields. None if the model has no checkpoint. If that cannot be read it has none, and so
            all of the model's count as changed.
        new_weights: the model's parameters that the checkpoint lacks, or has in another shape.
    """

    location: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    new_weights: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: ParallelModel) -> "SourceModel":
        """Call it on every rank, before the adapter is added."""
        origin = origin_of(model)
        if not origin.source:
            return cls()
        options = origin.hub | {"variant": origin.variant}
        asked = options | {"revision": asked_revision(origin.hub)}
        location = {name: str(asked[name]) for name in LOCATION if asked.get(name)}
        world = model._placed().mesh.world
        found = _config_and_shapes(model, origin.source, options) if world.rank == 0 else None
        found = all_gather_objects(found, world)[0]
        if found is None:
            return cls(location, {}, origin.new_weights)
        config, shapes = found
        # A model that was loaded by transformers and then resized has no other trace of that.
        shards = [shard for parameter, shard in local_shards(model).items() if _is_unquantized(parameter)]
        reshaped = [shard.name for shard in shards if shapes.get(shard.name) != shard.shape]
        return cls(location, config, origin.new_weights.union(*all_gather_objects(reshaped, world)))

    def record_for(self, model: PreTrainedModel) -> BaseRecord:
        changes = {} if self.config is None else changes_from(self.config, model.config)
        changed_base = model.name_or_path if origin_of(model).has_merged_adapter else None
        return BaseRecord(location=self.location, config=changes, changed_base=changed_base)


def _is_unquantized(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() and not hasattr(parameter, "quant_state")


def _config_and_shapes(
    model: PreTrainedModel, source: str, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]] | None:
    try:
        pristine = outline(lambda config: original_classes(type(model))[0], source, options)
    except Exception:  # the adapter can be trained all the same, and the other ranks are waiting
        return None
    parameters = pristine.named_parameters(remove_duplicate=False)
    return fields_of(pristine.config), {name: tuple(parameter.shape) for name, parameter in parameters}
