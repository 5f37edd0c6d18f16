"""Hybrids under both trainers, with packing, and under `oslo plan`."""

import pytest
import torch
import transformers

import oslo
import oslo.trl
from oslo.training import PeftType, TrainConfig, Trainer
from tests.integrations.trl import runs
from tests.mixers import hybrids
from tests.planning.test_plan import planned
from tests.support.compare import assert_same, weights
from tests.support.models import Layout
from tests.support.training import config_for, records

RATE = 0.1
LAYOUTS = [Layout(2, 1), Layout(1, 2), Layout(1, 1, context=2)]


def after_one_step_on_each_record_alone(model_type):
    model = hybrids.plain(model_type)
    counts = [int((row["labels"][1:] != -100).sum()) for row in records()]
    for row, count in zip(records(), counts, strict=True):
        if count:
            loss = model(input_ids=row["input_ids"][None], labels=row["labels"][None]).loss
            (loss * count / sum(counts)).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return weights(model)


def by_oslos_trainer(model, layout, folder):
    settings = {"optimizer": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "max_seq_len": 30, "packing": True}
    Trainer(model, config_for(layout, folder, **settings), records()).train()


def by_trl(model, layout, folder):
    import datasets

    data = datasets.Dataset.from_list([{name: ids.tolist() for name, ids in row.items()} for row in records()])
    options = {"max_steps": 1, "learning_rate": RATE, "optim": "sgd", "max_grad_norm": 0, "padding_free": True}
    options |= {"per_device_train_batch_size": len(data), "max_length": None, "router_aux_loss_coef": 0.0}
    arguments = oslo.trl.SFTConfig(str(folder), **runs.OPTIONS | options)
    oslo.trl.SFTTrainer(model, args=arguments, processing_class=runs.tokenizer(), train_dataset=data).train()


def after_one_packed_step(train, model_type, layout, folder):
    model = oslo.parallelize(hybrids.plain(model_type), **layout.arguments).fuse()
    train(model, layout, folder)
    return weights(model)


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("model_type", hybrids.MAIN)
@pytest.mark.parametrize("train", [by_oslos_trainer, by_trl])
def test_a_packed_step_equals_one_on_each_record_alone(ranks, tmp_path, train, model_type, layout):
    found = ranks.run(layout.size, after_one_packed_step, train, model_type, layout, tmp_path)
    assert_same(found, after_one_step_on_each_record_alone(model_type))


def adapted_layers(folder):
    model = TrainConfig(model=folder, peft_type=PeftType.LoRA, output_dir=folder / "out").build_model()
    return {name.split(".")[-4] for name, _ in model.named_parameters() if "lora_A" in name}


def test_default_lora_leaves_out_the_layers_that_peft_refuses(ranks, tmp_path):
    hybrids.plain("nemotron_h").save_pretrained(tmp_path)
    (names,) = ranks.run(1, adapted_layers, tmp_path)
    assert {"in_proj", "q_proj", "up_proj"} <= names and "out_proj" not in names


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid", "qwen3_5_text"])
def test_a_plan_has_context_ranks_and_memory_that_is_linear_in_the_length(tmp_path, family):
    kinds = ["linear_attention", "full_attention"] * 2
    transformers.AutoConfig.for_model(
        family, num_hidden_layers=4, layer_types=kinds, vocab_size=1024, max_position_embeddings=131072
    ).save_pretrained(tmp_path)
    activations = []
    for length in (32768, 65536, 131072):  # with shorter rows, the peak may be where the weights are gathered
        plan, error = planned(tmp_path, 2, "800GB", "--seq-len", length, "--batch-size", 1, "--top", 100)
        assert error is None
        layout = next(one for one in plan["layouts"] if one["context"] == 2 and one["fsdp"])
        activations.append(layout["memory"]["activations"])
    short, middle, long = activations  # they include gathered weights, which do not grow
    assert 1.7 < (long - middle) / (middle - short) < 2.1
