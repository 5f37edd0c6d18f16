"""A probe answers yes, no or unknown, and only a yes is true."""

import math
from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

from oslo.families import tiny
from oslo.families.answer import Answer, ask, must_run, require
from oslo.families.harness import probe, remembered
from oslo.kernels.closeness import difference, is_close
from tests.support import models


def raising(error):
    with must_run("it crashes"):
        raise error


def test_the_way_in_which_a_trial_ends_is_its_answer():
    answers = [ask(len, "abc"), ask(require, False, "it differs"), ask(lambda: 1 / 0)]
    assert answers == [
        Answer("yes", finding=3),
        Answer("no", "it differs"),
        Answer("unknown", "ZeroDivisionError: division by zero"),
    ]
    assert [bool(answer) for answer in answers] == [True, False, False]
    assert ask(raising, IndexError()) == Answer("no", "it crashes")
    assert ask(raising, torch.OutOfMemoryError()).kind == "unknown"


def test_an_unknown_is_asked_again_and_a_yes_is_not():
    trial = mock.Mock(side_effect=[MemoryError(), 1, 2])
    assert [remembered(trial, trial).finding for _ in range(3)] == [None, 1, 1]


def test_a_probe_runs_once_for_each_set_of_switches_and_afresh_for_patched_code(monkeypatch):
    asked = []

    @probe
    def is_causal(model):
        asked.append(model)
        small = tiny.like(model)
        tokens = tiny.padded_tokens(small, "right")["input_ids"]
        require(is_close(small(tokens[:, :4]).logits, small(tokens).logits[:, :4]), "a token sees later ones")

    model = models.plain("LlamaForCausalLM")
    assert is_causal(model) and is_causal(models.plain("LlamaForCausalLM", intermediate_size=24)) and len(asked) == 1
    assert is_causal(models.plain("LlamaForCausalLM", is_causal=False)).kind == "no"
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.flip(1))
    assert is_causal(model) == Answer("no", "a token sees later ones")


@pytest.mark.parametrize(
    ("found", "expected", "size"),
    [
        ([1.0, -math.inf], [2.0, -math.inf], 0.5),
        ([0.0], [0.0], 0),
        ([math.nan], [math.nan], math.inf),
        ([1.0], [math.inf], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_a_difference_is_relative_and_never_nan(found, expected, size):
    assert difference(torch.tensor(found), torch.tensor(expected)) == size
