"""Tensor ranks and stages take the native step, and reduce through shared memory."""

import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import oslo
from oslo.distributed import shared_memory
from oslo.distributed.axis import Axis
from tests.decoding.support import BLOCKS, fused, logits, native_calls, plain, prompts, relative_error
from tests.support.compare import assert_same, error_from
from tests.support.kernels import forget_kernels
from tests.support.models import Layout
from tests.support.ranks import job

TWO = Layout(2, 1)


def answers(model):
    """Greedy for one row and for padded ones, and sampled."""
    greedy = [model.generate(**prompts(rows), max_new_tokens=5) for rows in (1, 3)]
    torch.manual_seed(0)
    return *greedy, model.generate(**prompts(1), max_new_tokens=5, do_sample=True)


def decoded(model_type, layout):
    model = fused(model_type, layout)
    answers(model)  # in which the ranks connect
    with native_calls() as calls, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as over_gloo:
        found = answers(model)
    return (found, logits(model)), calls, over_gloo.call_count


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("model_type", "size"),
    [("llama", 2), ("gemma3_text", 2), ("qwen2_moe", 2), ("gpt2", 2), ("phi3", 3), ("gpt_neox", 2)],
)
def test_tensor_ranks(ranks, model_type, size):
    results, calls, gloo_calls = zip(*ranks.run(size, decoded, model_type, Layout(size, 1)), strict=True)
    assert_same(results, (answers(plain(model_type)), logits(plain(model_type))))
    assert calls == (["tokens"] * 8 + ["logits"] * 4,) * size and not any(gloo_calls)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("model_type", "layout"), [("gemma2", Layout(1, 2)), ("gpt2", Layout(2, 2))], ids=str)
def test_stages(ranks, model_type, layout):
    results, calls, _ = zip(*ranks.run(layout.size, decoded, model_type, layout), strict=True)
    assert_same(results, (answers(plain(model_type)), logits(plain(model_type))))
    assert calls[0][-4:] == ["hidden"] * 4 and calls[-1][-4:] == ["logits"] * 4


def with_other_routing(layout):
    model = plain("qwen2_moe") if layout is None else fused("qwen2_moe", layout)
    logits(model, steps=1)
    for block in model.model.layers:
        block.mlp.gate.top_k = 3
    with native_calls() as calls:
        return logits(model, steps=1), calls


def test_tensor_ranks_follow_a_routers_settings(ranks):
    results, calls = zip(*ranks.run(2, with_other_routing, TWO), strict=True)
    assert_same(results, with_other_routing(None)[0])
    assert all(calls)


def with_other_axes(model_type, arguments):
    with mock.patch("oslo.families.verified.should_check", return_value=False):
        model = oslo.parallelize(plain(model_type), **arguments).fuse().eval()
    with native_calls() as calls:
        return model.generate(**prompts(), max_new_tokens=4), set(calls)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("model_type", "arguments", "outputs"),
    [
        ("qwen3", {"context_parallel_size": 2}, {"logits"}),
        ("llama", {"fsdp": True}, {"hidden"}),
        ("mixtral", {"expert_parallel_size": 2}, set()),
    ],
)
def test_other_axes(ranks, model_type, arguments, outputs):
    expected = plain(model_type).generate(**prompts(), max_new_tokens=4)
    assert_same(ranks.run(2, with_other_axes, model_type, arguments), (expected, outputs))


def with_a_hook_on_one_rank():
    model = fused("llama", TWO)
    if dist.get_rank() == 1:
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    with native_calls() as calls:
        return answers(model), calls


def test_ranks_leave_the_step_together(ranks):
    results, calls = zip(*ranks.run(2, with_a_hook_on_one_rank), strict=True)
    assert_same(results, answers(plain("llama")))
    assert calls == (["hidden"] * 12 * (BLOCKS - 1),) * 2


def with_lora(folder, weights):
    model = oslo.load_peft_model(fused("llama", TWO, weights), folder).eval()
    with native_calls() as calls:
        return logits(model), calls


def test_lora_and_int8_on_tensor_ranks(ranks, tmp_path):
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(plain("llama"), config).eval()
    theirs.save_pretrained(tmp_path)
    for weights, (least, most) in ((None, (0, 1e-5)), ("int8", (1e-3, 5e-2))):
        for found, calls in ranks.run(2, with_lora, tmp_path, weights):
            assert least <= relative_error(found, logits(theirs)) < most and calls == ["hidden"] * 6 * BLOCKS


def without_shared_memory(folder):
    unreachable = mock.patch.object(shared_memory, "FOLDER", folder if dist.get_rank() else shared_memory.FOLDER)
    forget_kernels()
    unconnected = mock.patch.object(shared_memory, "_channels", {})
    with unreachable, unconnected, pytest.warns(match="share no memory"), native_calls() as calls:
        return answers(fused("llama", TWO)), calls


def test_ranks_of_two_machines_use_gloo(ranks, tmp_path):
    assert_same(ranks.run(2, without_shared_memory, tmp_path), (answers(plain("llama")), []))


def new_channel(seconds=60):
    axis = Axis.of(dist.new_group(timeout=timedelta(seconds=seconds)))
    return axis, shared_memory.channel_of(axis)


def exchanged():
    axis, channel = new_channel()
    parts = torch.randn(axis.size, 100_003, generator=torch.Generator().manual_seed(0))  # longer than a slot
    for length in (0, 1, 100_003):
        own = parts[axis.rank, :length]
        assert torch.equal(shared_memory.all_gather(own, channel, axis.size), parts[:, :length])
        assert torch.equal(shared_memory.all_reduce(own.clone(), channel), sum(parts[:, :length]))
    assert channel.all_agree(7) and not channel.all_agree(axis.rank // 2)
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/oslo-" in line and "/shm/" in line]
    assert maps and all(line.endswith("(deleted)") for line in maps)
    return error_from(shared_memory.all_reduce, torch.ones(1 + axis.rank), channel)


def test_the_collectives_and_a_mismatch(ranks):
    assert all("is in another one" in error for error in ranks.run(3, exchanged))


def with_a_late_rank():
    dist.barrier()
    axis, channel = new_channel(seconds=2)
    errors = [error_from(channel.all_agree, 1) for _ in range(2)] if axis.rank == 0 else None
    dist.barrier()
    return errors


def test_the_wait_is_bounded(ranks):
    first, second = ranks.run(2, with_a_late_rank)[0]
    assert first == second and "Rank 1 of the 2" in first and "timed out after 2 seconds" in first


class Dying:
    """A streamer, which ends the second rank's process after a few tokens."""

    def __init__(self):
        self.tokens = 0

    def put(self, tokens):
        self.tokens += 1
        if self.tokens == 4 and dist.get_rank() == 1:
            os._exit(1)


def until_a_rank_dies(path):
    path.write_text(error_from(fused("llama", TWO).generate, **prompts(), max_new_tokens=20, streamer=Dying()))


def test_a_dead_rank_is_noticed_long_before_the_timeout(tmp_path):
    started = time.monotonic()
    with job(2, until_a_rank_dies, tmp_path / "error") as (first, _):
        first.join(100)
    assert "Rank 1 of the 2 that share this collective has exited" in (tmp_path / "error").read_text()
    assert time.monotonic() - started < TWO.arguments["timeout"]
