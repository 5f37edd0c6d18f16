import subprocess
import sys
from pathlib import Path

import peft
import pytest

from oslo.distributed.layout import Layout
from oslo.training import PRESETS, PeftType, TrainConfig
from oslo.training.config import LAYOUT_FIELDS

pytestmark = pytest.mark.filterwarnings("error")


def test_defaults_follow_the_adapter_until_they_are_given():
    config = TrainConfig.from_pretrained("openai-community/gpt2")
    assert (config.epoch, config.batch_size, config.learning_rate, config.peft_type) == (1, 4, 2e-5, PeftType.ALL)
    assert (config.trainset_rate, config.fuse, config.output_dir) == (20, True, "outputs")
    config.peft_type = "lora"
    assert (config.peft_type, config.learning_rate) == (PeftType.LoRA, 2e-4)
    config.learning_rate, config.epoch = 3e-5, 2
    config.peft_type = PeftType.ALL
    assert (config.learning_rate, config.train_epochs) == (3e-5, 2)
    assert TrainConfig(peft_config=peft.LoraConfig(target_modules=["b", "a"])).peft_type == PeftType.LoRA


def test_a_refused_assignment_changes_nothing():
    config = TrainConfig(pp_size=2)
    with pytest.raises(ValueError, match="Did you mean learning_rate"):
        config.learning_rat = 1e-5
    with pytest.raises(ValueError, match="ZeRO stage 3 does not work with pipeline stages"):
        config.ds_config = {"zero_optimization": {"stage": 3}}
    assert config == TrainConfig(pp_size=2) and config.model_fields_set == {"pp_size"}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"tp_size": 0}, "tp_size: Input should be greater than 0"),
        ({"learning_rate": "nan"}, "learning_rate: Input should be a finite number"),
        ({"epoch": 1, "train_epochs": 2}, "train_epochs is given twice"),
        ({"peft_type": "adapters"}, "peft_type: Input should be 'ALL', 'LoRA'"),
        ({"peft_type": "ALL", "peft_config": {"r": 4}}, "peft_type is ALL, but"),
        ({"optimizer": "lomo", "gradient_accumulation_steps": 2}, "does not work with gradient accumulation"),
        ({"optimizer": "lomo", "ds_config": {"fp16": {"enabled": True}}}, "does not work with fp16"),
        ({"batch_size": 2, "ds_config": {"train_micro_batch_size_per_gpu": 3}}, "ds_config has train_micro"),
        ({"optimizer": "sgd", "ds_config": {"optimizer": {"type": "Adam"}}}, "ds_config has one too"),
        ({"ds_config": {"zero_optimization": 3}}, "zero_optimization must hold names"),
        ({"precision": "fp32", "ds_config": {"bf16": {"enabled": True}}}, "ds_config says bf16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(values, words):
    with pytest.raises(ValueError, match=words):
        TrainConfig.from_values(values)


@pytest.mark.parametrize(
    ("model", "batch", "rate"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", 4, 2e-5),
        ("models/llama-2-13B/", 1, 2e-5),
        ("bigscience/bloomz-7b1", 1, 2e-5),
        ("baichuan-inc/Baichuan2-13B-Chat", 4, 1e-6),
    ],
)
def test_a_preset_applies_by_the_last_part_of_the_name(model, batch, rate):
    config = TrainConfig.from_pretrained(model)
    assert (config.batch_size, config.learning_rate, config.peft_type) == (batch, rate, PeftType.LoRA)
    assert TrainConfig.from_pretrained(model, batch_size=2).batch_size == 2
    assert TrainConfig.from_pretrained("Llama-2-7b/other").peft_type == PeftType.ALL
    assert len(PRESETS) == 7


@pytest.mark.parametrize(
    ("model", "values", "words"),
    [
        ("gpt2", {"learning_rate": 1e-3}, "learning_rate=0.001 is outside the advised 1e-05 to 4e-05"),
        ("gpt2", {"peft_type": "P-tuning", "learning_rate": 1e-3}, "0.003 to 0.1"),
        ("Llama-2-7b", {"batch_size": 8}, "outside the advised 1 to 4"),
        ("Llama-2-7b", {"max_seq_len": 100}, "not one of the advised"),
        ("ChatGLM2-6B", {"peft_type": "P-tuning"}, "advised ALL, LoRA"),
    ],
)
def test_outside_a_range_is_one_warning_or_on_request_an_error(model, values, words):
    with pytest.warns(UserWarning, match=words):
        config = TrainConfig.from_pretrained(model, **values)
    config.seed = 1
    with pytest.raises(ValueError, match=words):
        TrainConfig.from_pretrained(model, strict_limits=True, **values)


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_a_file_holds_a_config_whole(tmp_path, name):
    config = TrainConfig(model="1e5", peft_type="LoRA", extras={"rate": 1e-8, "name": "2e-5", "é": [None, "no"]})
    config.to_file(tmp_path / name)
    assert TrainConfig.from_file(tmp_path / name) == config
    assert TrainConfig.from_file(tmp_path / name, tp=2).tp_size == 2


def test_version_1_opens():
    config = TrainConfig.from_file(Path(__file__).parent / "samples/config-v1.yaml")
    assert (config.tp_size, config.data, config.peft_config, config.epoch) == (2, ["chats.jsonl"], {"r": 8}, 3)
    assert config.ds_config["optimizer"]["params"] == {"eps": 1e-8}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("seed: 1\nseed: 2", "has 'seed' twice"),
        ('{"seed": 1, "seed": 2}', "has 'seed' twice"),
        ("- 1", "must hold names"),
        ("a: [", "not valid YAML or JSON"),
        ("seed: !!python/name:os.getcwd", "not valid YAML or JSON"),
        ("version: 2", "Upgrade oslo"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, words):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"bad.yaml.* {words}"):
        TrainConfig.from_file(tmp_path / "bad.yaml")


def test_a_config_and_the_commands_load_no_torch():
    code = "import sys, oslo.cli, oslo.training; oslo.training.TrainConfig(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(
    ("fields", "use", "in_python", "in_a_config"),
    [
        ({"fsdp_shard_size": 2}, {}, "Pass fsdp=True as well", "Pass fsdp as well"),
        (
            {"pp": 2, "ds_config": {"zero_optimization": {"stage": 3}}},
            {"zero_stage": 3},
            "_parallel_size=1",
            "pp_size=1",
        ),
        ({"fsdp": True, "ds_config": {"bf16": {}}}, {"zero_stage": 0}, "True and DeepSpeed", "fsdp and ds_config"),
        ({"fsdp": True, "fsdp_shard_size": 2, "dp": 3}, {"replicas": 3}, "the number of replicas", "divide dp_size"),
        ({"pp": 2, "optimizer": "lomo"}, {"has_lomo": True}, "Use tensor_parallel_size", "Use tp_size"),
    ],
)
def test_a_conflict_is_told_in_the_callers_words(fields, use, in_python, in_a_config):
    with pytest.raises(ValueError, match=in_a_config):
        TrainConfig.from_values(fields)
    named = TrainConfig.renamed(fields)
    with pytest.raises(ValueError, match=in_python):
        Layout(**{name: named[field] for name, field in LAYOUT_FIELDS.items() if field in named}).check(**use)
