"""Finds out on a tiny model whether a config gives its usual logits in a flat batch, and prepares a model for those."""

import inspect

import torch
from transformers import PreTrainedModel

from oslo.compat.peft import without_adapters
from oslo.families import anatomy_of, tiny
from oslo.families.answer import require
from oslo.families.harness import probe
from oslo.fusion.fuse import fuse
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import trial_chunk
from oslo.kernels.attention_interface import route_all_to_entry
from oslo.kernels.closeness import is_close
from oslo.mixers import blocks_of
from oslo.mixers.attention.fused import FusedSoftmax
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT
from oslo.mixers.rows import follow_rows
from oslo.runtime.context_probe import text_attention
from oslo.runtime.masks import has_known_layers
from oslo.runtime.state import ParallelModel

_TOLERANCE = 1e-4


def prepare_for_flat_batches(model: ParallelModel) -> None:
    """Leads the model's attention and recurrences to where a flat batch finds them. Other calls' results stay.

    It is a trial, which leaves a model that cannot take such batches as it is.
    """
    require(not model.config.is_encoder_decoder, "it is an encoder-decoder")
    require("cache" in inspect.signature(model.forward).parameters, "it takes no cache")
    require(has_known_layers(model.config), "it has a kind of layer for which oslo has no pages")
    answer = _runs_unfused(model)
    if not answer and model._replaced_classes:  # fused attention needs nothing of the model's own code
        answer = _runs_fused(model)
    require(answer, answer.reason)
    with without_adapters(model):
        if model._following is None:
            anatomy = anatomy_of(model)
            model._following = follow_rows(anatomy, blocks_of(anatomy))
        _route_attention(model)


def _route_attention(model: PreTrainedModel) -> None:
    for block in anatomy_of(model).local_blocks:
        if not any(isinstance(module, FusedSoftmax) for module in block.modules()):
            route_all_to_entry(block)


@probe
def _runs_unfused(model: PreTrainedModel) -> None:
    _compare(tiny.like(model, attn_implementation=text_attention(model.config)), fuses=False)


@probe
def _runs_fused(model: PreTrainedModel) -> None:
    _compare(tiny.like(model, attn_implementation=text_attention(model.config)), fuses=True)


def _compare(small: PreTrainedModel, fuses: bool) -> None:
    """Reads two prompts side by side, in two steps. Both are longer than the tiny model's window."""
    prompts = tiny.padded_tokens(small, "right")["input_ids"][:2, : tiny.LENGTH - 2]
    expected = small(input_ids=prompts).logits
    anatomy = anatomy_of(small)
    blocks = blocks_of(anatomy)
    follow_rows(anatomy, blocks)
    if fuses:
        fuse(small, blocks, None, {})
    _route_attention(small)

    runner = FlatRunner(small, Adapters(small, {}))
    runner.storage.resize({WHOLE_CONTEXT: 2, STATES: 2})
    for spans in ([slice(0, 1), slice(0, 5)], [slice(1, None), slice(5, None)]):
        chunks = [trial_chunk(row, prompts[row, span].tolist(), span.start) for row, span in enumerate(spans)]
        found = runner.run([chunk._replace(scores_prompt=True, prompt_length=tiny.LENGTH) for chunk in chunks])
        alone = torch.cat([expected[row, span] for row, span in enumerate(spans)])
        require(is_close(found, alone, _TOLERANCE), "its logits change when requests share a row")
