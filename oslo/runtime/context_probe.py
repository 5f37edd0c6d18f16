"""Finds out on a tiny model, in one process, whether context ranks would give a config's usual answer.

The model first runs whole rows under the masks that context ranks use, and each mixer's inputs and output are
recorded. It then runs the later half of each row alone. If tokens meet only in those mixers, that half brings the same
inputs to each, and given the recorded outputs it ends in the same hidden states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat import source
from oslo.compat.transformers_private import attention_implementation
from oslo.distributed.axis import Axis
from oslo.families import anatomy_of, tiny, verified
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Mismatch, must_run, require
from oslo.families.block import State
from oslo.families.harness import probe
from oslo.kernels.attention_interface import route_to_entry, uses_interface
from oslo.kernels.closeness import is_close
from oslo.mixers import blocks_of
from oslo.mixers.attention.context import MaskWasRead
from oslo.mixers.heads import Heads, deal_heads
from oslo.mixers.rows import follow_rows, unknown_state
from oslo.parallel.context.decoder import SplitRows, split_context
from oslo.parallel.context.ulysses import TokenParts
from oslo.runtime.masks import has_known_layers
from oslo.runtime.split_rows import check_implementation, split_rows

_MIXES_TOKENS = "it mixes tokens outside attention, or takes their positions from elsewhere than position_ids"
_READS_MASK = "it computes with its attention mask itself, and not through transformers' attention interface"
_TOLERANCE = 1e-4


def check_context(anatomy: Anatomy, size: int, tensor_size: int) -> None:
    """Raises if `size` context ranks cannot divide the rows of the whole model."""
    model = anatomy.model
    check_implementation(model)
    reason = _obstacle_in_config(anatomy) or verified.fault(model.config, "context", _runs_on_a_part(model))
    if reason:
        raise ValueError(f"Context ranks cannot divide the rows of a {model.config.model_type} model: {reason}.")
    for mixer in (mixer for block in blocks_of(anatomy) for mixer in block.mixers if State.BY_TOKEN not in mixer.state):
        dealt = deal_heads(mixer.count, mixer.groups, min(tensor_size, mixer.count)) if mixer.count else []
        if size > (fewest := min((len(own.heads) for own in dealt), default=size)):
            raise ValueError(
                f"context_parallel_size={size} is more than the {fewest} {mixer.unit} that a tensor rank has of "
                f"{mixer.path}, and each context rank needs one."
            )


def _obstacle_in_config(anatomy: Anatomy) -> str | None:
    config = anatomy.model.config
    if len(anatomy.stacks) != 1 or config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it is not one stack of causal blocks"
    if anatomy.has_layerdrop:
        return "with layerdrop, they would run different blocks"
    if not has_known_layers(config, on_context_ranks=True):
        kinds = ", ".join(sorted(set(config.get_text_config().layer_types)))
        return f"it has layers of a kind that they do not know ({kinds})"
    # This may change the answer only at lengths that no tiny model has, as a temperature by position does.
    modules = (module for block in anatomy.local_blocks for module in block.modules())
    if any(uses_interface(module) and source.mentions(module, "arange") for module in modules):
        return "its attention numbers the tokens itself, and does not go by position_ids"
    return unknown_state(blocks_of(anatomy))


def text_attention(config: PreTrainedConfig) -> str | dict[str, str]:
    """The language model's attention as a loading option. A vision tower beside it may not support the same one."""
    text = config.get_text_config()
    chosen = attention_implementation(text)
    return {name: chosen for name in config.sub_configs if getattr(config, name, None) is text} or chosen


@probe
def _runs_on_a_part(model: PreTrainedModel) -> None:
    small = tiny.like(model, attn_implementation=text_attention(model.config))
    route_to_entry(small)
    decoder = anatomy_of(small).decoder
    batches = [tiny.padded_tokens(small, side) | {"use_cache": False} for side in ("left", "right")]
    expected = [decoder(**batch)[0] for batch in batches]
    with must_run("it builds its masks or positions in a way of its own, which fails on a part of a row"):
        anatomy = anatomy_of(small)
        follow_rows(anatomy, blocks_of(anatomy))
        split_context(anatomy, None)
        for batch, plain in zip(batches, expected, strict=True):
            _compare(small, batch, plain)


@dataclass(frozen=True)
class _LoneParts(TokenParts):
    """One rank's part, with no other rank to gather from."""

    def gather(self, part: Tensor) -> Tensor:
        return part


def _parts(rank: int, ranks: int) -> TokenParts:
    return _LoneParts(Axis(cast(Any, None), tuple(range(ranks)), rank), tiny.LENGTH)


class _RecordingRows(SplitRows):
    """On whole rows, notes what each mixer exchanges, and its output. On a part, gives that output back."""

    calls: ClassVar[list[tuple[Tensor, ...]]] = []

    def mix(
        self, compute: Callable[..., Tensor], dealt: list[Heads], by_head: Sequence[Tensor], by_group: Sequence[Tensor]
    ) -> Tensor:
        if self.ranks == 1:
            output = compute(dealt[0], *by_head, *by_group)
            self.calls.append((*by_head, *by_group, output))
            return output
        *inputs, output = (whole[:, self.parts.own.start :] for whole in self.calls.pop(0))
        for part, expected in zip((*by_head, *by_group), inputs, strict=True):
            require(is_close(part, expected, _TOLERANCE), _MIXES_TOKENS)
        return output

    def whole(self, part: Tensor) -> Tensor:
        if self.ranks == 1:
            self.calls.append((part,))
            return part
        (whole,) = self.calls.pop(0)
        require(is_close(part, whole[:, self.own], _TOLERANCE), _MIXES_TOKENS)
        return whole


def _compare(model: PreTrainedModel, batch: Batch, plain: Tensor) -> None:
    """`plain` has the hidden states that the model gave the batch before the context pass."""
    _RecordingRows.calls.clear()
    whole = _hidden_states(model, batch, _parts(0, 1))
    require(_RecordingRows.calls, "none of its blocks goes through transformers' attention interface")
    require(is_close(whole, plain, _TOLERANCE), "it is not causal, or reads its padding mask outside attention")
    later = _parts(1, 2)
    require(is_close(_hidden_states(model, batch, later), plain[:, later.own.start :], _TOLERANCE), _MIXES_TOKENS)


def _hidden_states(model: PreTrainedModel, batch: Batch, parts: TokenParts) -> Tensor:
    split = split_rows(model, batch, parts, tiny.CPU, scores_only=False, kind=_RecordingRows)
    with call_context.using(rows=split):
        try:
            return anatomy_of(model).decoder(**batch)[0]
        except MaskWasRead:
            raise Mismatch(_READS_MASK) from None
