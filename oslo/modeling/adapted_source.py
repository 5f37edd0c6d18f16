"""A source that has an adapter stands for its base with that adapter on top, as it does in transformers."""

from collections.abc import Mapping
from typing import Any

import oslo
from oslo.adapters.base import adapter_folder, base_and_arguments
from oslo.checkpoint.hub import hub_options_in, without
from oslo.checkpoint.source import base_of_adapter
from oslo.distributed.layout import Layout
from oslo.modeling.load_options import AS_BASE


def has_adapter(source: str, arguments: Mapping[str, Any]) -> bool:
    """Whether `from_pretrained_with_parallel` puts an adapter on the model, given these arguments."""
    hub = without(hub_options_in(arguments), "force_download")
    return AS_BASE not in arguments and base_of_adapter(source, hub) is not None


def checkpoint_behind(source: str, arguments: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The source and the arguments that load the model without its adapter, if it has one."""
    return base_and_arguments(source, arguments) if has_adapter(source, arguments) else (source, dict(arguments))


def load_with_adapter(cls: Any, source: str, arguments: dict[str, Any]) -> Any:
    """The adapter is frozen, as transformers leaves it. Call it on every rank."""
    folder = adapter_folder(source, hub_options_in(arguments), Layout.take_from(dict(arguments)).mesh().world)
    base, base_arguments = base_and_arguments(source, arguments)
    model = cls.from_pretrained_with_parallel(base, **base_arguments)
    return oslo.load_peft_model(model, folder, arguments.get("adapter_name", "default"))
