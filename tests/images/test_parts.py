"""Which modules are the tower, the projectors and the language model's blocks, in models of their real size."""

import pytest
import transformers

from oslo.compat.transformers_private import auto_model_class, build_on_meta
from oslo.families import anatomy_of
from oslo.families.vision import image_arguments, image_modules, media_paths, takes_images
from oslo.runtime.losses.tasks import CausalLm, has_plain_loss, task_of


def outline(model_type, **fields):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return build_on_meta(auto_model_class(transformers.AutoModelForImageTextToText, config), config)


def roots(modules):
    return [path.removeprefix("model.") for path in modules if path.rpartition(".")[0] not in modules]


@pytest.mark.parametrize(
    ("model_type", "fields", "tower", "projectors", "arguments"),
    [
        (
            "qwen3_vl",
            {"vision_config": {"out_hidden_size": 4096}},
            ["visual"],
            ["visual.merger", "visual.deepstack_merger_list"],
            ["image_grid_thw"],
        ),
        ("mistral3", {}, ["vision_tower"], ["multi_modal_projector"], ["image_sizes"]),
        ("gemma4", {"vision_config": {}}, ["vision_tower"], ["embed_vision"], ["image_position_ids"]),
        ("gemma4_unified", {"vision_config": {}}, [], ["embed_vision"], ["image_position_ids"]),
        # Its projector has blocks too.
        ("idefics2", {}, ["vision_model"], ["connector"], ["pixel_attention_mask"]),
        # As SmolVLM is published.
        (
            "idefics3",
            {"vision_config": {"model_type": "idefics3"}},
            ["vision_model"],
            ["connector"],
            ["pixel_attention_mask"],
        ),
    ],
)
def test_the_parts_are_derived(model_type, fields, tower, projectors, arguments):
    model = outline(model_type, **fields)
    assert takes_images(model.config)
    assert list(map(roots, image_modules(model))) == [tower, projectors]
    assert image_arguments(model) == ["pixel_values", *arguments]
    assert list(anatomy_of(model).stacks.values()) == [model.get_decoder().layers]


def test_lone_parameters_and_other_towers_go_before_the_blocks():
    assert "model.image_newline" in media_paths(outline("llava_next"))
    assert "model.audio_tower" in anatomy_of(outline("gemma4", audio_config={})).before_blocks()


def test_a_type_that_works_otherwise_takes_no_images():
    assert not any(takes_images(transformers.AutoConfig.for_model(name)) for name in ("mllama", "mistral4", "llama"))


@pytest.mark.parametrize(("model_type", "is_plain"), [("qwen3_5_moe", True), ("llama4", True), ("chameleon", False)])
def test_the_head_is_fused_unless_the_model_edits_its_logits(model_type, is_plain):
    model = outline(model_type, **{} if is_plain else {"vocabulary_map": {}})
    assert isinstance(task_of(model), CausalLm)
    assert has_plain_loss(model) == is_plain
