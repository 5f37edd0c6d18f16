"""Decoding steps by graphs give plain `generate`'s answers. Where they would not, the engine warns and does without."""

import ctypes
import re
import warnings
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import oslo
from oslo.inference import graphs
from oslo.inference.engine import InferenceEngine
from oslo.inference.lora import Adapters
from oslo.inference.request import Request
from oslo.mixers.flat.cache import PieceCache
from oslo.runtime import capture
from oslo.transfer import upload
from tests.inference import test_batching as batching
from tests.inference import test_states as states
from tests.support.graphs import Graph, standing_in
from tests.support.models import Layout
from tests.support.training import slow

LLAMA, HYBRID = "llama", "olmo_hybrid"
# Five at once are padded. The first passes the end of a page, where it takes a snapshot and its table gets wider.
PROMPTS = [(list(range(10, 23)), 9), ([9], 5), ([5, 6], 7), ([7], 4), ([8], 4)]
ARRIVALS = [(0, Request(key, *rest, group=key, top_logprobs=0)) for key, rest in enumerate(PROMPTS)]


def plain(name):
    return batching.plain(batching.CONFIGS[name]) if name == LLAMA else states.plain(name)


def served(name, layout, spoil=None, folders=None):
    """Each request's tokens and log-probabilities, how often each graph was replayed, and the warnings about them."""
    with standing_in() as made, warnings.catch_warnings(record=True, action="always") as caught:
        model = oslo.parallelize(plain(name), **layout.arguments)
        adapters = Adapters(model, folders or {})
        engine = InferenceEngine(model.fuse(), adapters)
        arrivals = [(at, replace(one, adapter="one") if folders and one.id == 1 else one) for at, one in ARRIVALS]
        with mock.patch.object(graphs, "_NARROWEST_TABLE", 1), spoil(model) if spoil else nullcontext():
            outputs, _ = batching.serve(engine, arrivals, pages=12)
    answers = [[(one.token, one.logprob.value) for one in outputs[request.id]] for _, request in ARRIVALS]
    told = [str(one.message) for one in caught if "CUDA graphs" in str(one.message)]
    return answers, [graph.replays for graph in made], told


def check(ranks, name, layout, *options, skipped=None):
    """Returns the replays and the warnings, which must be the same on all the ranks."""
    model = plain(name)
    of_ranks = ranks.run(layout.size, served, name, layout, *options)
    for row, prompt in enumerate(PROMPTS):
        tokens, logprobs = states.generated(model, *prompt)
        for answers, *_ in of_ranks if row != skipped else []:
            assert [token for token, _ in answers[row]] == tokens
            torch.testing.assert_close(torch.tensor([value for _, value in answers[row]]), logprobs, rtol=0, atol=1e-4)
    assert all(own[1:] == of_ranks[0][1:] for own in of_ranks)
    return of_ranks[0][1:]


@pytest.mark.parametrize(
    ("name", "layout"),
    [(LLAMA, Layout(1, 1)), (HYBRID, Layout(1, 1)), slow(LLAMA, Layout(2, 1)), slow(states.GEMMA, Layout(1, 1))],
    ids=str,
)
def test_replayed_steps_give_the_answers_of_generate(ranks, name, layout):
    replays, told = check(ranks, name, layout)
    assert told == []
    assert len(replays) >= 3 and sum(replays) - len(replays) == 8  # all of the longest answer, beside the checks


def waiting(model):
    return model.model.norm.register_forward_hook(lambda _, args, output: output if output.isfinite().all() else None)


def baking_in(model):
    """It gives the same logits, by way of a value of the device's that the host has read unnoticed."""

    def hook(module, args, output):
        on_device = output[0, 0, :1].clone()
        return output - on_device + ctypes.c_float.from_address(on_device.data_ptr()).value

    return model.model.norm.register_forward_hook(hook)


def losing_states(model):
    """A graph that gives the right logits once, and leaves the recurrent states as they were."""
    write = PieceCache._write

    def unless_capturing(*args):
        if not any(graph.is_capturing for graph in Graph.made):
            write(*args)

    return mock.patch.object(PieceCache, "_write", unless_capturing)


def failing_on_the_last_rank(model):
    record = capture.GraphPool.capture

    def failing(*args):
        result = record(*args)
        if dist.get_rank() == dist.get_world_size() - 1:
            raise RuntimeError("operation not permitted when stream is capturing")
        return result

    return mock.patch.object(capture.GraphPool, "capture", failing)


@pytest.mark.parametrize(
    ("name", "layout", "spoil", "reason", "replays"),
    [
        (LLAMA, Layout(1, 1), waiting, "waits for the device at .*test_graphs.py", []),
        (LLAMA, Layout(1, 1), baking_in, "differs from the eager step", [1]),
        (HYBRID, Layout(1, 1), losing_states, "differs from the eager step", [1]),
        slow(LLAMA, Layout(2, 1), failing_on_the_last_rank, "capture failed .*not permitted", [0]),
        slow(LLAMA, Layout(1, 2), None, "pipeline stages", []),
    ],
    ids=["waits", "baked in", "lost states", "one rank fails", "stages"],
)
def test_a_model_that_cannot_be_replayed_warns_once_and_goes_on(ranks, name, layout, spoil, reason, replays):
    found, (told,) = check(ranks, name, layout, spoil)
    assert found == replays and re.search(reason, told)


@pytest.mark.slow
def test_only_the_steps_with_an_adapter_go_without(ranks, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(plain(LLAMA), config).save_pretrained(tmp_path)
    replays, (told,) = check(ranks, LLAMA, Layout(1, 1), None, {"one": str(tmp_path)}, skipped=1)
    assert 0 < sum(replays) - len(replays) < 8 and "has an adapter" in told


def test_a_copy_from_the_host_is_an_obstacle_and_a_number_is_none():
    x, number = torch.empty(3, device="meta"), torch.tensor(2.0)
    for work, is_obstacle in [
        (lambda: x * number, False),
        (lambda: upload(torch.ones(3), x.device), True),
        (lambda: upload(number, x.device), True),
        (lambda: x.copy_(number, non_blocking=True), True),
        (lambda: x[torch.tensor([1])], True),
    ]:
        with standing_in(), torch.inference_mode(), capture.finding_obstacles() as found:
            work()
        assert bool(found) == is_obstacle


def test_few_shapes_hold_any_number_of_rows():
    sizes = {count: graphs._padded_rows(count) for count in range(1, 257)}
    assert len(set(sizes.values())) == 12
    assert all(count <= rows < (1.5 if count > 32 else 2) * count for count, rows in sizes.items())
