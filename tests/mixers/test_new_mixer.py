"""A mixer that is written in this one file is split, fused, packed, put on context ranks and served."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import oslo
from oslo import mixers
from oslo.compat.mixins import add_mixin
from oslo.distributed.shard import Partition, split_evenly
from oslo.families.assumptions import Derived
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.formula import Attribute, MixerFormula
from oslo.fusion.base import FusedBranch
from oslo.fusion.block import FusedBlock
from oslo.fusion.projections import concatenated_outputs
from oslo.inference.engine import InferenceEngine
from oslo.inference.lora import Adapters
from oslo.inference.request import Request
from oslo.mixers.heads import deal_heads, scaled
from oslo.mixers.rows import current_rows
from tests.inference.test_batching import alone, serve, tokens_of
from tests.support import models
from tests.support.compare import assert_same, backward, error_from, gradients
from tests.support.models import Layout

HEADS, HEAD_DIM = 5, 4
DOCUMENTS = [4, 1, 6]


# The model. It knows nothing of ranks or documents.


class TokenShift(nn.Module):
    """Each head adds a learned share of the token before."""

    def __init__(self, hidden_size, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx
        self.share = nn.Parameter(torch.ones(HEADS, 1))
        self.in_proj = nn.Linear(hidden_size, HEADS * HEAD_DIM, bias=False)
        self.out_proj = nn.Linear(HEADS * HEAD_DIM, hidden_size)

    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        x = self.in_proj(hidden_states if attention_mask is None else hidden_states * attention_mask[..., None])
        seen = x if cache is None else cache.update_conv_state(x.mT, self.layer_idx, conv_kernel_size=2).mT
        before = F.pad(seen, (0, 0, 1, -1))[:, -x.shape[1] :]
        return self.out_proj(x + (self.share * before.unflatten(-1, (-1, HEAD_DIM))).flatten(2))


class ShiftConfig(transformers.Lfm2Config):
    model_type = "shift"


class ShiftForCausalLM(transformers.Lfm2ForCausalLM):
    config_class = ShiftConfig

    def __init__(self, config):
        super().__init__(config)
        for index, block in enumerate(self.model.layers):
            if not block.is_attention_layer:
                block.conv = TokenShift(config.hidden_size, index)


# All that oslo is told of it.


def shifted(module, x):
    """(batch, this rank's tokens, features), after the first layer -> the module's output."""
    rows = current_rows()

    def compute(own, whole):
        before = F.pad(whole, (0, 0, 0, 0, 1, -1))
        if rows.starts is not None:
            before = before.masked_fill(rows.starts[..., None, None], 0)
        if rows.is_token is not None:
            whole, before = whole * rows.is_token[..., None, None], before * rows.is_token.roll(1, 1)[..., None, None]
        return whole + module.share[own.heads.start : own.heads.stop] * before

    heads = x.unflatten(-1, (-1, HEAD_DIM))
    dealt = deal_heads(heads.shape[2], heads.shape[2], rows.ranks)
    return module.out_proj(rows.mix(compute, dealt, [heads], []).flatten(2))


class FollowsRows(nn.Module):
    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        if cache is not None or attention_mask is not None or isinstance(self, FusedShift):
            return super().forward(hidden_states, cache, attention_mask, **kwargs)
        return shifted(self, self.in_proj(hidden_states))


class FusedShift(FusedBranch):
    calls = 0

    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        if cache is not None or attention_mask is not None:
            return super().forward(hidden_states, cache, attention_mask, **kwargs)
        self.calls += 1
        return shifted(self, concatenated_outputs([self.in_proj], hidden_states))


@dataclass(frozen=True, kw_only=True)
class Shift(Mixer):
    unit = "heads"
    state = State.WINDOW
    fused = FusedShift

    @classmethod
    def find(cls, module, path, anatomy):
        if isinstance(module, TokenShift):
            return cls(path=path, count=HEADS, columns=("in_proj",), row="out_proj", has_one_input=True)

    def divide(self, module, axis):
        heads = split_evenly(HEADS, axis.size)[axis.rank]
        features = scaled(heads, HEAD_DIM)
        return Share({"in_proj": Outputs([features])}, features, [module], {"share": Partition(0, (heads,))})

    def derive(self, holder):
        return Derived(MixerFormula(out="out_proj", cache_layer=Attribute("layer_idx")))

    def follow_rows(self, module):
        add_mixin(module, FollowsRows)


@contextmanager
def known():
    with mock.patch.object(mixers, "MIXERS", [Shift, *mixers.MIXERS]):
        yield


def plain():
    sizes = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2}
    kinds = ["conv", "full_attention", "conv"]
    config = ShiftConfig(vocab_size=models.VOCABULARY, num_hidden_layers=3, layer_types=kinds, **sizes)
    return models.randomized(ShiftForCausalLM(config))


def documents():
    return models.tokens(1, sum(DOCUMENTS))["input_ids"].split(DOCUMENTS, dim=1)


def packed():
    tokens = torch.cat(documents(), dim=1)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def packed_step(layout, fused):
    with known():
        model = oslo.parallelize(plain(), **layout.arguments)
        if fused:
            model.fuse()
        loss = backward(model, packed())
    block = model.model.layers[0]
    assert (isinstance(block, FusedBlock) and block.conv.calls == 1) == fused
    assert len(block.conv.share) == len(split_evenly(HEADS, layout.tensor)[model.mpu.tensor.rank])
    return loss, gradients(model)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 1, sequence=True)], ids=str)
def test_split_fused_and_packed_it_equals_each_document_alone(ranks, layout, fused):
    model = plain()
    losses = [F.cross_entropy(model(row).logits[0, :-1], row[0, 1:], reduction="sum") for row in documents()]
    loss = sum(losses) / (sum(DOCUMENTS) - len(DOCUMENTS))
    loss.backward()
    assert_same(ranks.run(2, packed_step, layout, fused), (loss.detach(), gradients(model)))


@torch.no_grad()
def logits_on_context_ranks():
    with known():
        return oslo.parallelize(plain(), context_parallel_size=2)(**packed() | {"labels": None}).logits


def test_context_ranks_exchange_its_tokens_for_heads(ranks):
    expected = torch.cat([plain()(row).logits for row in documents()], dim=1)
    assert_same(ranks.run(2, logits_on_context_ranks), expected.detach())


REQUESTS = [Request(0, [5, 6, 7], 6), Request(1, list(range(10, 30)), 5, group=1)]


def served():
    with known():
        model = oslo.parallelize(plain().eval(), tensor_parallel_size=2).fuse()
        with pytest.warns(UserWarning, match="take turns"):
            engine = InferenceEngine(model, Adapters(model, {}))
        return tokens_of(serve(engine, [(0, request) for request in REQUESTS])[0])


def test_it_is_served_with_its_state_divided(ranks):
    assert ranks.run(2, served)[0] == {request.id: alone(plain().eval(), request) for request in REQUESTS}


def packed_without_the_mixer():
    return error_from(oslo.parallelize(plain()), **packed())


def test_until_oslo_is_told_of_it_packing_is_refused(ranks):
    assert "TokenShift carries a state" in ranks.run(1, packed_without_the_mixer)[0]
