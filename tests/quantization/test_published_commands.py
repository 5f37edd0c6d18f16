"""A published form through `oslo train`, `oslo merge` and `oslo serve`."""

import json

import peft
import pytest
import torch
import transformers

import oslo
from oslo.quantization.convert import quantized_weights
from oslo.serving import DeployConfig
from oslo.verification.low_precision import write_low_precision
from tests.quantization.published import random_model_of, written
from tests.quantization.support import answers, lora, stock
from tests.quantization.test_entry_points import train
from tests.quantization.test_published import EXPERTS
from tests.support import training
from tests.support.commands import printed_by
from tests.support.compare import assert_same
from tests.support.serving import call, running


def held_under_oslo_train(folder):
    model = oslo.training.TrainConfig(model=str(folder), peft_type="LoRA").build_model()
    return len(quantized_weights(model.get_base_model()))


@pytest.mark.slow
def test_oslo_train_keeps_a_published_form_under_lora_resumes_and_merges(ranks, tmp_path):
    published, widened = written("gpt_oss", "mxfp4")
    assert ranks.run(1, held_under_oslo_train, published) == [4]
    flags = ("--peft-type", "LoRA", "--save-per-n-steps", 2)
    expected = train(ranks, 1, widened, tmp_path / "widened", *flags, quantization=None)
    assert_same([train(ranks, 2, published, tmp_path / "run", "--tp", 2, *flags, quantization=None)], expected)
    for run in ("widened", "run"):  # it is one base, however it is held
        resume = ("--resume", tmp_path / run / "checkpoint-2", "--pp", 2)
        resumed = train(ranks, 2, published, tmp_path / f"after-{run}", *flags, *resume, quantization=None)
        assert_same([resumed[-2:]], expected[-2:])

    ranks.run(1, printed_by, ["merge", tmp_path / "run", tmp_path / "merged"])
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    adapted = peft.PeftModel.from_pretrained(stock(widened, None), tmp_path / "run")
    assert_same([answers(stock(tmp_path / "merged", None))], answers(adapted))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--no-fuse",)], ids=str)
def test_zero_3_trains_an_adapter_on_stored_experts(ranks, tmp_path, flags):
    published, widened = written("gpt_oss", "mxfp4")
    expected = train(ranks, 1, widened, tmp_path / "alone", "--peft-type", "LoRA", quantization=None)
    flags = (*flags, "--peft-type", "LoRA", "--ds-config", json.dumps(training.zero(3)), "--batch-size", 2)
    assert_same([train(ranks, 2, published, tmp_path / "zero", *flags, quantization=None)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("model_args", [{}, {"dequantize": False}], ids=str)
def test_the_server_gives_the_scores_of_an_adapter_on_a_published_form(chatty, tmp_path, model_args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    published, widened, adapter = (tmp_path / name for name in ("published", "widened", "adapter"))
    write_low_precision(random_model_of("gpt_oss", vocab_size=len(tokenizer)), published, "mxfp4", widened)
    tokenizer.save_pretrained(published)
    reference = peft.get_peft_model(stock(widened, None), lora(target_modules=["q_proj"], target_parameters=EXPERTS))
    reference.peft_config["default"].base_model_name_or_path = str(published)
    reference.save_pretrained(adapter)
    ids = tokenizer("Oslo is cold", return_tensors="pt").input_ids
    expected = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].detach()
    with running(DeployConfig(model=adapter, name="tuned", model_args=model_args, port=0)) as server:
        asked = {"model": "tuned", "prompt": ids[0].tolist(), "max_tokens": 2, "logprobs": 1, "echo": True}
        found = call(server.url, "completions", asked)[1]["choices"][0]["logprobs"]["token_logprobs"]
    assert_same([torch.tensor(found[1 : ids.shape[1]])], expected)
