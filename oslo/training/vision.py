"""What the settings `images` and `freeze_tower` mean for a run."""

import json
from typing import TYPE_CHECKING, Any, cast

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import oslo
from oslo import extras
from oslo.checkpoint.hub import hub_options_in
from oslo.checkpoint.preprocessors import Files
from oslo.distributed import ds_config
from oslo.families.vision import image_modules, takes_images
from oslo.modeling.configs import read_config
from oslo.training.presets import PeftType

if TYPE_CHECKING:
    from oslo.training.config import TrainConfig

_VIDEO = "video_processor"


def is_vision_model(config: "TrainConfig") -> bool:
    """Whether the run's model is of a type whose images oslo can read."""
    return takes_images(_model_config(config))


def _model_config(config: "TrainConfig") -> PreTrainedConfig:
    return read_config(config.model, hub_options_in(config.model_args), config.model_args.get("variant"), {})[0]


def auto_class(config: "TrainConfig", model_config: PreTrainedConfig) -> Any:
    """The `AutoModel*` class of a run. Without images, a model that has a form for text alone is loaded in that."""
    wants_images = config.images or config.freeze_tower
    if not takes_images(model_config):
        if wants_images:
            raise ValueError(
                "images and freeze_tower are for models in which images take the place of tokens (docs/images.md). "
                f"{config.model} is of the type {model_config.model_type}, which is none."
            )
        return oslo.AutoModelForCausalLM
    has_text_form = type(model_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return oslo.AutoModelForCausalLM if has_text_form and not wants_images else oslo.AutoModelForImageTextToText


def check_settings(config: "TrainConfig") -> None:
    """Raises if the run cannot take records with images."""
    zero_stage = ds_config.zero_stage(config.ds_config)
    obstacles = {
        "packing": config.packing,
        "virtual tokens. Use LoRA": config.peft_type not in (PeftType.ALL, PeftType.LoRA),
        "ZeRO stage 3, under which every replica would need an image in every batch. Use fsdp": zero_stage == 3,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise ValueError(f"Images do not work with {obstacle}.")


def build_processor(config: "TrainConfig", tokenizer: PreTrainedTokenizerBase) -> Any:
    """The model's processor, around the run's tokenizer."""
    extras.require("images", "Reading images", "PIL")
    options = hub_options_in(config.model_args) | config.processor_args
    processor = _load_processor(config.model, _model_config(config), options)
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"The data has images, but {config.model} has no processor for them. Save one there.")
    for name in config.processor_args:  # transformers would pass over one that it does not know
        if not hasattr(processor, name) and not hasattr(processor.image_processor, name):
            raise ValueError(f"processor_args has {name!r}, which is no setting of a {type(processor).__name__}.")
    if config.chat_template:
        processor.chat_template = tokenizer.chat_template
    processor.tokenizer = tokenizer
    return processor


def with_processor_args(files: Files, config: "TrainConfig", tokenizer: PreTrainedTokenizerBase) -> Files:
    """The files beside a trained model, so that its processor makes images as they were in training."""
    if not config.processor_args:
        return files
    name = transformers.utils.PROCESSOR_NAME
    settings = json.loads(build_processor(config, tokenizer).to_json_string())
    settings.pop(_VIDEO, None)  # which stays the source's
    settings = json.loads(files.get(name, "{}")) | settings
    return files | {name: json.dumps(settings, indent=2).encode()}


def freeze_tower(model: PreTrainedModel) -> None:
    """The projector, which takes the tower's features to the language model, is still trained."""
    tower, _ = image_modules(model)
    if not tower:
        raise ValueError(f"The config has freeze_tower, but {type(model).__name__} has no image tower.")
    for module in tower.values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def _load_processor(source: str, config: transformers.PreTrainedConfig, options: dict[str, Any]) -> Any:
    """As `AutoProcessor`. Without torchvision, which only a video processor needs, the result has none."""
    try:
        return transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False, **options)
    except ImportError:
        cls = cast(type[transformers.ProcessorMixin], transformers.PROCESSOR_MAPPING[type(config)])
        if _VIDEO not in cls.get_attributes():
            raise
    processor = _without_video(cls).from_pretrained(source, trust_remote_code=False, **options)
    processor.__class__ = cls  # which can be pickled
    return processor


def _without_video(cls: Any) -> Any:
    """A subclass that loads the other parts, and builds the processor with None for that one."""

    class Lenient(cls):
        def check_argument_for_proper_class(self, name: str, part: object) -> object:
            return None if name == _VIDEO else super().check_argument_for_proper_class(name, part)

    class Loader(cls):
        @classmethod
        def get_attributes(_) -> list[str]:
            return [name for name in cls.get_attributes() if name != _VIDEO]

        @classmethod
        def from_dict(_, parts: dict[str, Any], **options: Any) -> Any:
            return Lenient.from_dict(parts | {_VIDEO: None}, **options)

    return Loader
