"""The routers' loss over stages, for models that read its settings from their text config."""

import pytest
import torch
import transformers

import oslo
from oslo.families import tiny
from tests.support.compare import check, gradients
from tests.support.models import Layout


def loss_and_gradients(name, layout):
    cls = getattr(transformers, name)
    model = tiny.random_model(cls, tiny.tiny_config(cls, cls.config_class())).train()
    model.get_input_embeddings().weight.data.mul_(6)  # or the norm of a nearly zero head magnifies rounding
    ids = torch.randint(3, 20, (3, 6), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), "output_router_logits": True}
    if layout is not None:
        oslo.parallelize(model, **layout.arguments)
        return oslo.forward_backward(model.train(), **batch), gradients(model)
    output = model(**batch)
    assert output.aux_loss > 0
    output.loss.backward()
    return output.loss.detach(), gradients(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3_5MoeForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"])
def test_a_multimodal_mixture_has_it_on_stages(ranks, name):
    check(ranks, Layout(1, 2), loss_and_gradients, name)
