"""What a step on long rows keeps on the device: nothing of (length, length), and with offloading one block's worth."""

import weakref

import pytest
import torch

import oslo
from oslo.compat.torch_private import WatchesOperators
from oslo.nested import tensors_in
from tests.support import models
from tests.support.device import simulated
from tests.support.models import Layout
from tests.support.ranks import in_new_process

LENGTH = 1100
TWO = Layout(1, 1, context=2)


class Shapes(WatchesOperators):
    """Notes each tensor that has two dimensions as long as a rank's part of a row."""

    def __init__(self):
        super().__init__()
        self.square = set()

    def run(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            if type(tensor) is torch.Tensor and sum(size >= LENGTH // 2 for size in tensor.shape) > 1:
                self.square.add((str(operator), tuple(tensor.shape)))
        return result


def long_batches():
    ids = torch.randint(3, models.VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    is_token = torch.ones_like(ids)
    is_token[0, :5] = is_token[1, -5:] = 0
    padded = {"input_ids": ids, "attention_mask": is_token}
    return [
        {"input_ids": ids, "labels": ids},
        {**padded, "labels": ids.masked_fill(is_token == 0, -100)},
        {**padded, "labels": ids},  # which scores the padding too
        {"input_ids": ids, "labels": ids, "position_ids": torch.arange(LENGTH).repeat(2, 1) % 700},
    ]


def square_tensors(name, layout, fused, attention):
    model = models.sharded(name, layout, fused, num_hidden_layers=2, attn_implementation=attention).train()
    with Shapes() as shapes:
        for batch in long_batches():
            oslo.forward_backward(model, use_cache=False, **batch)
    return shapes.square


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("name", "attention"),
    [("MistralForCausalLM", "sdpa"), ("DeepseekV3ForCausalLM", "sdpa"), ("GptOssForCausalLM", "eager")],
)
@pytest.mark.parametrize("fused", [False, True])
def test_context_ranks_make_no_square_tensor(ranks, name, attention, fused):
    assert ranks.run(2, square_tensors, name, TWO, fused, attention) == [set(), set()]


def test_one_rank_does_make_them(ranks):
    assert ranks.run(1, square_tensors, "MistralForCausalLM", Layout(1, 1), False, "sdpa")[0]


def inputs_alive_after_forward(offloads):
    options = {"offload_activations": offloads}
    with simulated("LlamaForCausalLM", Layout(1, 1), options=options, hidden_size=48) as (model, waits):
        model.activation_checkpointing_enable()
        inputs = []
        for block in model.model.layers[1:]:
            block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        loss = model(**models.labelled("LlamaForCausalLM")).loss
        alive = sum(storage() is not None for storage in inputs)
        loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        return alive, waits.places


def test_offloading_frees_each_blocks_input_and_never_waits():
    assert in_new_process(inputs_alive_after_forward, False) == (3, [])
    assert in_new_process(inputs_alive_after_forward, True) == (0, [])
