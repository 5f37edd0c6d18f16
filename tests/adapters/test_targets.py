"""The default LoRA targets."""

import re

import peft
import pytest
import torch
import transformers

from oslo.adapters.targets import default_targets
from oslo.families import tiny
from oslo.training import TrainConfig
from oslo.verification.published import CHECKPOINTS
from tests.support import models
from tests.support.commands import printed_by
from tests.support.published import tiny_model
from tests.support.training import write_records


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_adapted_layer_learns_from_text_and_each_block_has_one(name):
    model = tiny_model(CHECKPOINTS[name])
    adapted = peft.get_peft_model(model, peft.LoraConfig(**default_targets(model, "none")))
    adapted.train()(**tiny.labelled_batch(model)).loss.backward()
    gradients = {path: one.grad for path, one in adapted.named_parameters() if "lora_B" in path}
    assert not [path for path, grad in gradients.items() if grad is None]
    assert not [path for path in gradients if ".experts." in path or ".router." in path]
    assert all(any(one.requires_grad for one in block.parameters()) for block in model.get_decoder().layers)


def test_a_shared_mlp_is_adapted_and_the_stacked_experts_beside_it_are_not(tmp_path):
    model = models.plain("DeepseekV3ForCausalLM")
    peft.get_peft_model(model, peft.LoraConfig(**default_targets(model))).save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(models.plain("DeepseekV3ForCausalLM"), tmp_path)
    adapted = {path.partition(".lora_A")[0].split(".", 5)[-1] for path in reloaded.state_dict() if "lora_A" in path}
    mlps = {f"{mlp}.{name}_proj" for mlp in ("mlp", "mlp.shared_experts") for name in ("gate", "up", "down")}
    attention = {f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")}
    assert adapted == mlps | attention


def pattern_of_first_release(model):
    names = {
        name for block in model.model.layers for name, one in block.named_modules() if type(one) is torch.nn.Linear
    }
    return rf"(.*\.)?layers\.\d+\.({'|'.join(sorted(map(re.escape, names)))})"


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "afmoe", "deepseek_v3"])
def test_a_run_with_the_default_of_the_first_release_resumes(ranks, tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type)
    model = tiny.random_model(cls := tiny.head_class(config), tiny.tiny_config(cls, config))
    model.save_pretrained(tmp_path / "model")
    settings = {"model": tmp_path / "model", "data": write_records(tmp_path / "data.jsonl"), "peft_type": "LoRA"}
    settings |= {"max_steps": 2, "save_per_n_steps": 1, "trainset_rate": 0, "report_to": []}
    earlier = {"target_modules": pattern_of_first_release(model)}
    TrainConfig(**settings, peft_config=earlier).to_file(tmp_path / "earlier.yaml")
    TrainConfig(**settings).to_file(tmp_path / "run.yaml")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"

    ranks.run(1, printed_by, ["train", tmp_path / "earlier.yaml", "--output-dir", whole])
    words = ["train", tmp_path / "run.yaml", "--output-dir"]
    ranks.run(1, printed_by, [*words, resumed, "--resume", whole / "checkpoint-1"])
    torch.testing.assert_close(*(peft.load_peft_weights(str(folder)) for folder in (resumed, whole)), rtol=0, atol=0)
    assert "after step 2" in ranks.run(1, printed_by, [*words, whole, "--max-steps", 3, "--resume"])[0]


def test_gemma_4_trains_though_its_heads_differ_in_size_and_its_tower_has_the_same_names(ranks, tmp_path):
    model = tiny_model(CHECKPOINTS["google/gemma-4-26B-A4B"])
    assert len({block.self_attn.head_dim for block in model.get_decoder().layers}) == 2
    model.save_pretrained(tmp_path / "model")
    words = ["train", "--model", tmp_path / "model", "--data", write_records(tmp_path / "data.jsonl"), "--max-steps", 1]
    ranks.run(1, printed_by, [*words, "--peft-type", "lora", "--device-tflops", 1, "--output-dir", tmp_path / "out"])
    assert all("language_model" in name for name in peft.load_peft_weights(str(tmp_path / "out")))
    assert float((tmp_path / "out/logs/mfu.csv").read_text().split(",")[-1]) > 0
