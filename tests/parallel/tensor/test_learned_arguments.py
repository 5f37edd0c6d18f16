"""What attention is given besides its hidden states may be learned, and then needs the gradients of all heads."""

import pytest
import torch

from tests.support import models
from tests.support.compare import check, gradients
from tests.support.models import Layout

NAME = "LlamaForCausalLM"


def with_learned_mask(name, layout, planes, fused=False):
    model, batch = models.sharded(name, layout, fused).train(), models.labelled(name, rows=2, side="right")
    bias = torch.randn(2, planes, 9, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    model(**batch | {"attention_mask": bias + torch.full((9, 9), -1e9).triu(1)}).loss.backward()
    return bias.grad, gradients(model)


@pytest.mark.parametrize(
    ("layout", "planes", "fused"),
    [(Layout(2, 1), 1, False), (Layout(2, 1), 6, True), (Layout(4, 1, sequence=True), 1, True)],
    ids=str,
)
def test_a_learned_mask_gets_the_reference_gradient(ranks, layout, planes, fused):
    check(ranks, layout, with_learned_mask, NAME, planes, fused=fused)


def with_learned_rope(name, layout):
    model, scale = models.sharded(name, layout).train(), torch.ones(6, requires_grad=True)
    model.model.rotary_emb.register_forward_hook(lambda _, args, tables: tuple(scale * table for table in tables))
    model(**models.labelled(name)).loss.backward()
    return scale.grad


def test_so_do_learned_rope_tables(ranks):
    check(ranks, Layout(2, 1), with_learned_rope, NAME)
