"""The native step that takes one token through a whole block."""

import pytest
import torch
from torch import nn

from tests.fusion.test_fuse import Adapted, doubled
from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import CPU_BUILDS, Recorder, library_of
from tests.support.models import LANGUAGE_MODELS

families = pytest.mark.parametrize("name", LANGUAGE_MODELS)
pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")


def pair(name, **overrides):
    return models.drop_in(name, **overrides).fuse().eval(), models.plain(name, **overrides).eval()


@torch.no_grad()
def logits(model, rows=3):
    """Of six tokens, fed one at a time after a left-padded prompt."""
    batch, cache, steps = models.tokens(rows, 12, side="left"), None, []
    for start, stop in [(0, 6), *((at, at + 1) for at in range(6, 12))]:
        ids, mask = batch["input_ids"][:, start:stop], batch["attention_mask"][:, :stop]
        output = model(ids, attention_mask=mask, cache=cache, use_cache=True)
        cache = output.past_key_values
        steps.append(output.logits[:, -1])
    return torch.stack(steps[1:]).double()


@families
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_each_block_is_one_step_and_gives_the_logits_of_transformers(build, rows, name):
    ours, theirs = pair(name, **{"attention_bias": True, "mlp_bias": True} if "Llama" in name else {})
    with Recorder(library_of(build)) as kernels:
        assert_same([logits(ours, rows)], truth := logits(theirs, rows))
        assert (logits(ours.bfloat16(), rows) - truth).norm() < 2 * (logits(theirs.bfloat16(), rows) - truth).norm()
    assert kernels.counts["BlockStep"] == 2 * 6 * 4 and kernels.counts["attention_forward"] == 2 * 4


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_no_hooked_or_wrapped_module_is_bypassed(name):
    for path, layer in models.plain(name).named_modules():
        if ".1." not in f"{path}.":
            continue
        for wraps in {False, getattr(layer, "weight", torch.empty(0)).ndim == 2}:
            ours, theirs = pair(name)
            for model in (ours, theirs):
                module = model.get_submodule(path)
                model.set_submodule(path, Adapted(module).eval()) if wraps else module.register_forward_hook(doubled)
            assert_same([logits(ours)], logits(theirs), where=path)


def test_dropout_that_is_switched_on_alone_takes_effect():
    ours, theirs = pair("GPT2LMHeadModel", resid_pdrop=1.0)
    for model in (ours, theirs):
        model.transformer.h[1].mlp.dropout.train()
    assert_same([logits(ours)], logits(theirs))


@families
def test_weights_that_are_replaced_or_strided_are_used(name):
    ours, theirs = pair(name)
    logits(ours)
    for model in (ours, theirs):
        for index, layer in enumerate(module for module in model.modules() if hasattr(module, "weight")):
            weight = torch.stack([0.9 * layer.weight.detach()] * (1 + (index % 11 == 3)), dim=-1)[..., 0]
            layer.weight = nn.Parameter(weight)
    assert_same([logits(ours)], logits(theirs))


@torch.no_grad()
def test_a_mask_or_a_weight_that_does_not_fit_is_an_error():
    model, ids = pair("LlamaForCausalLM")[0], torch.ones(2, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="mask does not fit"):
        model(ids, attention_mask=torch.zeros(2, 1, 1, 5))
    model.model.layers[0].mlp.down_proj.weight = nn.Parameter(torch.zeros(36, 99))
    with pytest.raises(ValueError, match="Cannot multiply"):
        model(ids)
