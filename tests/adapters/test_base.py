"""An adapter carries what its base needs, so that merging, serving or loading it gives the trained model's logits."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import oslo
from oslo.cli import main
from oslo.modeling.adapted_source import arguments_for_base
from oslo.serving import DeployConfig
from oslo.serving.served import Served
from tests.adapters.test_adapters import LLAMA, lora, train
from tests.checkpoint.folders import assert_same_tensors, json_in, publish, tensors_in, word_tokenizer
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.models import VOCABULARY, Layout
from tests.support.serving import call, running

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
SAMPLES = Path(__file__).parent / "samples"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "rope_theta": 10000.0}
ENDS = ["embed_tokens", "lm_head"]
GROWN = {"resize_token_embeddings": VOCABULARY + 2}
load = oslo.AutoModelForCausalLM.from_pretrained_with_parallel
load_plain = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits(model):
    last = model.config.vocab_size - 1
    return model.eval()(input_ids=torch.tensor([[3, last, 5, last - 1, 4, 6, 1, 3, 2, 5]])).logits


def write_base(root, **overrides):
    models.plain(LLAMA, num_hidden_layers=2, **overrides).save_pretrained(root / "base")
    word_tokenizer().save_pretrained(root / "base")


def train_adapter(root, layout, arguments, config):
    model = oslo.get_peft_model(load(root / "base", seed=0, **layout.arguments, **arguments), config)
    train(model, LLAMA, True)
    model.generation_config.eos_token_id = [7, 2]
    model.save_pretrained(root / "adapter")
    return logits(model)


def load_and_merge(root, layout):
    """As the server's workers do."""
    adapter = str(root / "adapter")
    model = oslo.load_peft_model(load(root / "base", **layout.arguments, **arguments_for_base(adapter, {})), adapter)
    before, model = logits(model), model.merge_and_unload()
    model.save_pretrained(root / "on ranks")
    return [before, logits(model.fuse())]


def merge(root, *flags):
    main(["merge", str(root / "adapter"), str(root / "merged"), *flags])
    model, report = load_plain(root / "merged", output_loading_info=True)
    assert not any(report.values())
    return model


CASES = {
    "YaRN": (False, {"rope_parameters": YARN}, {}),
    "added tokens": (False, GROWN, {"modules_to_save": ENDS}),
    "added tokens, tied": (True, GROWN, {"modules_to_save": ENDS}),
    "added tokens that are not trained": (False, GROWN, {}),
    "a copy of a tied head": (True, GROWN, {"modules_to_save": ["lm_head"]}),
    "a copy of a tied embedding": (True, GROWN, {"modules_to_save": ["embed_tokens"]}),
    "LoRA on a tied head": (True, {}, {"target_modules": ["q_proj", "lm_head"]}),
}
QUICK = [
    ("YaRN", Layout(1, 2)),
    ("added tokens, tied", Layout(2, 1)),
    ("added tokens that are not trained", Layout(1, 2)),
    ("a copy of a tied embedding", Layout(1, 2)),
    ("LoRA on a tied head", Layout(2, 1)),
]


@pytest.mark.parametrize(
    ("case", "layout"),
    [*QUICK, *(pytest.param(case, Layout(2, 2), marks=pytest.mark.slow) for case in CASES)],
    ids=str,
)
def test_a_merged_adapter_gives_the_trained_logits(ranks, tmp_path, case, layout):
    is_tied, arguments, options = CASES[case]
    write_base(tmp_path, tie_word_embeddings=is_tied)
    config = lora(**{"target_modules": ["q_proj"], **options})
    trained = ranks.run(2, train_adapter, tmp_path, Layout(1, 2), arguments, config)[0]

    stock = load_plain(tmp_path / "base", **{key: value for key, value in arguments.items() if key not in GROWN})
    stock.resize_token_embeddings(trained.shape[-1], mean_resizing=False)
    assert_same([logits(peft.PeftModel.from_pretrained(stock, tmp_path / "adapter"))], trained)

    assert_same(ranks.run(layout.size, load_and_merge, tmp_path, layout), [trained, trained])
    merged = merge(tmp_path)
    assert_same([logits(merged), logits(load_plain(tmp_path / "on ranks"))], trained)
    assert merged.generation_config.eos_token_id == [7, 2] and (tmp_path / "merged/tokenizer.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ENDS, "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [VOCABULARY, VOCABULARY + 1]},
        {"target_modules": ["q_proj"], "modules_to_save": ENDS[:1], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "use_dora": True},
    ],
    ids=["LoRA on the embedding", "tied LoRA", "trainable tokens", "tied copies", "DoRA on the head"],
)
def test_the_adapters_that_only_replicas_take_merge_too(ranks, tmp_path, options, is_tied):
    write_base(tmp_path, tie_word_embeddings=is_tied)
    (trained,) = ranks.run(1, train_adapter, tmp_path, Layout(1, 1), GROWN, lora(**options))
    assert_same([logits(merge(tmp_path))], trained)


