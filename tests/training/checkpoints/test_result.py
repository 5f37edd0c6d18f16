"""The folder that a run leaves is one that other tools take for its source."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

from oslo.cli import main
from oslo.training import TrainConfig, Trainer
from tests.checkpoint.folders import assert_same_tensors, json_in, publish, tensors_in, word_tokenizer
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import assert_same
from tests.support.training import records

END = 47  # the tokenizer's end token. The model's is 2.


def outline(folder):
    return {name: (value.shape, value.dtype) for name, value in tensors_in(folder).items()}


def write_source(key, root):
    """In bf16, with a tokenizer and a processor's config."""
    cls = publish(key, root / "fp32", blocks=2)
    cls.from_pretrained(root / "fp32", dtype=torch.bfloat16).save_pretrained(root / "source")
    word_tokenizer(end=END).save_pretrained(root / "source")
    (root / "source/preprocessor_config.json").write_text('{"size": 3}')


def run_command(root, *flags):
    (root / "data.jsonl").write_text("".join(json.dumps({"text": f"w3 w{n} w9 w5"}) + "\n" for n in range(4, 12)))
    paths = ["--model", root / "source", "--data", root / "data.jsonl", "--output-dir", root / "out"]
    settings = ["--max-steps", 1, "--save-per-n-steps", 1, "--trainset-rate", 0, "--report-to", "csv"]
    return ["train", *paths, *settings, "--learning-rate", 0.01, *flags]


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args)
    return " ".join(str(warning.message) for warning in caught)


@pytest.fixture(
    scope="module",
    params=["mixtral", *(pytest.param(key, marks=pytest.mark.slow) for key in ("qwen3_moe", "deepseek_v3", "gemma3"))],
)
def run(request, ranks, tmp_path_factory):
    """The folder that has `source` and `out`, and the warnings of each rank."""
    write_source(request.param, root := tmp_path_factory.mktemp("run"))
    return root, ranks.run(2, warnings_of, printed_by, run_command(root, "--precision", "bf16", "--tp", 2))


def test_a_run_leaves_the_names_and_shapes_of_its_source_and_rounds_nothing(run):
    root, said = run
    source, result = tensors_in(root / "source"), tensors_in(root / "out")
    assert {name: value.shape for name, value in result.items()} == {
        name: value.shape for name, value in source.items()
    }
    trained = {name for name, value in result.items() if (value != source[name]).any()}
    assert trained and json_in(root / "out")["dtype"] == "float32" and "round" not in said[0]
    # An expert that got no token lies in one parameter with those that trained.
    dtypes = {name: torch.float32 if name in trained or ".experts." in name else source[name].dtype for name in source}
    assert {name: value.dtype for name, value in result.items()} == dtypes


def test_a_run_leaves_the_processor_and_the_template(run):
    root, _ = run
    for name in ("preprocessor_config.json", "chat_template.jinja"):
        assert (root / "out" / name).read_text() == (root / "source" / name).read_text()


def test_the_result_stops_at_the_end_token_of_its_tokenizer(run):
    root, _ = run
    plain = transformers.AutoModelForCausalLM.from_pretrained(root / "source")
    transformers.trainer_utils.align_special_tokens(plain, word_tokenizer(end=END))
    stops = json_in(root / "out", "generation_config.json")["eos_token_id"]
    assert stops == plain.generation_config.eos_token_id and stops[0] == END


def test_a_checkpoint_merges_into_the_result(run, tmp_path):
    root, _ = run
    checkpoint = root / "out/checkpoint-1"
    main(["merge", str(checkpoint), str(tmp_path)])
    assert_same_tensors(tmp_path, root / "out")
    for name in ("config.json", "generation_config.json", "preprocessor_config.json", "tokenizer.json"):
        assert json_in(tmp_path, name) == json_in(root / "out", name)
    main(["merge", str(checkpoint), str(tmp_path), "--dtype", "fp32"])
    assert {dtype for _, dtype in outline(tmp_path).values()} == {torch.float32}
    main(["merge", str(checkpoint), str(tmp_path), "--dtype", "bf16"])
    assert outline(tmp_path) == outline(root / "source")


