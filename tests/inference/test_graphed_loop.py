"""Where there are CUDA graphs, `generate` replays them and gives transformers' tokens, or runs transformers' loop."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers

import oslo
from oslo.inference import graphed_loop
from tests.inference import test_states as states
from tests.inference.test_graphs import HYBRID, LLAMA, plain
from tests.support.graphs import standing_in
from tests.support.models import Layout
from tests.support.training import slow

_ROWS = torch.tensor([list(range(10, 19)), [0] * 8 + [9], [0] * 4 + [5, 6, 7, 8, 9]])
PROMPTS = {"input_ids": _ROWS, "attention_mask": (_ROWS > 0).long()}
LONG = {"max_new_tokens": 18, "pad_token_id": 0}
ALONE = Layout(1, 1)


def generated(name, layout, arguments, change=None, warns=False):
    """The tokens, the next random number, and whether graphs were replayed. With no layout it is plain transformers."""
    with standing_in() as made, warnings.catch_warnings(record=True, action="always") as caught:
        model = oslo.parallelize(plain(name), **layout.arguments).fuse() if layout else plain(name)
        model = (change and change(model)) or model
        torch.manual_seed(0)
        output = model.generate(**PROMPTS | LONG | arguments)
    assert any("CUDA graphs" in str(one.message) for one in caught) == warns
    return getattr(output, "sequences", output).tolist(), torch.rand(1).item(), any(one.replays > 1 for one in made)


def check(ranks, name, layout, arguments, change=None, replays=True):
    expected = (*generated(name, None, arguments, change)[:2], replays)
    assert ranks.run(layout.size, generated, name, layout, arguments, change) == [expected] * layout.size
    return expected[0]


@pytest.mark.parametrize(
    ("name", "layout"),
    [(LLAMA, ALONE), (HYBRID, ALONE), slow(LLAMA, Layout(2, 1)), slow(states.GEMMA, ALONE)],
    ids=str,
)
def test_sampled_tokens_are_those_of_transformers(ranks, name, layout):
    check(ranks, name, layout, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2})


def test_rows_that_end_early_are_padded(ranks):
    whole, *_ = generated(LLAMA, None, {})
    rows = check(ranks, LLAMA, ALONE, {"eos_token_id": [whole[0][11], whole[1][14], whole[2][14]]})
    assert any(row[-1] == 0 for row in rows) and len(rows[0]) < len(whole[0])


class Kept(transformers.generation.BaseStreamer):
    def __init__(self):
        self.parts = []

    def put(self, value):
        self.parts.append(value.tolist())

    def end(self):
        self.parts.append(None)


def streamed(layout):
    streamer = Kept()
    *_, has_replays = generated(LLAMA, layout, {"streamer": streamer})
    return streamer.parts, has_replays


def test_a_streamer_gets_each_token(ranks):
    assert ranks.run(1, streamed, ALONE) == [(streamed(None)[0], True)]


def with_lora(model):
    torch.manual_seed(0)
    adapted = (oslo if hasattr(model, "fuse") else peft).get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    return adapted.eval()


def test_an_adapter_is_in_the_graph(ranks):
    assert check(ranks, LLAMA, ALONE, {}, with_lora) != generated(LLAMA, None, {})[0]


def hooked(model):
    model.model.norm.register_forward_hook(lambda module, args, output: -output)


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ({}, hooked),
        ({"max_new_tokens": 3}, None),
        ({"return_dict_in_generate": True}, None),
        slow({"attention_mask": (_ROWS != 12).long()}, None),
        slow({"position_ids": 2 * torch.arange(9).repeat(3, 1)}, None),
        slow({"use_cache": False}, None),
    ],
    ids=["hook", "short", "cache", "gap", "positions", "no cache"],
)
def test_a_call_that_could_tell_the_difference_has_no_graphs(ranks, arguments, change):
    check(ranks, LLAMA, ALONE, arguments, change, replays=False)


def in_a_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(generated, LLAMA, ALONE, {}).result()


def without_room():
    with mock.patch.object(graphed_loop, "cache_bytes", return_value=1000):
        return generated(LLAMA, ALONE, {}, warns=True)


@pytest.mark.parametrize("scenario", [in_a_thread, without_room])
def test_no_graph_is_captured_where_that_could_do_harm(ranks, scenario):
    assert ranks.run(1, scenario) == [generated(LLAMA, None, {})]