def resize_in_transformers_and_train(root):
    torch.manual_seed(0)
    model = load_plain(root / "base", rope_parameters=YARN)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model = oslo.get_peft_model(oslo.parallelize(model, tensor_parallel_size=2), lora())
    model.save_pretrained(root / "adapter", safe_serialization=False)
    return logits(model)


def test_what_was_changed_before_parallelize_is_carried_too(ranks, tmp_path):
    write_base(tmp_path)
    trained, _ = ranks.run(2, resize_in_transformers_and_train, tmp_path)
    assert_same([logits(merge(tmp_path))], trained)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ENDS}, {}, {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}],
    ids=["trained", "frozen", "kept tied"],
)
def test_a_stock_adapter_with_added_tokens_merges(tmp_path, options):
    write_base(tmp_path, tie_word_embeddings="ensure_weight_tying" in options)
    torch.manual_seed(0)
    model = load_plain(tmp_path / "base")
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    train(model := peft.get_peft_model(model, lora(target_modules=["q_proj"], **options)), LLAMA, False)
    model.save_pretrained(tmp_path / "adapter")
    assert_same([logits(merge(tmp_path))], logits(model))


def adapt(cls, root, config, **arguments):
    model = oslo.get_peft_model(cls.from_pretrained_with_parallel(root / "base", seed=0, **arguments), config)
    model.save_pretrained(root / "adapter")
    with torch.no_grad():
        return model.eval()(**models.tokens(side="right")).logits


def test_a_classifier_keeps_its_number_of_labels(ranks, tmp_path):
    write_base(tmp_path)
    cls, config = oslo.LlamaForSequenceClassification, lora(task_type="SEQ_CLS")
    (trained,) = ranks.run(1, adapt, cls, tmp_path, config, num_labels=5)
    main(["merge", str(tmp_path / "adapter"), str(tmp_path / "merged")])
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert_same([merged(**models.tokens(side="right")).logits.detach()], trained)


def test_a_multimodal_base_keeps_its_names_and_the_overrides_of_its_text_config(ranks, tmp_path):
    publish("gemma3", tmp_path / "base", blocks=2)
    overrides = {"text_config": {"query_pre_attn_scalar": 3}}
    (trained,) = ranks.run(1, adapt, oslo.AutoModelForCausalLM, tmp_path, lora(target_modules=["q_proj"]), **overrides)
    assert json_in(tmp_path / "adapter", "oslo_adapter.json")["config"] == {"text_config.query_pre_attn_scalar": 3}
    stock = peft.PeftModel.from_pretrained(load_plain(tmp_path / "base", **overrides), tmp_path / "adapter")
    assert_same([stock(**models.tokens(side="right")).logits.detach()], trained)
    stock.merge_and_unload().save_pretrained(tmp_path / "plain")
    assert merge(tmp_path).config.text_config.query_pre_attn_scalar == 3
    assert_same([tensors_in(tmp_path / "merged")], tensors_in(tmp_path / "plain"))


def test_a_merged_adapter_has_the_dtype_of_its_base_unless_another_is_asked_for(ranks, tmp_path):
    models.plain(LLAMA).bfloat16().save_pretrained(tmp_path / "base")
    ranks.run(1, adapt, oslo.LlamaForCausalLM, tmp_path, lora(init_lora_weights=True), dtype=torch.float32)
    merge(tmp_path)
    assert_same_tensors(tmp_path / "merged", tmp_path / "base")
    assert merge(tmp_path, "--dtype", "fp32").dtype == torch.float32


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    """With YaRN, dropout and added tokens. Gives the folder that has the base and the adapter."""
    write_base(root := tmp_path_factory.mktemp("trained"))
    arguments = {"rope_parameters": YARN, "attention_dropout": 0.1, **GROWN}
    ranks.run(1, train_adapter, root, Layout(1, 1), arguments, lora(modules_to_save=ENDS))
    word_tokenizer(VOCABULARY + 2).save_pretrained(root / "adapter")
    return root


def stop_tokens_after_loading(root, **arguments):
    model = load(root / "base", tensor_parallel_size=2, **arguments)
    return oslo.load_peft_model(model, root / "adapter").generation_config.eos_token_id