def test_an_adapter_leaves_its_overrides_stop_tokens_and_processor(ranks, tmp_path):
    write_source("llama", tmp_path)
    flags = ["--peft-type", "lora", "--model-args", '{"rms_norm_eps": 0.5}']
    ranks.run(1, printed_by, run_command(tmp_path, *flags))
    assert {value.dtype for value in load_file(tmp_path / "out/adapter_model.safetensors").values()} == {torch.float32}
    assert json_in(tmp_path / "out", "generation_config.json")["eos_token_id"] == [END, 2]
    for adapter in ("out", "out/checkpoint-1"):
        merged = tmp_path / "merged" / adapter
        main(["merge", str(tmp_path / adapter), str(merged)])
        assert outline(merged) == outline(tmp_path / "source") and json_in(merged)["rms_norm_eps"] == 0.5
        assert json_in(merged, "generation_config.json")["eos_token_id"] == [END, 2]
        assert (merged / "preprocessor_config.json").is_file()


def logits_when_trained_further(root, **values):
    model = TrainConfig(model=root / "source", adapter=root / "out", tp_size=2, **values).build_model()
    return model.eval()(input_ids=torch.tensor([[3, 101, 5, 102]])).logits.detach()


def test_an_adapter_is_trained_further_with_its_overrides_and_added_tokens(ranks, tmp_path):
    write_source("llama", tmp_path)
    flags = ["--peft-type", "lora", "--model-args", '{"rms_norm_eps": 0.5}', "--add-tokens", "<a>", "<b>"]
    ranks.run(2, printed_by, run_command(tmp_path, *flags, "--pp", 2))
    main(["merge", str(tmp_path / "out"), str(tmp_path / "merged"), "--dtype", "fp32"])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.config.rms_norm_eps == 0.5
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")) == merged.config.vocab_size == 103
    expected = merged(input_ids=torch.tensor([[3, 101, 5, 102]])).logits.detach()
    for values in ({}, {"add_tokens": ["<a>", "<b>"]}):
        assert_same(ranks.run(2, logits_when_trained_further, tmp_path, **values), expected)


def save_untrained(root, tokenizer=None, norm=1.0001, **values):
    config = TrainConfig(model=root / "source", output_dir=root / "out", report_to=[], trainset_rate=0, **values)
    trainer = Trainer(config.build_model(), config, records(), tokenizer=tokenizer)
    trainer.model.model.norm.weight.data.fill_(norm)
    return warnings_of(trainer.save_model)


@pytest.mark.parametrize(
    ("values", "dtype", "of_untrained", "words"),
    [
        ({}, torch.float32, torch.float16, ""),
        ({"save_dtype": "fp32"}, torch.float32, torch.float32, ""),
        ({"save_dtype": "bf16"}, torch.bfloat16, torch.bfloat16, ""),
        ({"save_dtype": "fp16", "norm": 1e5}, torch.float32, torch.float16, "too large for float16"),
    ],
    ids=["auto", "fp32", "bf16", "overflow"],
)
def test_save_dtype_decides_and_no_rounding_is_silent(ranks, tmp_path, values, dtype, of_untrained, words):
    models.plain("LlamaForCausalLM").half().save_pretrained(tmp_path / "source")
    (said,) = ranks.run(1, save_untrained, tmp_path, **values)
    dtypes = {name: found for name, (_, found) in outline(tmp_path / "out").items()}
    assert dtypes.pop("model.norm.weight") == dtype and set(dtypes.values()) == {of_untrained}
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == dtype
    assert words in said and bool(words) == bool(said)


@pytest.mark.parametrize("template", [None, "another"])
def test_no_template_of_the_source_overrules_the_one_that_was_trained(ranks, tmp_path, template):
    write_source("llama", tmp_path)
    (tmp_path / "source/chat_template.json").write_text('{"chat_template": "the processor\'s"}')
    ranks.run(1, save_untrained, tmp_path)
    assert (tmp_path / "out/chat_template.jinja").is_file() and (tmp_path / "out/chat_template.json").is_file()
    tokenizer = word_tokenizer()
    tokenizer.chat_template = template
    ranks.run(1, save_untrained, tmp_path, tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert (tmp_path / "out/chat_template.json").is_file() == (template is None)
