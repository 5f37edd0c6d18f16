"""The vision-language models whose images oslo can follow: where the tower is, and which inputs belong to which row.

In these families a tower turns each image into vectors, which take the place of the row's image tokens before the
first block. Masks and positions follow from integer inputs alone, so no later stage needs the pixels. A model that is
not listed here may work otherwise, and gets no images with pipeline stages.
"""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

PIXELS = "pixel_values"  # (images, channels, height, width), or with a grid (patches of all images, values of a patch)
GRID = "image_grid_thw"  # (images, 3): how many patches each has in time, height and width


@dataclass(frozen=True)
class Vision:
    """Paths are from the base model."""

    tower: str
    projectors: tuple[str, ...]  # from the tower's features to the language model's; they may lie inside the tower


_BESIDE = Vision("vision_tower", ("multi_modal_projector",))
_QWEN = Vision("visual", ("visual.merger", "visual.deepstack_merger_list"))
_QWEN_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
VISION = {"gemma3": _BESIDE, "llava": _BESIDE, **dict.fromkeys(_QWEN_TYPES, _QWEN)}


def vision_of(config: PreTrainedConfig) -> Vision | None:
    return VISION.get(config.model_type)


def blocks_that_get_images(config: PreTrainedConfig) -> int:
    """After each of so many first blocks, the model adds further features of its images, as Qwen3-VL's DeepStack."""
    if vision_of(config) is None:
        return 0
    return len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())


def image_modules(model: PreTrainedModel) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """By their paths in the model, every module of the tower proper, and every module of the projectors."""
    vision = vision_of(model.config)
    tower: dict[str, nn.Module] = {}
    projectors: dict[str, nn.Module] = {}
    if vision is None:
        return tower, projectors
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    projector_paths = tuple(f"{prefix}{path}." for path in vision.projectors)
    for path, module in model.named_modules():
        if f"{path}.".startswith(projector_paths):
            projectors[path] = module
        elif f"{path}.".startswith(f"{prefix}{vision.tower}."):
            tower[path] = module
    return tower, projectors
