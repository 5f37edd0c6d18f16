"""What is worked out from a module's tree, its source and its answers."""

import warnings
from unittest import mock

import pytest
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import oslo
from oslo import families
from oslo.compat import source
from oslo.families import anatomy_of
from oslo.families.answer import ask
from oslo.families.derivation.mlp import derive_mlp, treats_tokens_alone
from oslo.families.description import Attention, Family
from oslo.families.feed_forward import Experts, FeedForward
from oslo.families.probes import NormFormula, norm_formula
from oslo.mixers import blocks_of
from tests.families.test_verified import tiny
from tests.support import models
from tests.support.compare import assert_same
from tests.support.engines import Recipe, deepspeed_engine


def divisible_bodies(model):
    return [branch.body for branch in blocks_of(anatomy_of(model))[0].walk() if branch.body.count]


def test_the_branches_of_blocks_with_no_written_description():
    attention, experts = divisible_bodies(tiny("qwen3_moe"))
    assert attention.layers == Attention("self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj")
    assert experts == Experts(path="mlp.experts", count=4, chosen=2)
    assert divisible_bodies(tiny("olmo2"))[0].layers.wide_norms == {"q_norm": "q", "k_norm": "k"}
    packed = divisible_bodies(tiny("phi3"))[1]
    assert (packed.columns, packed.row, packed.is_packed, packed.is_plain) == (
        ("gate_up_proj",),
        "down_proj",
        True,
        True,
    )
    assert divisible_bodies(tiny("opt"))[1] == FeedForward(path="", count=80, columns=("fc1",), row="fc2")


def test_a_description_that_is_registered_later_replaces_what_was_derived():
    model = tiny("qwen3")
    assert len(divisible_bodies(model)) == 2
    with mock.patch.dict(families.registered):
        families.register_family(Family(("qwen3",), by_layer=("self_attn",)))
        assert [body.path for body in divisible_bodies(model)] == ["mlp"]


def loss_when_fused_after_zero_3():
    model = oslo.parallelize(models.randomized(tiny("qwen3")))
    engine = deepspeed_engine(model, Recipe("zero3"))
    with warnings.catch_warnings(action="ignore"):  # of the fallbacks that its hooks cause
        model.fuse()
        return oslo.forward_backward(engine, **models.labelled("Qwen3ForCausalLM"))


def test_a_model_can_be_fused_after_zero_3_has_emptied_its_weights(ranks):
    expected = models.randomized(tiny("qwen3"))(**models.labelled("Qwen3ForCausalLM")).loss.detach()
    assert_same(ranks.run(2, loss_when_fused_after_zero_3), expected)


def test_what_runs_before_the_blocks_follows_the_forward_and_not_the_constructor():
    before = anatomy_of(tiny("opt", word_embed_proj_dim=8)).before_blocks()
    assert {path.rpartition(".")[2] for path in before} == {"embed_tokens", "embed_positions", "project_in"}


class GroupedNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.unflatten(-1, (2, -1)), [4], eps=1e-6).flatten(-2)


def test_a_norm_is_known_by_what_it_computes():
    assert norm_formula(LlamaRMSNorm(8)) == NormFormula("variance_epsilon")
    assert norm_formula(Gemma2RMSNorm(8)) == NormFormula("eps", adds_one=True, widens=False)
    assert norm_formula(GroupedNorm(8)) is None


class Feedforward(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.up, self.act, self.down, self.limit = nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 2), limit

    def forward(self, x):
        x = self.act(self.up(x) if self.limit is None else self.up(x).clamp(max=self.limit))
        return self.down(x)


@pytest.mark.parametrize("limit", [None, 100])
def test_an_mlp_with_a_clamp_is_not_taken_for_the_plain_formula(limit):
    assert bool(ask(derive_mlp, Feedforward(limit))) == (limit is None)


class Smoothing(Feedforward):
    def forward(self, x):
        return self.down(self.act(self.up(x)).cumsum(1))


def test_an_mlp_that_mixes_tokens_is_not_tiled():
    assert ask(treats_tokens_alone, Feedforward(100))
    assert "cumsum" in ask(treats_tokens_alone, Smoothing(None)).reason


class WithShortcuts(Feedforward):
    def forward(self, x):
        outputs = (x + self._fast(self.up(x.to(self.up.weight.dtype))),)
        return outputs

    def _fast(self, x):
        return x @ self.down.weight.T


def test_the_source_shows_residuals_tuples_and_weights_that_are_read_directly():
    plain, other = Feedforward(1), WithShortcuts(1)
    assert source.input_only_feeds(plain, ["up"]) and not source.input_only_feeds(other, ["up"])
    assert source.tuple_length(plain) is None and source.tuple_length(other)
    assert source.may_read_weight_of(other, "down") and not source.may_read_weight_of(other, "up")
