"""Runs probes and remembers their answers, and builds the stand-ins for modules that they run.

A probe learns what a model computes by running it on tiny tensors. A new one is a trial (see answer.py) under `@probe`:

    @probe
    def is_causal(model: PreTrainedModel) -> None:
        small = tiny.like(model)
        tokens = tiny.padded_tokens(small, "right")["input_ids"]
        require(is_close(small(tokens[:, :4]).logits, small(tokens).logits[:, :4]), "a token sees later ones")
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from oslo.compat import torch_private
from oslo.compat.mixins import original_classes, with_mixin
from oslo.compat.patches import class_patch
from oslo.compat.transformers_private import attention_implementation
from oslo.families import tiny
from oslo.families.answer import Answer, Finding, ask
from oslo.families.config_fields import switches_of

_answers: dict[Hashable, Answer[Any]] = {}


def remembered(key: Hashable | None, trial: Callable[[], Finding]) -> Answer[Finding]:
    """Asks a trial once in this process, under `tiny.undisturbed` and without gradients.

    Args:
        key: the question and all that its answer depends on. With None, the answer is not kept.
        trial: see answer.py. After an unknown it runs again, since the cause may pass, as want of memory does.
    """
    if key in _answers:
        return _answers[key]
    with tiny.undisturbed(), torch.no_grad():
        answer = ask(trial)
    if key is not None and answer.kind != "unknown":
        _answers[key] = answer
    return answer


def probe(trial: Callable[[Any], Finding]) -> Callable[[PreTrainedModel], Answer[Finding]]:
    """Decorates a trial that takes the user's model and runs a tiny one like it. The result gives its `Answer`."""

    @functools.wraps(trial)
    def answer_for(model: PreTrainedModel) -> Answer[Finding]:
        identity = identity_of(model)
        return remembered(identity and (trial, identity), lambda: trial(model))

    return answer_for


def identity_of(model: PreTrainedModel) -> tuple[type, str, str] | None:
    """What a tiny model shares with this one: its class, switches and attention. None if a patch would be left out."""
    if any(class_patch(module) for module in model.modules()):
        return None
    config = model.config
    return original_classes(type(model))[0], switches_of(config), attention_implementation(config.get_text_config())


def stand_in(
    module: nn.Module,
    substitute: Callable[[str, nn.Module], nn.Module | None] = lambda path, module: None,
    furnish: Callable[[str, nn.Module, nn.Module], None] = lambda path, module, copy: None,
    mixin: type | None = None,
    path: str = "",
) -> nn.Module:
    """A copy that runs the module's own code, in training mode, without its tensors, its hooks or oslo's mixins.

    Args:
        module: the original, which may be sharded or have no weights.
        substitute: takes the path of each module, from the top down, and the module. It returns what is to stand in
            its place, or None to have it copied.
        furnish: takes each copied module's path, the original and the copy, which has its children by then. It gives
            the copy the parameters and buffers that it needs.
        mixin: put in front of the class of each copy.
        path: the path of `module` itself.
    """
    if (replacement := substitute(path, module)) is not None:
        return replacement
    cls = original_classes(type(module))[0]
    copy = torch_private.stand_in(module, with_mixin(mixin, cls) if mixin else cls)
    for name, child in module.named_children():
        copy.add_module(name, stand_in(child, substitute, furnish, mixin, f"{path}.{name}" if path else name))
    furnish(path, module, copy)
    return copy
