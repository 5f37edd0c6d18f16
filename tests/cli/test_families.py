"""Each of the twelve families, as it is published and by its name, through plan, train, merge and serve."""

import json

import peft
import pytest
import torch
import transformers

from oslo.cli import make_parser
from oslo.cli.arguments import given_fields
from oslo.serving import DeployConfig
from oslo.verification.published import CHECKPOINTS, FAMILIES
from tests.checkpoint.folders import json_in, tensors_in, word_tokenizer
from tests.support.commands import printed_by
from tests.support.published import write_published
from tests.support.ranks import in_new_process
from tests.support.serving import call, running

# The checkpoint of each family that has the most to go wrong, and what its two ranks are.
RUNS = {
    "Qwen/Qwen3.5-35B-A3B": "--pp 2",
    "Qwen/Qwen3.8-Flash-Next": "--tp 2",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": "--dp 2 --ep 2",
    "google/gemma-4-E2B-it": "--pp 2",
    "openai/gpt-oss-20b": "--tp 2",
    "moonshotai/Kimi-K2.5": "--tp 2",
    "deepseek-ai/DeepSeek-V4-Flash": "--tp 2",
    "zai-org/GLM-5.2": "--pp 2",
    "Qwen/Qwen3-VL-30B-A3B-Instruct": "--tp 2",
    "mistralai/Mistral-Small-4-119B-2603": "--dp 2 --fsdp",
    "Qwen/Qwen3-30B-A3B": "--dp 2",
    "meta-llama/Llama-3.1-8B": "--cp 2",
}
WORDS = 2 * [*range(30, 40)]  # none is a special token of a tiny model, nor begins as one does
NEW_TOKENS = 5


def test_every_family_has_a_run():
    assert all(any(checkpoint.name in RUNS for checkpoint in family) for family in FAMILIES.values())


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def tokenizer_of_words():
    """transformers gives some types a tokenizer class of their own, which keeps the added tokens whole."""
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(text_of(WORDS).split())
    return tokenizer


def assert_merged(cls, widened, adapter, merged):
    """The merged folder has peft's own merge, in the published class, and far from the base."""
    is_of_text_form = any(".model.model.layers." in name for name in peft.load_peft_weights(str(adapter)))
    loader = transformers.AutoModelForCausalLM if is_of_text_form else cls
    base, found = (loader.from_pretrained(folder, dtype=torch.float32) for folder in (widened, merged))
    before = {name: value.clone() for name, value in base.state_dict().items()}
    expected = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(found.state_dict(), expected, rtol=2**-7, atol=1e-3)  # it is rounded to bf16
    assert max(float((expected[name] - before[name]).abs().max()) for name in before) > 0.01
    assert json_in(merged)["architectures"] == [cls.__name__] and "quantization_config" not in json_in(merged)
    assert tensors_in(merged).keys() >= tensors_in(widened).keys()


def assert_served(cls, merged):
    flags = make_parser().parse_args(["serve", str(merged), "--port", "0", "--dtype", "float32"])
    request = {"prompt": text_of(WORDS[:7]), "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
    with running(DeployConfig.from_values(given_fields(flags, DeployConfig))) as server:
        status, answer = call(server.url, "completions", request)
    assert status == 200, answer

    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer(request["prompt"], return_tensors="pt").input_ids
    assert prompt.tolist() == [WORDS[:7]]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    made = cls.from_pretrained(merged, dtype=torch.float32).generate(prompt, **options)
    served = answer["choices"][0]
    tokens = made.sequences[0, prompt.shape[1] :]
    assert served["text"].split() == tokenizer.decode(tokens, skip_special_tokens=True).split()
    expected = [float(logits.log_softmax(-1).max()) for logits in made.logits]
    assert served["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_published_checkpoint_is_planned_trained_merged_and_served(ranks, hub, client, tmp_path, name):
    source, widened, adapter, merged = (tmp_path / folder for folder in ("source", "widened", "adapter", "merged"))
    cls, drafting = write_published(CHECKPOINTS[name], source, tokenizer_of_words(), widened)
    hub.publish(name, source)

    words = ["plan", name, "--gpus", 2, "--gpu-memory", "1GB", "--mode", "lora", "--seq-len", 32, "--batch-size", 2]
    plan = json.loads(in_new_process(client.call, printed_by, [*words, "--json"]))
    assert plan["layouts"] and plan["parameters"] == cls.from_pretrained(widened).num_parameters()
    assert all(file.endswith("config.json") for _, file in +hub.downloads)

    data = tmp_path / "data.txt"
    data.write_text("".join(text_of(WORDS[: 9 + row]) + "\n" for row in range(8)))
    words = ["train", "--model", name, "--data", data, "--peft-type", "lora", "--output-dir", adapter]
    words += ["--max-steps", 3, "--learning-rate", 0.02, "--trainset-rate", 0, "--report-to", "csv"]
    ranks.run(2, client.call, printed_by, [*words, *RUNS[name].split()])
    losses = [float(line.split(",")[1]) for line in (adapter / "logs/loss.csv").read_text().split()[1:]]
    assert losses[-1] < losses[0]

    ranks.run(1, client.call, printed_by, ["merge", adapter, merged])
    assert_merged(cls, widened, adapter, merged)
    assert all(torch.equal(tensors_in(merged)[key], value) for key, value in drafting.items())
    assert max(hub.downloads.values()) == 1
    assert_served(cls, merged)
