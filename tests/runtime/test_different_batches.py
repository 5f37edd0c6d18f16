"""The ranks of a replica notice any difference in their batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from oslo.runtime import agreement
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.device import simulated
from tests.support.models import Layout
from tests.support.ranks import in_new_process

NAME = "LlamaForSequenceClassification"
CPU = torch.device("cpu")


def floats(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_other_pixels():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    oslo.parallelize(model, **Layout(2, 1).arguments).train()
    pixels, labels = floats(2, 3, 8, 8), torch.tensor([0, 1])
    batches = [pixels, floats(2, 3, 8, 8, seed=dist.get_rank()), pixels.flip(-1) if dist.get_rank() else pixels]
    return [error_from(oslo.forward_backward, model, pixel_values=one, labels=labels) for one in batches]


def test_other_pixels_with_the_same_labels_are_refused(ranks):
    for same, *others in ranks.run(2, with_other_pixels):
        assert same == "no error" and all("given different batches" in error for error in others)


def with_other_arguments(layout):
    model, rank = models.sharded(NAME, layout).train(), dist.get_rank()
    batch = {"inputs_embeds": floats(1, 5, 36), "labels": floats(1, 3)}
    changes = [{"inputs_embeds": floats(1, 5, 36, seed=rank)}, {"labels": floats(1, 3, seed=rank)}]
    changes += [{"attention_mask": {"full_attention": floats(1, 1, 5, 5, seed=rank)}}, {"num_items_in_batch": rank + 1}]
    return [error_from(oslo.forward_backward, model, **batch | change) for change in changes]


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(1, 2)], ids=str)
def test_so_are_other_embeddings_targets_masks_and_numbers(ranks, layout):
    assert all("given different batches" in error for of in ranks.run(2, with_other_arguments, layout) for error in of)


@torch.no_grad()
def from_the_embedding_layer(layout):
    model = models.sharded(NAME, layout).eval()
    return model(inputs_embeds=model.get_input_embeddings()(torch.arange(3, 8)[None]) + 0.1).logits


def test_embeddings_that_only_the_first_stage_can_compute_are_taken(ranks):
    assert_same(ranks.run(2, from_the_embedding_layer, Layout(1, 2)), from_the_embedding_layer(None))


@pytest.mark.parametrize("shape", [(3, 3, 7), (4, 3, 128, 128)], ids=["small", "folded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_checksum_changes_with_any_element_and_with_their_order(shape, dtype):
    x = floats(*shape).to(dtype)
    variants = [x, -x, x.flip(0), x.flip(-1), x.roll(1)]
    for place in (0, x.numel() // 2, -1):
        variants.append(x.clone())
        variants[-1].view(-1)[place] *= -1
    assert len({int(agreement._checksum([variant], CPU)) for variant in variants}) == len(variants)
    assert agreement._checksum([x.mT.contiguous().mT], CPU) == agreement._checksum([x], CPU)


def waits_for_floats_on_the_device():
    with simulated("LlamaForCausalLM", Layout(2, 1), hidden_size=48) as (model, waits):
        embeddings = torch.empty(2, 9, 48, dtype=torch.bfloat16, device="meta")
        oslo.forward_backward(model, inputs_embeds=embeddings, labels=models.tokens(2)["input_ids"], use_cache=False)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return waits.places


def test_neither_the_comparison_nor_torchs_clipping_waits_for_the_device():
    assert in_new_process(waits_for_floats_on_the_device) == []


def compared_as_on_a_device(layout):
    """A CPU raises at once, where a GPU stops."""
    with mock.patch.object(agreement, "_is_compared_on_device", torch.is_floating_point):
        return with_other_arguments(layout), from_the_embedding_layer(layout)


def test_the_comparison_on_the_device_finds_the_same(ranks):
    for errors, logits in ranks.run(2, compared_as_on_a_device, Layout(1, 2)):
        assert all("given different batches" in error for error in errors) and "RuntimeError" in errors[0]
        assert_same([logits], from_the_embedding_layer(None))
