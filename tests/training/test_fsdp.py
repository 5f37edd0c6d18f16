"""Runs under FSDP2: resuming at another layout or engine, and the command."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.training import slow, train_command, zero
from tests.training.test_resume import LORA, final, run

FSDP = {"fsdp": True}


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("before", "first", "after", "second"),
    [
        (Layout(1, 1, 2), FSDP, Layout(1, 1, 2), FSDP),
        slow(Layout(1, 2, 2), FSDP, Layout(2, 1, 2), FSDP),
        (Layout(2, 1, 2), FSDP, Layout(1, 1, 2), {}),
        (Layout(1, 2), {}, Layout(1, 1, 4), FSDP),
        (Layout(1, 1, 2), {**FSDP, "adapter": LORA}, Layout(1, 2, 2), {**FSDP, "adapter": LORA}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value),
)
def test_a_run_resumes_at_any_layout_with_or_without_fsdp(ranks, tmp_path, before, first, after, second):
    _, losses = ranks.run(before.size, run, before, tmp_path / "whole", keep_checkpoints=4, **first)[0]
    resumed = ranks.run(after.size, run, after, tmp_path / "rest", None, tmp_path / "whole/checkpoint-4", **second)[0]
    tolerance = 0 if before == after else 1e-5
    assert_same([torch.tensor(resumed[1])], torch.tensor(losses), tolerance)
    assert_same([final(tmp_path / "rest")], final(tmp_path / "whole"), tolerance)


def test_deepspeeds_own_optimizer_state_is_refused_by_name(ranks, tmp_path):
    layout = Layout(1, 1, 2)
    ranks.run(2, run, layout, tmp_path, train_epochs=1, ds_config=zero(2))
    errors = ranks.run(2, error_from, run, layout, tmp_path, None, True, **FSDP)
    assert all("optimizer_held_by=ZeRO 2" in error for error in errors), errors


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("flags", [["--fsdp"], ["--fsdp", "--fsdp-cpu-offload", "--async-save"]], ids=" ".join)
def test_the_command_leaves_the_model_that_it_leaves_under_ddp(ranks, tmp_path, flags):
    command = [*train_command(tmp_path), "--save-per-n-steps", 2, "--learning-rate", 1e-4]
    ranks.run(2, printed_by, [*command, "--output-dir", tmp_path / "ddp"])
    ranks.run(2, printed_by, [*command, *flags])
    trained = load_file(tmp_path / "out/model.safetensors")
    assert_same([trained], load_file(tmp_path / "ddp/model.safetensors"))
    start = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").transformer.wte.weight
    assert (trained["transformer.wte.weight"] - start).abs().max() > 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_command_trains_in_mixed_precision(ranks, tmp_path, precision):
    command = [*train_command(tmp_path), "--fsdp", "--optimizer", "sgd", "--learning-rate", 0.1]
    ranks.run(2, printed_by, [*command, "--output-dir", tmp_path / "exact"])
    ranks.run(2, printed_by, [*command, "--precision", precision])
    start, exact, mixed = (
        load_file(tmp_path / name / "model.safetensors")["transformer.wte.weight"] for name in ("model", "exact", "out")
    )
    assert 0 < (mixed - exact).norm() < 0.1 * (exact - start).norm()
