"""A merged save holds what plain transformers saves after loading the same source."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import oslo
from oslo.checkpoint.merge import merge_folder
from oslo.checkpoint.origin import origin_of
from oslo.checkpoint.published import Naming, Publisher
from oslo.cli import main
from oslo.families import tiny, verified
from oslo.modeling.mixin import drop_in
from tests.checkpoint.folders import assert_same_tensors, json_in, publish, tensors_in, word_tokenizer
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout

SAMPLES = Path(__file__).parent / "samples"
LLAMA, MIXTRAL = transformers.LlamaForCausalLM, transformers.MixtralForCausalLM
ALONE = Layout(1, 1)
TYPES_THAT_RUN = [key for key, verdict in verified.results().items() if "switches" in verdict]


def load(cls, source, layout=ALONE, **options):
    return drop_in(cls).from_pretrained_with_parallel(source, **layout.arguments, **options)


def save(cls, source, target, layout=ALONE, merging=True, loading=None, **options):
    load(cls, source, layout, **loading or {}).save_pretrained_with_parallel(target, merging, **options)


def save_both_forms(cls, root, layout):
    model = load(cls, root / "source", layout)
    model.save_pretrained_with_parallel(root / "merged", save_with_merging=True)
    model.save_pretrained_with_parallel(root / "split")


def check_both_forms(ranks, cls, root, layout):
    # Some types have a config of their own and another family's classes. The Auto classes keep that config.
    known = json_in(root / "source")["model_type"] in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.from_pretrained(root / "source") if known else None
    cls.from_pretrained(root / "source", config=config).save_pretrained(root / "plain")
    ranks.run(layout.size, save_both_forms, cls, root, layout)
    merge_folder(root / "split", root / "joined")
    for name in ("merged", "joined"):
        assert_same_tensors(root / name, root / "plain")
        assert json_in(root / name) == json_in(root / "plain")


@pytest.mark.parametrize(
    ("key", "layout"),
    [
        ("mixtral", Layout(2, 1)),
        ("gemma3", Layout(2, 1)),
        ("qwen3_moe", Layout(1, 2)),
        pytest.param("deepseek_v3", Layout(2, 2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_merged_save_and_oslo_merge_have_the_published_tensors(ranks, tmp_path, key, layout):
    cls = publish(key, tmp_path / "source", blocks=2)
    check_both_forms(ranks, cls, tmp_path, layout)
    assert_same_tensors(tmp_path / "merged", tmp_path / "source")


@pytest.mark.slow
@pytest.mark.parametrize("key", TYPES_THAT_RUN)
def test_every_type_is_saved_as_transformers_saves_it(ranks, tmp_path, key):
    cls = publish(key, tmp_path / "source")
    if key == "zaya":  # its router's last bias is a constant, which `publish` has changed and transformers resets
        cls.from_pretrained(tmp_path / "source").save_pretrained(tmp_path / "source")
    check_both_forms(ranks, cls, tmp_path, ALONE)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    publish("mixtral", folder := tmp_path_factory.mktemp("mixtral"), blocks=2)
    return folder


def save_by_other_ways(source, root):
    layout = Layout(2, 1)
    load(MIXTRAL, source).save_pretrained(root / "by transformers")
    oslo.parallelize(MIXTRAL.from_pretrained(source), **layout.arguments).save_pretrained(root / "parallelized")
    save(MIXTRAL, source, root / "split", layout, merging=False)
    save(MIXTRAL, root / "split", root / "through a split one", layout, max_shard_size="100KB")
    save(MIXTRAL, source, root / "as in memory", layout, save_original_format=False)
    config = transformers.AutoConfig.from_pretrained(source)
    oslo.MixtralForCausalLM.from_config_with_parallel(config, **layout.arguments).save_pretrained(root / "new")


def test_the_names_hold_however_the_model_was_made(ranks, tmp_path, mixtral):
    ranks.run(2, save_by_other_ways, mixtral, tmp_path)
    for name in ("by transformers", "parallelized", "through a split one"):
        assert_same_tensors(tmp_path / name, mixtral)
    assert tensors_in(tmp_path / "new").keys() == tensors_in(mixtral).keys()
    assert tensors_in(tmp_path / "as in memory").keys() == MIXTRAL.from_pretrained(mixtral).state_dict().keys()


@pytest.mark.slow
def test_a_deployed_model_saves_the_published_tensors(tmp_path, mixtral):
    with load(MIXTRAL, mixtral, Layout(2, 1), deployment=True) as model:
        model.save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, mixtral)


def test_only_the_conversions_that_the_source_needed_are_undone(ranks, tmp_path, mixtral):
    MIXTRAL.from_pretrained(mixtral).save_pretrained(tmp_path / "source", save_original_format=False)
    check_both_forms(ranks, MIXTRAL, tmp_path, ALONE)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "joined")


def test_a_conversion_takes_its_own_inputs_and_no_others(mixtral):
    model = MIXTRAL.from_pretrained(mixtral)
    state, taken = model.state_dict(), []
    publisher = Publisher({name: value.to("meta") for name, value in state.items()}, Naming.of(model), model.config, {})
    values = publisher.convert(taken.append(name) or state[name] for name in publisher.inputs)
    counts = [len(taken) for _ in values]
    assert sorted(set(counts)) == list(range(1, len(state) + 1)) and len(counts) == len(tensors_in(mixtral))


def test_a_class_that_transformers_lacks_merges_under_its_names_in_memory_with_a_warning(tmp_path):
    folder = shutil.copytree(SAMPLES / "split-v1-conversions", tmp_path / "split")
    config = json_in(folder) | {"model_type": "mine", "architectures": ["MyModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="keep their names in memory"):
        merge_folder(folder, tmp_path / "merged", dtype=torch.bfloat16)
    expected = tensors_in(SAMPLES / "merged-stacked-experts")
    assert_same([tensors_in(tmp_path / "merged")], {name: value.bfloat16() for name, value in expected.items()}, 0)
    merged = json_in(tmp_path / "merged")
    assert (merged["model_type"], merged["num_local_experts"], merged["dtype"]) == ("mine", 2, "bfloat16")


def sample_model(folder):
    """Element i of the parameter that sorts n-th is sin(100 n + i) / 2."""
    model = MIXTRAL(transformers.AutoConfig.from_pretrained(folder))
    for number, (_, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.data = torch.sin(100.0 * number + torch.arange(parameter.numel()).view_as(parameter)) / 2
    return model


def loaded_weights(folder):
    return weights(load(MIXTRAL, folder, Layout(2, 1)))


@pytest.mark.parametrize("name", ["merged-stacked-experts", "split-v1-experts", "split-v1-conversions"])
def test_stored_samples_load_and_merge_to_the_published_names(ranks, tmp_path, name):
    model = sample_model(SAMPLES / name)
    assert_same(ranks.run(2, loaded_weights, SAMPLES / name), weights(model))
    if name.startswith("split"):
        main(["merge", str(SAMPLES / name), str(tmp_path / "merged")])
        model.save_pretrained(tmp_path / "plain")
        assert_same([tensors_in(tmp_path / "merged")], tensors_in(tmp_path / "plain"))


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}], ids=["as stored", "loaded in fp32"])
def test_a_save_has_the_dtype_that_the_model_was_loaded_in(ranks, tmp_path, options):
    models.plain(LLAMA.__name__).bfloat16().save_pretrained(tmp_path / "source")
    LLAMA.from_pretrained(tmp_path / "source", **options).save_pretrained(tmp_path / "plain")
    for name, merging in (("merged", True), ("split", False)):
        ranks.run(2, save, LLAMA, tmp_path / "source", tmp_path / name, Layout(2, 1), merging, options)
    merge_folder(tmp_path / "split", tmp_path / "split")
    for name in ("merged", "split"):
        assert_same_tensors(tmp_path / name, tmp_path / "plain")


def test_another_dtype_spares_the_tensors_that_transformers_keeps_in_fp32(ranks, tmp_path):
    cls = publish("deepseek_v3", tmp_path / "source", blocks=2)
    cls.from_pretrained(tmp_path / "source", dtype=torch.bfloat16).save_pretrained(tmp_path / "plain")
    assert {value.dtype for value in tensors_in(tmp_path / "plain").values()} == {torch.bfloat16, torch.float32}
    ranks.run(2, save, cls, tmp_path / "source", tmp_path / "merged", Layout(1, 2), dtype="bf16")
    ranks.run(1, save, cls, tmp_path / "source", tmp_path / "split", merging=False)
    main(["merge", str(tmp_path / "split"), str(tmp_path / "joined"), "--dtype", "bf16"])
    for name in ("merged", "joined"):
        assert_same_tensors(tmp_path / name, tmp_path / "plain")
        assert json_in(tmp_path / name) == json_in(tmp_path / "plain")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "fp16"}, "model.norm.weight has values that are too large for float16"),
        ({"dtype": "int8"}, "must be fp32, bf16 or fp16"),
        ({"dtype": "bf16", "merging": False}, "A split checkpoint keeps the model's dtype"),
    ],
    ids=["overflow", "unknown", "split"],
)
def test_a_dtype_that_cannot_be_saved_is_refused_on_every_rank(ranks, tmp_path, options, words):
    model = models.plain(LLAMA.__name__)
    model.model.norm.weight.data[0] = 1e5
    model.save_pretrained(tmp_path / "source")
    errors = ranks.run(2, error_from, save, LLAMA, tmp_path / "source", tmp_path / "out", Layout(2, 1), **options)
    assert all(words in error for error in errors), errors
    assert not list(tmp_path.glob("out/*"))


@pytest.fixture
def source(tmp_path):
    """With a tokenizer, two chat templates and a processor's config."""
    folder, tokenizer = tmp_path / "source", word_tokenizer()
    models.plain(LLAMA.__name__).save_pretrained(folder)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "tools"}
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 3}')
    return folder


