"""Finds out on a tiny model whether a config gives its usual logits when completions share their prompt."""

import inspect

import torch
from transformers import PreTrainedModel

from oslo import call_context
from oslo.compat.transformers_private import attention_implementation
from oslo.families import anatomy_of, tiny
from oslo.families.answer import require
from oslo.families.harness import probe
from oslo.fusion.fuse import fuse
from oslo.inference.flat_probe import prepare_for_flat_batches
from oslo.kernels.attention_interface import route_all_to_entry
from oslo.kernels.closeness import is_close
from oslo.mixers import blocks_of
from oslo.mixers.recurrent.mixer import RecurrentMixer
from oslo.mixers.rows import follow_rows
from oslo.mixers.shared_prompts import Segment
from oslo.runtime.context_probe import text_attention
from oslo.runtime.masks import shared_prompts_of
from oslo.runtime.state import ParallelModel

_TOLERANCE = 1e-4
_PADDING = 2  # tokens on the left of the tiny prompt
_SPLIT = 7  # where its completions start


def prepare_for_shared_prompts(model: ParallelModel) -> None:
    """A trial. It leads the model's attention and recurrences to where a flat batch finds them, as the engine does."""
    chosen = attention_implementation(model.config.get_text_config())
    require(chosen in ("sdpa", "eager"), f"its attention is {chosen}")
    require("position_ids" in inspect.signature(model.forward).parameters, "it takes no position ids")
    prepare_for_flat_batches(model)
    answer = _shares_unfused(model)
    if not answer and model._replaced_classes:
        answer = _shares_fused(model)
    require(answer, answer.reason)


@probe
def _shares_unfused(model: PreTrainedModel) -> None:
    _compare(tiny.like(model, attn_implementation=text_attention(model.config)), fuses=False)


@probe
def _shares_fused(model: PreTrainedModel) -> None:
    _compare(tiny.like(model, attn_implementation=text_attention(model.config)), fuses=True)


def _compare(small: PreTrainedModel, fuses: bool) -> None:
    """Two completions of a padded prompt. Both are longer than the tiny model's window."""
    input_ids = tiny.padded_tokens(small, "right")["input_ids"][:1].repeat(2, 1)
    input_ids[1, _SPLIT:] = input_ids[1, _SPLIT:].flip(0)
    positions = torch.arange(tiny.LENGTH).expand(2, -1)
    expected = small(input_ids=input_ids, attention_mask=(positions >= _PADDING).long(), use_cache=False).logits

    anatomy = anatomy_of(small)
    blocks = blocks_of(anatomy)
    stateful = [mixer for block in blocks for mixer in block.mixers if mixer.follows_rows]
    require(all(isinstance(mixer, RecurrentMixer) for mixer in stateful), "it keeps a state that is no recurrence's")
    follow_rows(anatomy, blocks)
    if fuses:
        fuse(small, blocks, None, {})
    else:
        for block in anatomy.local_blocks:
            route_all_to_entry(block)

    is_kept = positions >= torch.tensor([[_PADDING], [_SPLIT]])
    starts = torch.zeros_like(positions)
    starts[0, _PADDING], starts[:, _SPLIT] = Segment.PROMPT, Segment.COMPLETION
    input_ids, positions, starts, expected = (x[is_kept][None] for x in (input_ids, positions, starts, expected))
    rows, masks = shared_prompts_of(small, starts, tiny.CPU)
    with call_context.using(rows=rows):
        found = small(input_ids=input_ids, position_ids=positions, attention_mask=masks, use_cache=False).logits
    require(is_close(found, expected, _TOLERANCE), "its logits change without the padding or the prompt's copies")
