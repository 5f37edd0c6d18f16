"""The options of TRL's trainers that cannot work with a parallel model. Every rank raises."""

import os
from collections.abc import Mapping
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from oslo.compat import trl_private
from oslo.distributed.collectives import all_gather_objects
from oslo.integrations.trl.reference import layout_of
from oslo.parallel.data.engine import mesh_of
from oslo.runtime.state import ParallelModel

# For each option that is refused whenever it is set: the reason, and the way out.
_OPTIONS = {
    "use_vllm": (
        "TRL would send vLLM this rank's slices as whole weights",
        "Leave it out. Completions then come from oslo's engine, on the weights that train",
    ),
    "cast_lm_head_to_fp32": ("TRL would replace the sharded head's code", "Leave it out, or train with bf16=False"),
    "activation_offloading": (
        "its hooks on the head would make the model build all the logits",
        "Use activation_checkpointing",
    ),
}


def _refusal(what: str, reason: str, way_out: str) -> ValueError:
    return ValueError(f"{what} does not work with this parallel model: {reason}. {way_out}.")


def check_trainer(trainer_class: type, model: ParallelModel) -> None:
    if model._is_sharded and trl_private.gathers_over_processes(trainer_class):
        raise _refusal(
            trainer_class.__name__,
            "TRL's code for it gathers over all the processes, and would count each of a replica's ranks",
            "Use one of oslo.trl's trainers, or only replicas",
        )


def check_arguments(arguments: Mapping[str, Any], model: ParallelModel) -> None:
    """Takes a trainer's arguments by name, and the parallel model without its adapter."""
    config = arguments.get("args")
    for name, why in _OPTIONS.items():
        if getattr(config, name, False):
            raise _refusal(f"The option {name}", *why)

    template = getattr(config, "chat_template_path", None)
    if template is not None and not (os.path.isfile(template) and template.endswith((".jinja", ".j2"))):
        raise _refusal(
            f"chat_template_path={template!r}",
            "TRL would resize the embedding for that model's tokens",
            "Give a .jinja file, and add any tokens with resize_token_embeddings while loading",
        )
    if arguments.get("ref_model") is not None:
        _check_reference(arguments["ref_model"], model, getattr(config, "sync_ref_model", False))


def _check_reference(reference: ParallelModel, model: ParallelModel, is_synced: bool) -> None:
    """A whole model on every rank will do, unless TRL is to mix the policy's weights into it."""
    if getattr(reference, "mpu", None) is None:
        is_usable = not is_synced
    elif is_synced:
        is_usable = layout_of(reference) == layout_of(model)
    else:
        is_usable = set(mesh_of(reference).replica.ranks) <= set(mesh_of(model).replica.ranks)
    if not all(all_gather_objects(is_usable, mesh_of(model).world)):
        raise _refusal("A ref_model at another layout", "their ranks do not match", "Load it alike, or leave it out")


def check_head(model: ParallelModel) -> None:
    """TRL refuses an adapter on the head, but only on the stage that has it."""
    is_adapted = isinstance(model.get_output_embeddings(), BaseTunerLayer)
    if any(all_gather_objects(is_adapted, mesh_of(model).world)):
        raise ValueError("TRL's trainers take no adapter on the head. Remove lm_head from target_modules.")
