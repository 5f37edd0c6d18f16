"""The parts of a vision-language model that its images pass through, found from transformers' own protocol.

A model follows it if `get_image_features` turns the images into vectors, and `forward` also takes those ready-made, as
`mm_encoder_outputs`. The vectors take the place of each row's image tokens. So that method's parameters are the
arguments that belong to images, and the members that its code mentions are the tower and the projectors.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple, cast

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.compat.patches import names_in
from oslo.compat.transformers_private import auto_model_class

PIXELS = "pixel_values"
ENCODED = "mm_encoder_outputs"  # an argument: what the towers gave, as `generate` passes it
_ENCODE_IMAGES = "get_image_features"
_ENCODE_ANY = r"get_\w+_features"  # also those for video and audio


class ImageModules(NamedTuple):
    """Every module on the images' way, by its path in the model."""

    tower: dict[str, nn.Module]  # empty in a model that projects its patches straight into the language model
    projectors: dict[str, nn.Module]  # from the tower's features to the language model's; they may lie inside it


def takes_images(config: PreTrainedConfig) -> bool:
    """Whether the type has an image-text class that follows the protocol."""
    cls = auto_model_class(transformers.AutoModelForImageTextToText, config)
    return cls is not None and not config.is_encoder_decoder and ENCODED in inspect.signature(cls.forward).parameters


def image_encoder(model: PreTrainedModel) -> PreTrainedModel | None:
    """The model that has the tower and encodes the images: the base model, or else this one. None if neither does."""
    for candidate in (cast(PreTrainedModel, model.base_model), model):
        if hasattr(candidate, _ENCODE_IMAGES) and _takes_encoded(_class_of(candidate)):
            return candidate
    return None


def image_arguments(model: PreTrainedModel) -> list[str]:
    """The arguments that describe a call's images, with the pixels first. Overrides of the config do not count."""
    encoder = image_encoder(model)
    names = () if encoder is None else _parameters(_class_of(encoder), _ENCODE_IMAGES)
    return [name for name in names if not hasattr(model.config, name)]


def language_model(model: PreTrainedModel) -> PreTrainedModel | None:
    """The model beside the tower, which gets the embeddings with the images in them. None if there is no such pair."""
    encoder = image_encoder(model)
    text_config = type(model.config.get_text_config())
    children = () if encoder is None else encoder.children()
    return next((one for one in children if isinstance(one, PreTrainedModel) and type(one.config) is text_config), None)


def media_paths(model: PreTrainedModel) -> list[str]:
    """The modules and the lone parameters that encode images, video or audio. All are used before the blocks."""
    return list(_paths_used_by(model, _ENCODE_ANY))


def media_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """This rank's parameters under `media_paths`. A batch of text gives them no gradient."""
    prefixes = tuple(f"{path}." for path in media_paths(model))
    if not prefixes:
        return []
    return [parameter for name, parameter in model.named_parameters() if f"{name}.".startswith(prefixes)]


def image_modules(model: PreTrainedModel) -> ImageModules:
    """The tower and the projectors. Both are empty in a model that takes no images."""
    found = ImageModules({}, {})
    encoder = image_encoder(model)
    if encoder is None:
        return found
    modules = dict(model.named_modules())
    members = {path: modules[path] for path in _paths_used_by(model, _ENCODE_IMAGES) if path in modules}
    towers = _towers(encoder, members)
    projectors = [path for path in members if path not in towers]
    width = model.config.get_text_config().hidden_size
    if not any(_projects_to(members[path], width) for path in projectors):
        projectors += [f"{path}.{name}" for path in towers for name in _inner_projectors(members[path], width)]
    for path, module in modules.items():
        if _is_under(path, projectors):
            found.projectors[path] = module
        elif _is_under(path, towers):
            found.tower[path] = module
    return found


def blocks_that_get_images(config: PreTrainedConfig) -> int:
    """So many first blocks run before the model adds the last further features of its images, as in DeepStack."""
    after_blocks = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    before_blocks = [block for _, block in getattr(config, "deepstack_layer_map", None) or ()]
    before_blocks += getattr(config, "spatial_target_layers", None) or ()
    return max([len(after_blocks), *before_blocks])


def _class_of(module: nn.Module) -> type:
    return original_classes(type(module))[0]


def _takes_encoded(cls: type) -> bool:
    return ENCODED in _parameters(cls, "forward")


@functools.cache
def _parameters(cls: type, method: str) -> tuple[str, ...]:
    """The names of a method's parameters, without `self` and `**kwargs`."""
    _, *parameters = inspect.signature(getattr(cls, method)).parameters.values()
    return tuple(one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))


@functools.cache
def _mentioned(cls: type, methods: str) -> frozenset[str]:
    """The names in the code of the methods that match a pattern, and in that of the class's helpers which they call."""
    names: set[str] = set()
    pending = [name for name in dir(cls) if re.fullmatch(methods, name)]
    while pending:
        name = pending.pop()
        if name in names:
            continue
        names.add(name)
        method = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(method) and not hasattr(PreTrainedModel, name):
            pending += names_in(inspect.unwrap(method).__code__)
    return frozenset(names)


def _paths_used_by(model: PreTrainedModel, methods: str) -> Iterator[str]:
    """The encoder's children and parameters that the methods which match a pattern use, but for the language model."""
    encoder = image_encoder(model)
    if encoder is None:
        return
    prefix = "" if encoder is model else f"{model.base_model_prefix}."
    mentioned = _mentioned(_class_of(encoder), methods)
    text = language_model(model)
    for name, member in (*encoder.named_children(), *encoder.named_parameters(recurse=False)):
        if name in mentioned and member is not text:
            yield prefix + name


def _towers(encoder: PreTrainedModel, members: dict[str, nn.Module]) -> list[str]:
    """The one that transformers names and any other that takes pixels, or else those that are models of their own."""
    named = encoder.get_encoder(modality="image")
    paths = [path for path, one in members.items() if one is named or getattr(one, "main_input_name", None) == PIXELS]
    return paths or [path for path, one in members.items() if isinstance(one, PreTrainedModel)]


def _inner_projectors(tower: nn.Module, width: int) -> Iterator[str]:
    """The tower's children that come after its blocks, and give vectors of the language model's width."""
    is_past_blocks = False
    for name, child in tower.named_children():
        if is_past_blocks and _projects_to(child, width):
            yield name
        is_past_blocks = is_past_blocks or any(isinstance(one, nn.ModuleList) for one in child.modules())


def _projects_to(module: nn.Module, width: int) -> bool:
    """Whether it has a linear layer with so many outputs, which may be quantized, or a bare matrix of that width."""
    has_layer = any(getattr(one, "out_features", None) == width for one in module.modules())
    return has_layer or any(one.ndim == 2 and one.shape[1] == width for one in module.parameters(recurse=False))


def _is_under(path: str, roots: list[str]) -> bool:
    return any(f"{path}.".startswith(f"{root}.") for root in roots)
