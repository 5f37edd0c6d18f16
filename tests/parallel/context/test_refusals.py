"""Models whose tokens meet outside the one attention entry are found before any rank is needed."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from oslo.compat.transformers_private import build_on_meta
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.modeling.passes import check_layout
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.support import models


def check(model):
    with verified.checking():  # so that the probe answers, and not the sweep
        check_layout(model, Layout(context_parallel_size=2))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mamba", "carries a state along the row"),
        ("jamba", "carries a state along the row"),
        ("rwkv", "none of its blocks goes through|fails on a part"),
        ("bloom", "builds its masks or positions in a way of its own"),
        ("gpt_neo", "computes with its attention mask itself"),
        ("t5 (encoder-decoder)", "not one stack of causal blocks"),
    ],
)
def test_families(model_type, reason):
    config = default_config(model_type)
    with pytest.raises(ValueError, match=reason):
        check(build_on_meta(class_for(config), config))


class SmoothedMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x + torch.nn.functional.pad(x, (0, 0, 1, -1)))  # adds the token before


class Smoothed(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].mlp = SmoothedMlp(config)


def test_a_convolution_that_the_config_does_not_mention():
    config = models.config_for("LlamaForCausalLM", hidden_size=48, head_dim=8)
    check(transformers.LlamaForCausalLM(config))
    with pytest.raises(ValueError, match="mixes tokens outside attention"):
        check(Smoothed(config))


def test_flex_attention():
    with pytest.raises(ValueError, match='attn_implementation="flex_attention"'):
        check(models.plain("LlamaForCausalLM", attn_implementation="flex_attention"))
