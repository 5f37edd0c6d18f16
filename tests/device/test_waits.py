"""A step never makes the host wait for the device, and a generated token does so once."""

import pytest
import torch

import oslo
from tests.support import models
from tests.support.device import generate, simulated
from tests.support.models import Layout
from tests.support.ranks import in_new_process

LLAMA = "LlamaForCausalLM"
# Flash attention needs heads whose size is a multiple of 8.
SIZES = {LLAMA: {"hidden_size": 48}, "GPT2LMHeadModel": {}}


def batches(name):
    ids = models.tokens(8)["input_ids"]
    return {
        "whole rows": {"input_ids": ids, "labels": ids},
        "right padding": models.labelled(name, 8, side="right"),
        "both sides": models.labelled(name, 8),
        "packed": {"input_ids": ids, "labels": ids, "position_ids": torch.arange(9).repeat(8, 1) % 4},
    }


def waits_in_steps(name, layout, rank):
    with simulated(name, layout, rank, **SIZES[name]) as (model, waits):
        for batch in batches(name).values():
            oslo.forward_backward(model, use_cache=False, **batch)
            model.clip_grad_norm_(1.0)
        assert all(parameter.grad is not None for parameter in model.parameters())
        during_steps = list(waits.places)
        float(model.clip_grad_norm_(1.0))
        return during_steps, len(waits.places) - len(during_steps)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(
    ("layout", "rank"),
    [
        (Layout(1, 1), 0),
        (Layout(2, 1), 1),
        (Layout(1, 2), 0),
        (Layout(1, 2), 1),
        (Layout(1, 2, schedule="zero_bubble"), 0),
        (Layout(1, 1, context=2), 1),
    ],
    ids=str,
)
def test_a_step_on_a_batch_from_the_host_never_waits(name, layout, rank):
    during_steps, for_reading_the_norm = in_new_process(waits_in_steps, name, layout, rank)
    assert during_steps == []
    assert for_reading_the_norm == 1


def waits_for_two_more_tokens(layout, rank, is_padded):
    prompts = models.tokens(3, 6, side="left") if is_padded else {"input_ids": models.tokens(1, 6)["input_ids"]}
    with simulated(LLAMA, layout, rank, num_hidden_layers=2, **SIZES[LLAMA]) as (model, waits):
        counts = []
        for tokens in (2, 4):
            waits.places.clear()
            generate(model, prompts, tokens)
            counts.append(len(waits.places))
        return counts[1] - counts[0], waits.places


@pytest.mark.parametrize("is_padded", [False, True], ids=["one row", "padded rows"])
@pytest.mark.parametrize(("layout", "rank"), [(Layout(1, 1), 0), (Layout(2, 1), 0), (Layout(1, 2), 1)], ids=str)
def test_a_generated_token_waits_at_most_once(layout, rank, is_padded):
    count, places = in_new_process(waits_for_two_more_tokens, layout, rank, is_padded)
    assert count <= 2, places
