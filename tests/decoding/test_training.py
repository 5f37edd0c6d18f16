"""A model that is being trained answers by the native step: under autocast, with LoRA, and while FSDP2 holds it."""

from unittest import mock

import peft
import pytest
import torch

import oslo
from oslo.decoding import model as model_step
from oslo.decoding.install import free_copies
from oslo.inference.local import answer_all
from oslo.inference.request import Request
from tests.decoding.support import fused, logits, native_calls, plain, relative_error
from tests.inference.test_batching import alone

REQUESTS = [Request(key, [5 + key, 6, 7], 4, group=key) for key in range(9)]


def with_lora(model, get_peft_model):
    """peft keeps the adapters in fp32."""
    torch.manual_seed(0)
    return get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)).eval()


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("by_block", [False, True])
def test_under_autocast_the_step_is_as_close_to_fp32_as_transformers(has_lora, by_block):
    ours, theirs = fused("qwen3"), plain("qwen3")
    truth = logits(with_lora(plain("qwen3"), peft.get_peft_model) if has_lora else theirs)
    if has_lora:
        ours = with_lora(ours.bfloat16(), oslo.get_peft_model)
        theirs = with_lora(theirs.bfloat16(), peft.get_peft_model)
    with torch.autocast("cpu"), native_calls() as calls:
        errors = [relative_error(logits(model, output_hidden_states=by_block), truth) for model in (ours, theirs)]
    assert set(calls) == {"hidden" if by_block else "logits"} and 1e-4 < errors[0] < 1.5 * errors[1]


def rollouts(options):
    """The answers before and after the weights change, and how often the outline was looked for in the second."""
    model = oslo.parallelize(plain("llama"), **options).fuse().train()
    found = []
    for _ in range(2):
        with (
            native_calls() as calls,
            mock.patch.object(model_step, "find_outline", wraps=model_step.find_outline) as finds,
        ):
            found.append([[output.token for output in own] for own in answer_all(model, REQUESTS)])
        assert calls[-4:] == ["logits"] * 4 and model.training
        free_copies(model)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(-1.5)
    return found, finds.call_count


@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {"fsdp": True})], ids=str)
def test_each_rollout_follows_the_weights(ranks, size, options):
    before, after = plain("llama"), plain("llama")
    for parameter in after.parameters():
        parameter.data.mul_(-1.5)
    expected = [[alone(model, request) for request in REQUESTS] for model in (before, after)]
    assert expected[0] != expected[1]
    for found, trials in ranks.run(size, rollouts, options):
        assert found == expected
        assert not trials or options.get("fsdp")  # whose blocks get new attributes each time that they are gathered
