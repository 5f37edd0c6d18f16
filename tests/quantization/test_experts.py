"""QLoRA on stacked experts, against bitsandbytes' values for the whole stack, and runs that left them unquantized."""

import json

import peft
import pytest
import torch

import oslo
from oslo.quantization.convert import quantized_weights
from tests.quantization.published import written
from tests.quantization.support import answers, load, lora, stock, with_rounded_experts
from tests.quantization.test_entry_points import train
from tests.quantization.test_published import EXPERTS, Case, check_lora
from tests.support import training
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.training import slow


def plain(model_type):
    return written(model_type, "mxfp4" if model_type == "gpt_oss" else "fp8")[1]


@pytest.mark.parametrize(
    "case",
    [
        Case("gpt_oss", "nf4-double", Layout(1, 1, 2, expert=2), "fused experts"),
        slow(Case("gpt_oss", "int8", Layout(2, 1), "experts")),
        slow(Case("gpt_oss", "fp4", Layout(1, 2), "fused recomputes")),
        slow(Case("llama4_text", "nf4", Layout(2, 1))),
        slow(Case("qwen3_moe", "int8", Layout(1, 1, 2), "fused fsdp")),
        slow(Case("gpt_oss", "nf4-double", Layout(2, 1, 2, expert=2), "fsdp")),
    ],
    ids=str,
)
def test_qlora_on_a_mixture_gives_the_loss_gradients_and_tokens_of_one_process(ranks, tmp_path, case):
    folder = plain(case.model_type)
    size = check_lora(ranks, folder, case, tmp_path, with_rounded_experts(folder, case.form), case.form)
    in_fp32 = sum(parameter.nbytes for parameter in stock(folder, None).model.layers.parameters())
    assert size < in_fp32 * (0.31 if case.form == "int8" else 0.2)


def stock_peft_error(folder):
    adapter = lora(target_modules=["q_proj"], target_parameters=EXPERTS)
    return error_from(peft.get_peft_model, load(folder, Layout(1, 1)), adapter)


def test_stock_peft_is_refused_where_it_would_pass_over_quantized_experts(ranks):
    assert "Use oslo.get_peft_model" in ranks.run(1, stock_peft_error, plain("gpt_oss"))[0]


def count_and_answers(model):
    return len(quantized_weights(model.get_base_model())), answers(model)


def reopened(folder, saved):
    layout = Layout(1, 1, 2, expert=2)
    for name, has_experts in (("with", True), ("without", False)):
        model = load(folder, layout, quantize_experts=has_experts)
        oslo.get_peft_model(model, lora(target_modules=["q_proj"])).save_pretrained(saved / name)
    return [
        count_and_answers(load(saved / "with", layout, None)),
        count_and_answers(load(saved / "without", layout, None)),
        count_and_answers(oslo.load_peft_model(load(folder, layout, fsdp=True).fuse(), saved / "without")),
    ]


def test_an_adapter_opens_on_the_experts_that_it_was_trained_on(ranks, tmp_path):
    folder = plain("gpt_oss")
    results = ranks.run(2, reopened, folder, tmp_path)
    record = json.loads((tmp_path / "without/oslo_adapter.json").read_text())
    assert "quantize_experts" not in record["config"]["quantization_config"]  # as earlier releases wrote it
    rounded = answers(peft.PeftModel.from_pretrained(with_rounded_experts(folder, "nf4"), tmp_path / "with"))
    unrounded = answers(peft.PeftModel.from_pretrained(stock(folder), tmp_path / "without"))
    assert_same(results, [(12, rounded), (8, unrounded), (8, unrounded)])


@pytest.mark.slow
@pytest.mark.parametrize("stage", [None, 2])
def test_a_run_that_left_its_experts_unquantized_resumes_so(ranks, tmp_path, stage):
    folder = plain("gpt_oss")
    flags = ("--batch-size", 2, "--ep", 2) if stage is None else ("--ds-config", json.dumps(training.zero(stage)))
    before = ("--model-args", '{"quantize_experts": false}', "--save-per-n-steps", 2)
    whole = train(ranks, 2, folder, tmp_path / "whole", *flags, *before)
    resumed = train(ranks, 2, folder, tmp_path / "resumed", *flags, "--resume", tmp_path / "whole/checkpoint-2")
    assert_same([resumed[-2:]], whole[-2:])


def trained_by_the_drop_in(folder, output, quantize_experts, checkpoint=None):
    model = load(folder, Layout(1, 1, 2), quantize_experts=quantize_experts)
    model = oslo.get_peft_model(model, lora(target_modules=["q_proj"]))
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1, "learning_rate": 1e-2}
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 35).view(4, 8)]
    oslo.Trainer(model, oslo.TrainingArguments(str(output), **steps), train_dataset=rows).train(checkpoint)
    return count_and_answers(model)


@pytest.mark.slow
def test_so_does_one_of_the_drop_in_trainer(ranks, tmp_path):
    whole, _ = ranks.run(2, trained_by_the_drop_in, plain("gpt_oss"), tmp_path / "whole", False)
    checkpoint = str(tmp_path / "whole/checkpoint-1")
    assert_same(ranks.run(2, trained_by_the_drop_in, plain("gpt_oss"), tmp_path / "resumed", None, checkpoint), whole)
