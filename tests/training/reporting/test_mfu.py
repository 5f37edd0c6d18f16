"""The trainer's count of a step's arithmetic, its MFU, and its profiler traces."""

import gzip
import json

import pytest
import torch
from peft import LoraConfig
from torch.utils.flop_counter import FlopCounterMode

from oslo.training import Callback
from oslo.training.reporting.flops import nominal_rate
from tests.support import models
from tests.support.models import Layout
from tests.support.training import GLOBAL_BATCH, tiny_trainer, trainer_for

LENGTH = 8
ROWS = torch.randint(3, models.VOCABULARY, (GLOBAL_BATCH, LENGTH), generator=torch.Generator().manual_seed(0))


class Reports(Callback, list):
    def on_step_end(self, trainer, report):
        self.append(report)


def one_step(layout, folder, name, **values):
    reports = Reports()
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = trainer_for(layout, folder, name, arguments={"callbacks": [reports]}, data=data, max_steps=1, **values)
    return trainer.train().history.get("mfu"), reports[0]


def counted_by_torch(name):
    """Eager attention multiplies whole squares, of which the causal mask keeps (length + 1) / (2 * length)."""
    model = models.plain(name, attn_implementation="eager", experts_implementation="eager").train()
    with FlopCounterMode(display=False) as counter:
        model(ROWS, labels=ROWS).loss.backward()
    counts = {str(operator): flops for operator, flops in counter.get_flop_counts()["Global"].items()}
    return counts["aten.mm"] + counts["aten.bmm"] * (LENGTH + 1) / (2 * LENGTH)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("LlamaForCausalLM", Layout(2, 2)), ("Qwen3MoeForCausalLM", Layout(1, 1, 2, expert=2))],
    ids=str,
)
def test_the_count_is_torchs_own_at_any_layout(ranks, tmp_path, name, layout):
    mfu, report = ranks.run(layout.size, one_step, layout, tmp_path, name, device_tflops=0.5)[0]
    assert report.flops == pytest.approx(counted_by_torch(name), rel=1e-3)
    assert mfu == [(1, pytest.approx(report.flops / (report.seconds * layout.size * 0.5e12)))]


def test_frozen_weights_cost_two_thirds_and_an_unknown_device_has_no_mfu(ranks, tmp_path):
    adapter = LoraConfig(r=1, target_modules=["q_proj"])
    mfu, report = ranks.run(1, one_step, Layout(1, 1), tmp_path, "LlamaForCausalLM", adapter=adapter)[0]
    assert mfu is None
    assert 0.66 < report.flops / counted_by_torch("LlamaForCausalLM") < 0.72


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA L40", None)],
)
def test_gpus_are_known_by_whole_words(name, tflops):
    assert nominal_rate(name) == (tflops and tflops * 1e12)


def profiled(layout, folder, steps):
    tiny_trainer(layout, folder, profile_steps=steps).train()


@pytest.mark.parametrize(("steps", "recorded"), [(2, [2, 3]), (9, [0, 1, 2, 3])])
def test_the_first_replicas_ranks_write_a_trace_of_a_few_steps(ranks, tmp_path, steps, recorded):
    ranks.run(4, profiled, Layout(1, 2, 2), tmp_path, steps)
    traces = sorted((tmp_path / "profile").iterdir())
    assert [path.name for path in traces] == ["rank-0.json.gz", "rank-2.json.gz"]
    names = [event.get("name", "") for event in json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"]]
    assert {f"ProfilerStep#{step}" for step in recorded} <= set(names)
    assert sum(name.startswith("Optimizer.step") for name in names) == len(recorded)