def test_a_base_that_lacks_an_override_is_refused_unless_the_logits_are_the_same(ranks, trained):
    for arguments, words in ((GROWN, "rope_parameters={"), ({"rope_parameters": YARN}, "resize_token_embeddings=103")):
        errors = ranks.run(2, error_from, stop_tokens_after_loading, trained, **arguments)
        assert all(f"Load the model with {words}" in error for error in errors), errors
    assert ranks.run(2, stop_tokens_after_loading, trained, rope_parameters=YARN, **GROWN) == [[7, 2]] * 2
    with pytest.raises(ValueError, match="was trained with"):
        oslo.load_peft_model(load_plain(trained / "base"), trained / "adapter")


def test_the_server_knows_the_added_tokens(trained):
    served = Served(DeployConfig(model=trained / "adapter"))
    assert served.vocabulary == len(served.tokenizer) == VOCABULARY + 2


@pytest.mark.slow
def test_a_served_adapter_answers_as_the_trained_model(trained):
    stock = load_plain(trained / "base", rope_parameters=YARN)
    stock.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    stock, prompt = peft.PeftModel.from_pretrained(stock, trained / "adapter"), [3, 102, 5, 101, 4, 6]
    made = stock.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=[7, 2])[0, len(prompt) :]
    asked = {"prompt": " ".join(f"w{token}" for token in prompt), "max_tokens": 12, "temperature": 0}
    with running(DeployConfig(model=trained / "adapter", port=0, tensor_parallel_size=2)) as server:
        text = call(server.url, "completions", asked)[1]["choices"][0]["text"]
        assert server._served.generation_configs[None].eos_token_id == [7, 2]
    assert len(made) > 3 and text.split() == [f"w{token}" for token in made.tolist() if token not in (7, 2)]


def test_the_base_is_read_from_where_it_was_for_training_unless_another_is_named(ranks, tmp_path):
    models.plain(LLAMA).save_pretrained(tmp_path / "base/inner", variant="one")
    location = {"subfolder": "inner", "variant": "one"}
    (trained,) = ranks.run(1, adapt, oslo.LlamaForCausalLM, tmp_path, lora(target_modules=["q_proj"]), **location)
    assert_same([merge(tmp_path)(**models.tokens(side="right")).logits.detach()], trained)
    assert not location.keys() & arguments_for_base(str(tmp_path / "adapter"), {}, str(tmp_path / "merged")).keys()


def adapt_twice(root):
    model = oslo.get_peft_model(load(root / "base"), lora()).merge_and_unload()
    oslo.get_peft_model(model, lora()).save_pretrained(root / "adapter")


def test_an_adapter_that_was_trained_on_top_of_a_merged_one_is_not_merged_without_it(ranks, tmp_path):
    write_base(tmp_path)
    ranks.run(1, adapt_twice, tmp_path)
    with pytest.raises(SystemExit, match="after another adapter had been merged"):
        merge(tmp_path)


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """Their base is named by a relative path."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "run", "overrides"),
    [
        ("without-record", None, {}),
        ("without-record", "model_args: {rms_norm_eps: 0.5, dtype: bfloat16}", {"rms_norm_eps": 0.5}),
        ("record-v1", None, {"rope_parameters": YARN}),
    ],
    ids=["no record", "no record but a run's config", "version 1"],
)
def test_stored_samples_merge(samples, name, run, overrides):
    (samples / name).rename(samples / "adapter")
    if run:
        (samples / "adapter/train_config.yaml").write_text(run)
    stock = load_plain("base", **overrides)
    stock.resize_token_embeddings(9, mean_resizing=False)
    assert_same([logits(merge(samples))], logits(peft.PeftModel.from_pretrained(stock, "adapter")))


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "oslo_adapter.json is damaged"), ('{"format": "oslo-adapter", "version": 2}', "has format version 2")],
    ids=["damaged", "newer"],
)
def test_a_record_that_cannot_be_read_is_named(samples, text, words):
    (samples / "record-v1/oslo_adapter.json").write_text(text)
    with pytest.raises(SystemExit, match=words):
        main(["merge", "record-v1", "merged"])


def train_while_the_base_is_out_of_reach(root):
    base = load(root / "base", rope_parameters=YARN)
    (root / "base").rename(root / "away")
    model = oslo.get_peft_model(base, lora())
    train(model, LLAMA, True)
    model.save_pretrained(root / "adapter")
    (root / "away").rename(root / "base")
    return logits(model)


def test_the_overrides_are_recorded_even_if_the_bases_config_cannot_be_read(ranks, tmp_path):
    write_base(tmp_path)
    (expected,) = ranks.run(1, train_while_the_base_is_out_of_reach, tmp_path)
    assert_same(ranks.run(1, load_and_merge, tmp_path, Layout(1, 1)), [expected, expected])
