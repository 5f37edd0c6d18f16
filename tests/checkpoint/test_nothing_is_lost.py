"""A save gives back what the source had and the run did not train, byte for byte, and rounds nothing that it did."""

import copy
import json
import pickle
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from oslo.cli import main
from oslo.families import verified
from oslo.modeling.mixin import drop_in
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.checkpoint.folders import assert_same_tensors, json_in, publish_in_full, tensors_in, word_tokenizer
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import assert_same, weights
from tests.support.models import Layout

SAMPLE = Path(__file__).parent / "samples" / "split-v2"
TYPES_THAT_RUN = [key for key, verdict in verified.results().items() if "switches" in verdict]
CAUSAL_LM = oslo.AutoModelForCausalLM
FORMS = ("merged", "joined", "again")


def load(source, layout=None, cls=CAUSAL_LM, **options):
    return cls.from_pretrained_with_parallel(source, **layout.arguments if layout else {}, **options)


def save_in_every_form(root, layout=None, cls=CAUSAL_LM, **options):
    model = load(root / "source", layout, cls, **options)
    model.save_pretrained(root / "merged")
    model.save_pretrained_with_parallel(root / "split")
    load(root / "split", layout, cls, **options).save_pretrained_with_parallel(root / "again", save_with_merging=True)


def assert_given_back(root):
    main(["merge", str(root / "split"), str(root / "joined")])
    source = json_in(root / "source")
    for form in FORMS:
        assert_same_tensors(root / form, root / "source")
        saved = json_in(root / form)
        assert all(saved[name] == source[name] for name in ("model_type", "architectures", "dtype")), form
        assert saved.keys() >= {name for name in source if name.endswith("_config")}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Qwen3.5 with a tower, `mtp.*` tensors and an `A_log` in fp32."""
    folder = tmp_path_factory.mktemp("qwen")
    publish_in_full("qwen3_5", folder)
    for file in folder.glob("*.safetensors"):
        stored = {name: value.clone() for name, value in load_file(file).items()}
        save_file(stored | {name: torch.rand(len(stored[name])) for name in stored if "A_log" in name}, file)
    return folder


@pytest.fixture
def root(tmp_path, qwen):
    shutil.copytree(qwen, tmp_path / "source")
    return tmp_path


@pytest.mark.parametrize(
    ("key", "layout", "options"),
    [
        ("qwen3_5", Layout(2, 1), {}),
        ("nemotron_h", Layout(2, 1), {}),
        ("qwen3_moe", Layout(1, 1, 2, expert=2), {"fsdp": True}),
        pytest.param("qwen3_5_moe", Layout(2, 2), {}, marks=pytest.mark.slow),
        pytest.param("llama4", Layout(1, 2), {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_form_of_save_gives_back_the_source(ranks, tmp_path, key, layout, options):
    publish_in_full(key, tmp_path / "source")
    ranks.run(layout.size, save_in_every_form, tmp_path, layout, **options)
    assert_given_back(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("key", TYPES_THAT_RUN)
def test_every_type_is_given_back_as_it_is_published(ranks, tmp_path, key):
    """By the class that the sweep runs, unless transformers itself cannot load that from the published form."""
    published, cls = publish_in_full(key, tmp_path / "source"), class_for(default_config(key))
    if cls is not published:
        _, report = cls.from_pretrained(tmp_path / "source", output_loading_info=True)
        cls = published if report["missing_keys"] else cls
    ranks.run(1, save_in_every_form, tmp_path, cls=drop_in(cls))
    assert_given_back(tmp_path)
    shutil.rmtree(tmp_path)


def without_the_prefix(state):
    del state["lm_head.weight"]
    return {name.removeprefix("transformer."): value for name, value in state.items()} | {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4)
    }


def with_both_ends_of_a_tied_weight(state):
    return {name: value.clone() for name, value in state.items()}


def with_only_the_head_of_a_tied_weight(state):
    return {name: value for name, value in state.items() if "wte" not in name}


@pytest.mark.parametrize(
    "spell", [without_the_prefix, with_both_ends_of_a_tied_weight, with_only_the_head_of_a_tied_weight]
)
def test_the_names_are_those_of_the_source(ranks, tmp_path, spell):
    model = models.plain("GPT2LMHeadModel")
    model.save_pretrained(tmp_path / "source")
    save_file(spell(model.state_dict()), tmp_path / "source/model.safetensors")
    ranks.run(2, save_in_every_form, tmp_path, Layout(1, 2))
    assert_given_back(tmp_path)


def train(root, *flags):
    paths = ["--model", root / "source", "--data", root / "data.jsonl", "--output-dir", root / "out"]
    printed_by(
        [
            "train",
            *paths,
            "--tokenizer",
            root / "tokenizer",
            "--trainset-rate",
            0,
            "--report-to",
            "csv",
            "--batch-size",
            1,
            *flags,
        ]
    )


def is_same(one, other):
    return one.dtype == other.dtype and torch.equal(one, other)


def test_a_run_on_text_leaves_the_architecture_the_tower_and_all_that_it_trained(ranks, root):
    word_tokenizer().save_pretrained(root / "tokenizer")
    (root / "data.jsonl").write_text("".join(json.dumps({"text": f"w3 w{n} w9 w5"}) + "\n" for n in range(4, 12)))
    ranks.run(2, train, root, "--peft-type", "all", "--tp", 2, "--max-steps", 8, "--save-per-n-steps", 8)
    main(["merge", str(root / "out/checkpoint-8"), str(root / "joined")])
    assert_same_tensors(root / "joined", root / "out")

    source, result = tensors_in(root / "source"), tensors_in(root / "out")
    assert result.keys() == source.keys()
    untrained = [name for name in source if name.startswith(("model.visual.", "mtp."))]
    assert len(untrained) > 10 and all(is_same(result[name], source[name]) for name in untrained)
    matrices = [name for name in source if name.endswith("_proj.weight") and name not in untrained]
    assert all((result[name] != source[name]).float().mean() > 0.95 for name in matrices)

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(root / "out", output_loading_info=True)
    assert type(model).__name__ == json_in(root / "out")["architectures"][0] == "Qwen3_5ForConditionalGeneration"
    assert not report["missing_keys"] and model.dtype == torch.float32
    assert_same(ranks.run(1, weights_with_the_tower, root / "out/checkpoint-8"), weights(model), tolerance=0)


def weights_with_the_tower(source):
    return weights(load(source, cls=oslo.AutoModelForImageTextToText))


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"]], ids=["by default", "in the source's dtype"])
def test_merging_an_adapter_changes_only_the_layers_that_it_adapts(ranks, root, flags):
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "source")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(base, config).save_pretrained(root / "adapter")
    ranks.run(1, printed_by, ["merge", root / "adapter", root / "merged", *flags])
    source, merged = tensors_in(root / "source"), tensors_in(root / "merged")
    assert merged.keys() == source.keys() and json_in(root / "merged")["model_type"] == "qwen3_5"
    assert {source[name].dtype for name in source if "A_log" in name} == {torch.float32}
    assert all(is_same(merged[name], source[name]) != ("up_proj" in name) for name in source)


def change_one_slice(root, dtype):
    """On the second tensor rank alone, by less than bf16 can show."""
    model = load(root / "source", Layout(2, 1), dtype=dtype)
    if model.mpu.tensor.rank == 1:
        model.model.layers[0].mlp.up_proj.weight.data.mul_(1.001 if dtype == torch.float32 else 2)
    model.save_pretrained(root / "merged")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_in_another_dtype_only_what_has_changed_is_saved_in_that(ranks, root, dtype):
    ranks.run(2, change_one_slice, root, dtype)
    source, merged = tensors_in(root / "source"), tensors_in(root / "merged")
    (changed,) = (name for name in source if not is_same(merged[name], source[name]))
    assert changed.endswith("layers.0.mlp.up_proj.weight") and merged[changed].dtype == dtype


def save_over_the_source_and_then_without_it(root):
    model = load(root / "source", Layout(2, 1))
    model.save_pretrained(root / "source")
    model.save_pretrained(root / "merged")
    if model.mpu.world.rank == 0:
        shutil.rmtree(root / "source")
    torch.distributed.barrier()
    model.save_pretrained(root / "again")


def test_the_source_may_be_replaced_or_deleted_before_a_save(ranks, root, qwen):
    ranks.run(2, save_over_the_source_and_then_without_it, root)
    for form in ("merged", "again"):
        assert_same_tensors(root / form, qwen)


def save_after_overwriting_the_source(root):
    model = load(root / "source")
    for file in (root / "source").glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.warns(UserWarning) as caught:
        model.save_pretrained(root / "merged")
    return " ".join(str(warning.message) for warning in caught)


def test_a_source_that_is_overwritten_in_place_costs_a_warning_and_not_the_weights(ranks, root, qwen):
    (said,) = ranks.run(1, save_after_overwriting_the_source, root)
    assert "saved without model.visual" in said
    found, expected = map(transformers.AutoModelForCausalLM.from_pretrained, (root / "merged", qwen))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def save_copies(root):
    model = load(root / "source")
    copy.deepcopy(model).save_pretrained(root / "merged")
    pickle.loads(pickle.dumps(model)).save_pretrained(root / "again")
    model.save_pretrained(root / "joined", state_dict=model.state_dict())


def test_copies_of_a_model_give_back_its_source_too(ranks, root):
    ranks.run(1, save_copies, root)
    for form in FORMS:
        assert_same_tensors(root / form, root / "source")


def parallelize_and_save(root, factor):
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "source")
    for parameter in model.parameters():
        parameter.data = parameter.data * factor
    with warnings.catch_warnings(record=True, action="always") as caught:
        oslo.parallelize(model, **Layout(2, 1).arguments).save_pretrained(root / "merged")
    return " ".join(str(warning.message) for warning in caught)


def test_so_does_a_model_that_transformers_has_loaded_if_the_source_has_its_weights(ranks, root):
    ranks.run(2, parallelize_and_save, root, 1)
    assert_same_tensors(root / "merged", root / "source")
    said = ranks.run(2, parallelize_and_save, root, 2)
    assert "will not be saved with the model" in said[0] and "mtp.fc.weight" not in tensors_in(root / "merged")


def save_as(root, cls, **options):
    load(root / "source", cls=cls, **options).save_pretrained(root / "merged")


@pytest.mark.parametrize(
    ("cls", "options", "gone"),
    [(oslo.AutoModelForSequenceClassification, {}, "lm_head."), (CAUSAL_LM, {"num_hidden_layers": 1}, "layers.1.")],
    ids=["another head", "fewer blocks"],
)
def test_what_the_caller_has_done_away_with_stays_away(ranks, tmp_path, cls, options, gone):
    publish_in_full("llama", tmp_path / "source")
    ranks.run(1, save_as, tmp_path, cls, **options)
    saved = tensors_in(tmp_path / "merged").keys() - {"score.weight"}
    assert saved == {name for name in tensors_in(tmp_path / "source") if gone not in name}


def test_changes_to_the_language_model_reach_the_config_of_the_whole(ranks, root):
    ranks.run(1, save_as, root, CAUSAL_LM, resize_token_embeddings=300)
    model = transformers.AutoModelForImageTextToText.from_pretrained(root / "merged")
    assert model.config.text_config.vocab_size == len(model.lm_head.weight) == 300
    assert str(root) not in (root / "merged/config.json").read_text()


def test_format_version_2_loads_and_merges(ranks, tmp_path):
    """Element i of the tensor that sorts n-th in the merged form is sin(100 n + i) / 2, in bf16."""
    assert json_in(SAMPLE, "oslo_split.json").keys() >= {"carried", "stored_as", "text_class"}
    main(["merge", str(SAMPLE), str(tmp_path)])
    for number, (name, value) in enumerate(sorted(tensors_in(tmp_path).items())):
        assert is_same(value.flatten(), (torch.sin(100.0 * number + torch.arange(value.numel())) / 2).bfloat16()), name
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and "mtp.fc.weight" in tensors_in(tmp_path)
    assert_same(ranks.run(1, weights_with_the_tower, SAMPLE), weights(model), tolerance=0)
