import os
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from tests.support import models
from tests.support.compare import assert_same, check, error_from, weights
from tests.support.models import LANGUAGE_MODELS, LAYOUTS, Layout
from tests.support.published import checkpoint_named, tiny_model
from tests.support.reads import counting_reads

NAME = "GPT2LMHeadModel"


def load(name, layout, folder, **options):
    if layout is None:
        return getattr(transformers, name).from_pretrained(folder, **options)
    return getattr(oslo, name).from_pretrained_with_parallel(folder, **layout.arguments, **options)


def loaded(name, layout, folder, **options):
    model = load(name, layout, folder, **options)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    output = model(**models.tokens(side="right"))[0].detach()
    return weights(model), model.training, model.dtype, output if model.dtype == torch.float32 else None


@pytest.mark.parametrize("layout", [*LAYOUTS[:2], pytest.param(LAYOUTS[2], marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_folder_loads_as_it_does_in_transformers(ranks, tmp_path, name, layout):
    models.plain(name).save_pretrained(tmp_path)
    check(ranks, layout, loaded, name, tmp_path)


def in_many_files(folder):
    models.plain(NAME).save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2


def as_a_pickle(folder):
    models.config_for(NAME).save_pretrained(folder)
    torch.save(models.plain(NAME).state_dict(), folder / "pytorch_model.bin")


def without_its_head(folder):
    models.plain("GPT2Model").save_pretrained(folder)


def in_bf16(folder):
    models.plain(NAME).bfloat16().save_pretrained(folder)


def with_a_head_that_differs_from_the_tied_embedding(folder):
    models.plain(NAME, tie_word_embeddings=False).save_pretrained(folder)
    models.config_for(NAME).save_pretrained(folder)


@pytest.mark.parametrize(
    "save", [in_many_files, as_a_pickle, without_its_head, in_bf16, with_a_head_that_differs_from_the_tied_embedding]
)
def test_every_form_of_checkpoint_loads(ranks, tmp_path, save):
    save(tmp_path)
    check(ranks, Layout(2, 2), loaded, NAME, tmp_path)


@pytest.mark.parametrize(
    ("name", "options"), [("GPT2Model", {}), (NAME, {"dtype": torch.bfloat16}), (NAME, {"activation_function": "relu"})]
)
def test_a_base_model_a_dtype_and_config_overrides(ranks, tmp_path, name, options):
    models.plain(NAME).save_pretrained(tmp_path)
    check(ranks, Layout(2, 2), loaded, name, tmp_path, **options)


def elements_read_and_held(folder):
    with counting_reads() as sizes:
        model = load(NAME, Layout(2, 2), folder)
    return sum(sizes), sum(parameter.numel() for parameter in model.parameters())


def test_a_rank_reads_only_what_it_keeps(ranks, tmp_path):
    whole = models.plain(NAME)
    whole.save_pretrained(tmp_path)
    for read, held in ranks.run(4, elements_read_and_held, tmp_path):
        assert read == held < whole.num_parameters() / 2


def resized(folder, size):
    model = load(NAME, Layout(2, 2), folder, resize_token_embeddings=size)
    return weights(model), model(**models.tokens(rows=1) | {"input_ids": torch.arange(9)[None]}).logits.shape[-1]


@pytest.mark.parametrize("size", [60, 250])
def test_resizing_keeps_the_old_tokens_and_starts_new_ones_at_their_mean(ranks, tmp_path, size):
    reference = models.plain(NAME)
    reference.save_pretrained(tmp_path)
    mean = reference.lm_head.weight.detach().mean(0)
    reference.resize_token_embeddings(size).weight.detach()[101:] = mean
    assert_same(ranks.run(4, resized, tmp_path, size), (weights(reference), size))


def with_a_new_head(folder, layout):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load("GPT2ForSequenceClassification", layout, folder, seed=3, num_labels=5)
    return weights(model), " ".join(str(warning.message) for warning in caught)


def test_a_new_head_is_reported_and_is_the_same_at_every_layout(ranks, tmp_path):
    models.plain(NAME).save_pretrained(tmp_path)
    ((expected, _),) = ranks.run(1, with_a_new_head, tmp_path, Layout(1, 1))
    results, messages = zip(*ranks.run(4, with_a_new_head, tmp_path, Layout(2, 2)), strict=True)
    assert_same(results, expected, tolerance=0)
    assert "start at random: score.weight" in messages[0]


def from_config(name, layout, seed):
    return weights(
        getattr(oslo, name).from_config_with_parallel(models.config_for(name), seed=seed, **layout.arguments)
    )


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_one_seed_gives_the_same_new_weights_at_every_layout(ranks, name):
    (expected,) = ranks.run(1, from_config, name, Layout(1, 1), 5)
    for layout in LAYOUTS:
        assert_same(ranks.run(layout.size, from_config, name, layout, 5), expected, tolerance=0)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same(ranks.run(2, from_config, name, Layout(2, 1), 6), expected, tolerance=0)

    theirs = getattr(transformers, name)(models.config_for(name))
    for key, (_, value) in expected.values.items():
        assert value.std().item() == pytest.approx(theirs.get_parameter(key).std().item(), rel=0.25), key


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def reshape(file):
    save_file({**load_file(file), "transformer.h.3.mlp.c_fc.bias": torch.zeros(5)}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is damaged or incomplete"),
        (reshape, "c_fc.bias has the shape (5,) in the checkpoint and (37,) in the model"),
        (os.unlink, "has no weights"),
        (lambda file: file.rename(file.with_name("pytorch_model_tp=0_pp=0.bin")), "load that merged form"),
    ],
)
def test_a_bad_checkpoint_is_named_on_every_rank(ranks, tmp_path, damage, message):
    models.plain(NAME).save_pretrained(tmp_path)
    damage(tmp_path / "model.safetensors")
    errors = ranks.run(2, error_from, load, NAME, Layout(1, 2), tmp_path)
    assert all(message in error for error in errors), errors


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tensor_paralel_size": 2}, "unexpected arguments: tensor_paralel_size"), ({"device_map": "auto"}, "layout")],
)
def test_an_argument_that_would_be_ignored_is_refused(tmp_path, options, message):
    models.plain(NAME).save_pretrained(tmp_path)
    assert message in error_from(load, NAME, Layout(1, 1), tmp_path, **options)


def loaded_state(folder):
    return oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder).state_dict()


def test_a_parameter_that_has_values_even_on_the_meta_device_is_read_too(ranks, tmp_path):
    """DiffLlama draws its lambdas with `torch.normal`, which ignores the default device."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = models.randomized(transformers.DiffLlamaForCausalLM(transformers.DiffLlamaConfig(vocab_size=11, **sizes)))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(ranks.run(1, loaded_state, tmp_path)[0], model.state_dict(), rtol=0, atol=0)


def routers_setting(folder):
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, output_router_logits=True)
    tokens = torch.tensor([[3, 4, 5]])
    return model(tokens, labels=tokens).aux_loss is not None


def test_an_override_reaches_the_language_model_of_a_multimodal_checkpoint(ranks, tmp_path):
    tiny_model(checkpoint_named("Qwen/Qwen3.5-35B-A3B")).save_pretrained(tmp_path)
    assert ranks.run(1, routers_setting, tmp_path) == [True]