def small_files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.name != "config.json"}


def test_the_tokenizer_templates_and_processor_go_with_the_weights(ranks, tmp_path, source):
    expected = small_files(source)
    assert Path("additional_chat_templates/tool_use.jinja") in expected
    (source / "README.md").write_text("Of the source alone.")
    save_file({"unused": torch.ones(1)}, source / "consolidated.safetensors")
    for _ in range(2):  # the second time over the first's files
        ranks.run(2, save_both_forms, LLAMA, tmp_path, Layout(1, 2))
        merge_folder(tmp_path / "split", tmp_path / "joined")
    assert small_files(tmp_path / "merged") == small_files(tmp_path / "joined") == expected


def save_unsharded(source, target):
    load(LLAMA, source).save_pretrained(target)


def test_they_also_go_with_a_model_that_is_not_sharded(ranks, tmp_path, source):
    ranks.run(2, save_unsharded, source, tmp_path / "out")
    assert small_files(tmp_path / "out") == small_files(source)


@pytest.mark.parametrize("is_first", [True, False], ids=["before the model", "after it"])
def test_a_tokenizer_that_the_user_saves_is_the_one_that_loads(ranks, tmp_path, source, is_first):
    (source / "special_tokens_map.json").write_text('{"eos_token": "w5"}')
    steps = [
        lambda: word_tokenizer(end=9).save_pretrained(tmp_path / "out"),
        lambda: ranks.run(1, save, LLAMA, source, tmp_path / "out"),
    ]
    for step in steps if is_first else reversed(steps):
        step()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == 9
    assert (tmp_path / "out/preprocessor_config.json").is_file()


