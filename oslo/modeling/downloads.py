"""Opens a source's weights, after filling the Hub's cache with all that loading it will read."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from oslo.checkpoint.hub import commit_of, pinned
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import open_weights
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.machines import once_on_each_machine, patiently
from oslo.modeling.configs import LoadOptions, asked_config, read_generation_config


def download(source: str, arguments: Mapping[str, Any]) -> None:
    """For a process that is about to start ranks. `arguments` are those of `from_pretrained_with_parallel`."""
    options = LoadOptions.take_from(dict(arguments))
    options.hub = pinned(source, options.hub)
    _open(source, options, asked_config(source, options, {})[0])


def open_together(source: str, options: LoadOptions, config: PreTrainedConfig, world: Axis) -> Reader:
    """The source's weights, which the first rank of each machine downloads. Call it on every rank."""
    if os.path.exists(source):
        with failing_together(world):
            return open_weights(source, options.hub, options.variant, options.use_safetensors, config)
    commits = set(all_gather_objects(commit_of(options.hub), world)) - {None}
    if len(commits) > 1:
        raise OSError(
            f"The ranks have found different commits of {source}: {' and '.join(sorted(commits))}. "
            "Pass one of them as revision."
        )
    once_on_each_machine(partial(_open, source, options, config), world)
    return patiently(partial(_open, source, options, config), world)  # containers of one machine may share no cache


def _open(source: str, options: LoadOptions, config: PreTrainedConfig) -> Reader:
    read_generation_config(source, options, {})
    return open_weights(source, options.hub, options.variant, options.use_safetensors, config)
