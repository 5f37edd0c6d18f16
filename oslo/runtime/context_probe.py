"""Finds out on a tiny model, in one process, whether context ranks would give a config's usual answer.

The model first runs whole rows under the masks that context ranks use, and each attention's inputs and output are
recorded. It then runs the later half of each row alone. If tokens meet only in attention, that half brings the same
inputs to each attention, and given the recorded outputs it ends in the same hidden states.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo import call_context
from oslo.compat import source
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import attention_implementation
from oslo.distributed.axis import Axis
from oslo.families import anatomy_of, tiny, verified
from oslo.families.anatomy import Anatomy
from oslo.families.switches import switches_of
from oslo.kernels.attention_interface import uses_interface
from oslo.kernels.attention_mask import AttentionMask
from oslo.parallel.context.attention import ContextMask
from oslo.parallel.context.decoder import decoder_of, split_context
from oslo.parallel.context.tokens import TokenParts
from oslo.runtime.mask_probe import tiny_model_with_window
from oslo.runtime.masks import has_known_layers
from oslo.runtime.split_rows import check_implementation, split_rows

_MIXES_TOKENS = "it mixes tokens outside attention, or takes their positions from elsewhere than position_ids"
_probed: dict[tuple[type, str, str], str | None] = {}  # by a model's class, its config's switches and its attention


class _Obstacle(Exception):
    """Something in a model that context ranks cannot run. The message is the reason for the refusal."""


def check_context(anatomy: Anatomy) -> None:
    """Raises if context ranks cannot divide the rows of the whole model."""
    model = anatomy.model
    check_implementation(model)
    if reason := _obstacle_in_config(anatomy) or _obstacle_in_tiny_model(model):
        raise ValueError(f"Context ranks cannot divide the rows of a {model.config.model_type} model: {reason}.")


def _obstacle_in_config(anatomy: Anatomy) -> str | None:
    config = anatomy.model.config
    if len(anatomy.stacks) != 1 or config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it is not one stack of causal blocks"
    if anatomy.has_layerdrop:
        return "with layerdrop, they would run different blocks"
    if not has_known_layers(config):
        kinds = ", ".join(sorted(set(config.get_text_config().layer_types)))
        return f"it has other layers than full and sliding-window attention ({kinds})"
    # This may change the answer only at lengths that no tiny model has, as a temperature by position does.
    modules = (module for block in anatomy.local_blocks for module in block.modules())
    if any(uses_interface(module) and source.mentions(module, "arange") for module in modules):
        return "its attention numbers the tokens itself, and does not go by position_ids"
    return None


def _obstacle_in_tiny_model(model: PreTrainedModel) -> str | None:
    cls = original_classes(type(model))[0]
    implementation = attention_implementation(model.config.get_text_config())
    key = (cls, switches_of(model.config), implementation)
    if key not in _probed:
        with tiny.undisturbed():
            _probed[key] = _probe(cls, model.config, implementation)
    return _probed[key]


@torch.no_grad()
def _probe(cls: type[PreTrainedModel], config: PreTrainedConfig, implementation: str) -> str | None:
    try:
        model = tiny_model_with_window(cls, config, implementation)
        decoder = decoder_of(anatomy_of(model))
        batches = [tiny.padded_tokens(model, side) | {"use_cache": False} for side in ("left", "right")]
        expected = [decoder(**batch)[0] for batch in batches]
    except Exception:  # the check at loading refuses such a config, unless the sweep has passed it
        return None if verified.was_swept(config) else "it does not run at a tiny size, where oslo would try it"
    try:
        split_context(anatomy_of(model), None)
        for batch, plain in zip(batches, expected, strict=True):
            _compare(model, batch, plain)
    except _Obstacle as obstacle:
        return str(obstacle)
    except Exception:
        return "it builds its masks or positions in a way of its own, which fails on a part of a row"
    return None


@dataclass(frozen=True)
class _LoneParts(TokenParts):
    """One rank's part, with no other rank to gather from."""

    def gather(self, part: Tensor) -> Tensor:
        return part


def _parts(rank: int, ranks: int) -> TokenParts:
    return _LoneParts(Axis(cast(Any, None), tuple(range(ranks)), rank), tiny.LENGTH)


class _RecordingMask(ContextMask):
    """On whole rows, notes each attention's queries, keys, values and output. On a part, gives that output back."""

    calls: ClassVar[list[tuple[Tensor, ...]]] = []

    def build(self) -> Tensor:
        raise _Obstacle("it computes with its attention mask itself, and not through transformers' attention interface")

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, *options: Any) -> Tensor:
        if self.parts.axis.size == 1:
            output = self.over_whole_rows(module, mask, *options)(q, k, v)
            self.calls.append((q, k, v, output))
            return output
        own = slice(self.parts.own.start, None)
        *inputs, output = self.calls.pop(0)
        if not all(_is_close(part, whole[:, :, own]) for part, whole in zip((q, k, v), inputs, strict=True)):
            raise _Obstacle(_MIXES_TOKENS)
        return output[:, own]


def _compare(model: PreTrainedModel, batch: dict[str, Any], plain: Tensor) -> None:
    """`plain` has the hidden states that the model gave the batch before the context pass."""
    _RecordingMask.calls.clear()
    whole = _hidden_states(model, batch, _parts(0, 1))
    if not _RecordingMask.calls:
        raise _Obstacle("none of its blocks goes through transformers' attention interface")
    if not _is_close(whole, plain):
        raise _Obstacle("it is not causal, or reads its padding mask outside attention")
    later = _parts(1, 2)
    if not _is_close(_hidden_states(model, batch, later), plain[:, later.own.start :]):
        raise _Obstacle(_MIXES_TOKENS)


def _hidden_states(model: PreTrainedModel, batch: dict[str, Any], parts: TokenParts) -> Tensor:
    split = split_rows(model, batch, parts, tiny.CPU, scores_only=False, mask_class=_RecordingMask)
    with call_context.using(split_rows=split):
        return decoder_of(anatomy_of(model))(**batch)[0]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())