def save_after_removing_the_source(source, target):
    model = load(LLAMA, source, token="secret")
    assert "secret" in repr(origin_of(model)) and b"secret" not in pickle.dumps(origin_of(model))
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="without the tokenizer and processor files"):
        model.save_pretrained_with_parallel(target, save_with_merging=True)


def test_a_source_that_has_gone_costs_a_warning_and_not_the_weights(ranks, tmp_path, source):
    shutil.copytree(source, tmp_path / "copy")
    ranks.run(1, save_after_removing_the_source, source, tmp_path / "out")
    assert_same_tensors(tmp_path / "out", tmp_path / "copy")


@pytest.mark.slow
def test_a_model_from_the_hub_is_saved_with_its_tokenizer(ranks, tmp_path):
    name = "EleutherAI/pythia-70m"
    ranks.run(1, save, transformers.GPTNeoXForCausalLM, name, tmp_path)
    found, expected = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, name))
    assert found("Oslo is a city") == expected("Oslo is a city") and found.eos_token == expected.eos_token


def logits_of_text_form(folder, ids):
    return oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder)(ids).logits.detach()


def test_a_language_model_has_the_tied_head_that_only_the_outer_config_names(ranks, tmp_path):
    config = tiny.tiny_config(cls := transformers.Qwen3_5ForConditionalGeneration, transformers.Qwen3_5Config())
    config.tie_word_embeddings = True
    assert not config.text_config.tie_word_embeddings
    tiny.random_model(cls, config).save_pretrained(tmp_path)
    assert "lm_head.weight" not in tensors_in(tmp_path)
    ids = torch.arange(3, 9)[None]
    assert_same(ranks.run(1, logits_of_text_form, tmp_path, ids), cls.from_pretrained(tmp_path)(ids).logits.detach())
