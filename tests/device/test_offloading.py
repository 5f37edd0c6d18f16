"""Weights and activations that a GPU keeps in the host's memory."""

from unittest import mock

import pytest
import torch

from oslo.optim import finite
from oslo.parallel.activations import offload
from oslo.training import TrainConfig, precision
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.models import Layout

LLAMA = "LlamaForCausalLM"


@pytest.mark.parametrize("size", [0, 77, 2**20, 2**30 + 1, 47_104 * 16_384 * 2])
def test_pinned_pieces_lose_under_a_megabyte_when_each_is_rounded_up_to_a_power_of_two(size):
    pieces = offload.piece_sizes(size)
    assert sum(pieces) == size and sum(1 << (piece - 1).bit_length() for piece in pieces) < size + 2**20


class LateStream:
    """Makes each copy only when it is waited for, as late as a GPU's stream may."""

    def __init__(self, events):
        self._events = events

    def host_memory(self, size):
        return torch.full((size,), 255, dtype=torch.uint8)

    def start(self, targets, sources):
        self._events.append("copy")
        return list(zip(targets, sources, strict=True))

    def wait(self, pairs):
        self._events.append("wait")
        for target, source in pairs:
            target.data.copy_(source)


def offloaded_step():
    model = models.sharded(LLAMA, Layout(1, 1), fsdp={"offload_activations": True}, num_hidden_layers=3).train()
    events = []
    for index, block in enumerate(model.model.layers):
        block.mlp.register_forward_pre_hook(lambda *_, index=index: events.append(index))
    with (
        mock.patch.object(offload, "copy_stream", lambda _: LateStream(events)),
        mock.patch.object(offload, "_SMALLEST_PIECE", 64),
    ):
        return (backward(model, models.labelled(LLAMA)), gradients(model)), events


def test_an_input_leaves_during_its_block_and_returns_during_the_block_after(ranks):
    ((result, events),) = ranks.run(1, offloaded_step)
    plain = models.plain(LLAMA, num_hidden_layers=3).train()
    assert_same([result], (backward(plain, models.labelled(LLAMA)), gradients(plain)))
    assert events[:9] == ["copy", 0, "wait", "copy", 1, "wait", "copy", 2, "wait"]
    assert events[9:] == ["copy", "wait", "copy", 2, "wait", "copy", 1, "wait", 0]


def test_adam_on_the_host_is_not_left_to_fetch_a_flag_from_the_device():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), torch.nan)
    optimizer = torch.optim.AdamW([weight], fused=True)
    flag = mock.MagicMock(device=torch.device("cuda", 0), **{"__bool__.return_value": True})
    flag.to.return_value = torch.zeros(())  # a copy to the host that has not arrived
    finite.step_unless(flag, optimizer)
    assert weight.tolist() == [1, 1]


def autocast_with_weights_on_the_host():
    model = models.sharded(LLAMA, Layout(1, 1), fsdp={"fsdp": True, "fsdp_cpu_offload": True})
    with (
        mock.patch.object(model.mpu, "device", torch.device("cuda", 0)),
        mock.patch.object(torch, "autocast") as autocast,
    ):
        precision.autocast(TrainConfig(precision="bf16"), model)
        return str(model.device), autocast.call_args.args


def test_a_model_whose_weights_are_on_the_host_is_on_the_device_that_it_computes_on(ranks):
    assert ranks.run(1, autocast_with_weights_on_the_host) == [("cuda:0", ("cuda", torch.bfloat16))]
