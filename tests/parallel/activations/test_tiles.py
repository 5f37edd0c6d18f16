"""Tiled MLPs and experts give the same gradients, and hold their intermediate features for one tile only."""

import pytest
import torch

import oslo
from tests.support import models
from tests.support.compare import backward, check, gradients
from tests.support.models import Layout

LLAMA, QWEN2 = "LlamaForCausalLM", "Qwen2MoeForCausalLM"


def step(name, layout, is_checkpointed, fused=False):
    options = {"mlp_tile_size": 8, "offload_activations": is_checkpointed}
    model = models.sharded(name, layout, fused, fsdp=options).train()
    return backward(model, models.labelled(name)), gradients(model)


@pytest.mark.parametrize("name", [LLAMA, QWEN2])
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "layout", [Layout(1, 1), Layout(2, 1), Layout(2, 1, sequence=True), Layout(1, 2), Layout(1, 1, context=2)], ids=str
)
def test_the_loss_and_the_gradients_stay(ranks, layout, name, is_checkpointed, fused):
    check(ranks, layout, step, name, is_checkpointed, fused=fused)


def saved_intermediate_elements(tile_size, fused):
    model = oslo.parallelize(models.plain(LLAMA, intermediate_size=211), mlp_tile_size=tile_size).train()
    model = model.fuse() if fused else model
    batch = models.labelled(LLAMA)
    sizes = []

    def note(tensor):
        is_activation = tensor.shape[:-1].numel() == batch["input_ids"].numel()
        if is_activation and tensor.shape[-1] % 211 == 0:
            sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch)
    return sum(sizes)


@pytest.mark.parametrize("fused", [False, True])
def test_no_intermediate_features_wait_for_the_backward_pass(ranks, fused):
    assert ranks.run(1, saved_intermediate_elements, None, fused)[0] > 0
    assert ranks.run(1, saved_intermediate_elements, 8, fused)[0] == 0
