"""Runs on context ranks and on expert ranks: resuming at another layout, and the command."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from oslo.training import TrainConfig, Trainer
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.training import config_for, records, slow, write_records, zero
from tests.training.test_resume import final, run

QWEN3 = {"name": "Qwen3MoeForCausalLM"}
FSDP = {"fsdp": True}
LORA = {"adapter": peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])}
CONTEXT, EXPERTS = Layout(1, 1, context=2), Layout(1, 1, 2, expert=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "first", "after", "second"),
    [
        (CONTEXT, FSDP, EXPERTS, {}),
        slow(Layout(1, 1, 4, expert=2), {**FSDP, "async_save": True}, Layout(1, 2, context=2), {}),
        slow(Layout(2, 1, 2, expert=2), {"async_save": True}, Layout(1, 2, 2, expert=2), FSDP),
        slow(EXPERTS, LORA, CONTEXT, LORA),
        slow(CONTEXT, {"ds_config": zero(3)}, CONTEXT, {"ds_config": zero(3)}),
        slow(Layout(1, 2, context=2), {"ds_config": zero(1)}, Layout(1, 2, context=2), {"ds_config": zero(1)}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value),
)
def test_a_run_resumes_at_another_layout(ranks, tmp_path, before, first, after, second):
    _, losses = ranks.run(before.size, run, before, tmp_path / "whole", keep_checkpoints=4, **QWEN3, **first)[0]
    checkpoint = tmp_path / "whole/checkpoint-4"
    resumed = ranks.run(after.size, run, after, tmp_path / "rest", None, checkpoint, **QWEN3, **second)[0]
    assert_same([torch.tensor(resumed[1])], torch.tensor(losses))
    assert_same([final(tmp_path / "rest")], final(tmp_path / "whole"))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    "flags",
    [
        ["--cp", 2, "--offload-activations", "--mlp-tile-size", 8, "--batch-size", 4],
        ["--ep", 2, "--batch-size", 2],
        ["--ep", 2, "--batch-size", 2, "--fsdp"],
    ],
    ids=str,
)
def test_the_command_leaves_the_model_that_one_process_does(ranks, tmp_path, flags):
    start = models.plain(QWEN3["name"])
    start.save_pretrained(tmp_path / "model")
    command = ["train", "--model", tmp_path / "model", "--data", write_records(tmp_path / "data.jsonl")]
    command += ["--max-steps", 3, "--optimizer", "sgd", "--learning-rate", 0.1]
    ranks.run(1, printed_by, [*command, "--output-dir", tmp_path / "alone", "--batch-size", 4])
    ranks.run(2, printed_by, [*command, "--output-dir", tmp_path / "out", *flags])
    trained = load_file(tmp_path / "out/model.safetensors")
    assert_same([trained], load_file(tmp_path / "alone/model.safetensors"))
    assert (trained["lm_head.weight"] - start.lm_head.weight).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ep_size": 2, "dp_size": 3}, "ep_size=2 must divide dp_size, which is 3"),
        ({"ep_size": 2, "ds_config": zero(1)}, "use fsdp in place of ds_config"),
        ({"ep_size": 2, "optimizer": "lomo"}, "does not work with ep_size"),
    ],
)
def test_a_config_that_cannot_be(fields, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig(**fields)


def latent_run(folder, by_head, steps, resume=None):
    layout = Layout(2, 1)
    model = models.sharded("DeepseekV3ForCausalLM", layout, fsdp={"split_latent_attention": by_head})
    config = config_for(layout, folder, max_steps=steps, save_per_n_steps=1, ds_config=zero(1))
    return Trainer(model, config, records()).train(resume).step


def test_deepspeeds_state_with_latent_attention_cut_by_layer_names_the_option_that_resumes_it(ranks, tmp_path):
    ranks.run(2, latent_run, tmp_path, False, 1)
    errors = ranks.run(2, error_from, latent_run, tmp_path, True, 2, True)
    assert all("split_latent_attention: false" in error for error in errors), errors
    assert ranks.run(2, latent_run, tmp_path, False, 2, True) == [2, 2]
