"""Quantization in the commands, the trainers and a deployment."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import oslo
from oslo.serving import DeployConfig
from tests.integrations.trl import runs
from tests.planning.test_plan import planned
from tests.quantization.support import answers, load, lora, settings, stock
from tests.support import training
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.serving import call, running


def train(ranks, size, base, folder, *flags, quantization="nf4-double"):
    """Returns the loss of each step."""
    data = training.write_records(folder.parent / "data.jsonl")
    arguments = ["train", "--model", base, "--data", data, "--output-dir", folder]
    arguments += ["--quantization", quantization] if quantization else []
    arguments += ["--max-steps", 4, "--trainset-rate", 0, "--report-to", "csv", "--learning-rate", 1e-3, *flags]
    ranks.run(size, printed_by, arguments)
    return torch.tensor([float(line.split(",")[1]) for line in (folder / "logs/loss.csv").read_text().split()[1:]])


@pytest.mark.slow
def test_oslo_train_resumes_at_another_layout_and_oslo_merge_gives_a_plain_model(ranks, checkpoints, tmp_path):
    base = checkpoints["blocks"]
    alone = train(ranks, 1, base, tmp_path / "alone", "--save-per-n-steps", 2)
    resume = ("--resume", tmp_path / "alone/checkpoint-2")
    resumed = train(ranks, 4, base, tmp_path / "run", "--tp", 2, "--fsdp", "--batch-size", 2, *resume)
    assert_same([resumed[-2:]], alone[-2:])

    for flags, kind in (((), None), (("--dequantize",), "nf4-double")):
        ranks.run(1, printed_by, ["merge", tmp_path / "run", tmp_path / "merged", *flags])
        merged = stock(tmp_path / "merged", None)
        assert not hasattr(merged.config, "quantization_config")
        assert_same([answers(merged)], answers(peft.PeftModel.from_pretrained(stock(base, kind), tmp_path / "run")))


@pytest.mark.slow
def test_qlora_at_two_by_two_lowers_a_published_models_held_out_loss(ranks, tmp_path):
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    with (tmp_path / "chats.jsonl").open("w") as file:
        for start in range(0, 1200, 30):
            question, answer = " ".join(words[start : start + 10]), " ".join(words[start + 10 : start + 30])
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    command = ["train", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", tmp_path / "chats.jsonl"]
    flags = ["--quantization", "nf4", "--tp", 2, "--pp", 2, "--pipeline-micro-batch-size", 2, "--learning-rate", 1e-3]
    ranks.run(4, printed_by, [*command, *flags, "--output-dir", tmp_path / "out", "--report-to", "csv"])
    before, after = (
        float(line.split(",")[1]) for line in (tmp_path / "out/logs/eval_loss.csv").read_text().split()[1:]
    )
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")
    assert after < before - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_trains_an_adapter_on_quantized_weights(ranks, checkpoints, tmp_path, stage):
    alone = train(ranks, 1, checkpoints["blocks"], tmp_path / "alone")
    flags = ("--ds-config", json.dumps(training.zero(stage)), "--batch-size", 2)
    assert_same([train(ranks, 2, checkpoints["blocks"], tmp_path / "zero", *flags)], alone)


def test_training_the_quantized_weights_themselves_is_refused(ranks, checkpoints, tmp_path):
    stock(checkpoints["blocks"]).save_pretrained(tmp_path / "nf4")
    command = ["train", "--model", tmp_path / "nf4", "--data", training.write_records(tmp_path / "data.jsonl")]
    assert "only an adapter can be trained" in training.refusal_of(command)
    assert "quantization is for LoRA" in training.refusal_of([*command, "--quantization", "nf4", "--peft-type", "ALL"])
    assert "purely quantized" in ranks.run(1, trainer_error, tmp_path / "nf4", tmp_path)[0]


def trainer_error(base, folder):
    return error_from(oslo.Trainer, load(base, Layout(1, 1), None), oslo.TrainingArguments(str(folder)))


def with_trl(method, layout, source, folder):
    def quantized(path, layout):
        return stock(path) if layout is None else load(path, layout).fuse()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "load", quantized)
        script = runs.Script(method, "loaded", model="blocks").with_options(max_steps=3)
        return runs.run(script, layout, source, folder)


@pytest.mark.parametrize(
    ("method", "layout"), [training.slow("SFT", Layout(2, 2)), training.slow("DPO", Layout(2, 1, 2))], ids=str
)
def test_trls_trainers_log_what_they_log_with_bitsandbytes(ranks, checkpoints, tmp_path, method, layout):
    (tmp_path / "blocks").symlink_to(checkpoints["blocks"])
    peft.get_peft_model(stock(checkpoints["blocks"], None), lora()).save_pretrained(tmp_path / "adapter")
    expected = with_trl(method, None, tmp_path, tmp_path / "stock")
    for logs in ranks.run(layout.size, with_trl, method, layout, tmp_path, tmp_path / "oslo"):
        runs.assert_close(logs, expected)
    runs.assert_close(runs.weights_in(tmp_path / "oslo/final"), runs.weights_in(tmp_path / "stock/final"))


@pytest.mark.slow
def test_a_deployment_quantizes_in_its_workers(checkpoints):
    options = {"quantization_config": settings(), "tensor_parallel_size": 2, "deployment": True}
    with oslo.AutoModelForCausalLM.from_pretrained_with_parallel(checkpoints["blocks"], **options) as model:
        assert_same([answers(model)], answers(stock(checkpoints["blocks"])))


def save_adapter(base, folder):
    oslo.get_peft_model(load(base, Layout(1, 1)), lora(lora_alpha=12)).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("serves_adapter", [False, True])
def test_the_server_keeps_the_weights_quantized_under_an_adapter(ranks, chatty, tmp_path, serves_adapter):
    ranks.run(1, save_adapter, chatty, tmp_path)
    values = {"model": chatty, "quantization": "nf4", "adapters": {"tuned": tmp_path}}
    if serves_adapter:  # whose record says how its base was quantized
        values = {"model": tmp_path, "name": "tuned"}
    ids = transformers.AutoTokenizer.from_pretrained(chatty)("Oslo is cold", return_tensors="pt").input_ids
    expected = peft.PeftModel.from_pretrained(stock(chatty), tmp_path)(ids).logits[0, :-1].log_softmax(-1)
    with running(DeployConfig(**values, tensor_parallel_size=2, port=0)) as server:
        asked = {"model": "tuned", "prompt": ids[0].tolist(), "max_tokens": 2, "logprobs": 1, "echo": True}
        found = call(server.url, "completions", asked)[1]["choices"][0]["logprobs"]["token_logprobs"]
    assert_same([torch.tensor(found[1 : ids.shape[1]])], expected.gather(1, ids[0, 1:, None])[:, 0].detach())


def test_the_plan_for_a_70b_says_by_how_much_two_cards_miss_and_fits_it_on_four(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256).save_pretrained(tmp_path)
    plan, error = planned(tmp_path, 2, "24GB", "--quantization", "nf4-double")
    nearest = plan["nearest"]
    assert nearest["missing"] == nearest["memory"]["total"] - 0.9 * 24e9 > 0
    assert f"{nearest['missing'] / 1e9:.2f} GB more" in error and "4 GPUs would do" in error
    # Half of the blocks at 4 + 8 / 64 bits, and of the embedding and the head at 16. The rest is the adapter.
    frozen = (68.45e9 * 4.125 / 8 + 2.1e9 * 2) / 2
    assert frozen < nearest["memory"]["weights"] < frozen + 0.7e9
    assert "--quantization nf4-double" in nearest["command"] and "--peft-type LoRA" in nearest["command"]
