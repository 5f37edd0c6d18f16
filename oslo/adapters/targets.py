"""The layers that LoRA adapts when a run names none."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from oslo.compat.linear import feature_counts, is_linear, is_stock_linear, matrix
from oslo.compat.peft import SHORTENED_TARGETS, takes_lora
from oslo.families import anatomy_of
from oslo.families.answer import ask
from oslo.families.block import Block
from oslo.families.feed_forward import Experts
from oslo.families.formula import joined
from oslo.families.own_experts import OwnExperts
from oslo.families.vision import image_modules
from oslo.mixers import blocks_of

ImageParts = Literal["none", "projectors", "all"]  # those on the images' way that are trained


def default_targets(whole: PreTrainedModel, image_parts: ImageParts = "all") -> dict[str, Any]:
    """Arguments of `LoraConfig`, for the blocks' projections and the linear layers on the images' way.

    Args:
        whole: the model before it is sharded, with or without weights.
    """
    anatomy = anatomy_of(whole)
    blocks = blocks_of(anatomy)
    names = {name for block in blocks for name in _projections(block) if takes_lora(whole, name.rpartition(".")[2])}
    pattern = _by_list_name(whole, names)
    stacks = tuple(f"{path}." for path in anatomy.stacks)
    matches_others = any(
        re.fullmatch(pattern, path) and not path.startswith(stacks) for path, _ in whole.named_modules()
    )
    if matches_others or any(image_modules(whole)):
        return {"target_modules": _by_whole_paths(whole, names, image_parts)}
    # Of a pattern, peft keeps only the layers' last names, so a shared MLP's `up_proj` would take in the experts' too.
    has_experts = any(isinstance(branch.body, Experts) for block in blocks for branch in block.walk())
    return {"target_modules": sorted(names) if has_experts and len(names) < SHORTENED_TARGETS else pattern}


def first_release_targets(whole: PreTrainedModel, image_parts: ImageParts) -> dict[str, Any]:
    """The default that the checkpoints of oslo 0.1 have: every linear layer of the blocks."""
    blocks = anatomy_of(whole).local_blocks
    names = {name for block in blocks for name, layer in block.named_modules() if is_linear(layer)}
    is_for_text = image_parts == "none" and type(whole.config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if is_for_text or not any(image_modules(whole)):
        return {"target_modules": _by_list_name(whole, names)}
    return {"target_modules": _by_whole_paths(whole, names, image_parts)}


def _projections(block: Block) -> Iterator[str]:
    """The paths of the block's linear layers, but for routers and the parts of a mixer that are no projections of it.

    A router is a linear layer in few families, and an indexer gets no gradient.
    """
    bodies = [branch.body for branch in block.walk()]
    divided = {joined(body.path, name) for body in bodies for name in (*body.columns, body.row) if name}
    expert_counts = {block.module_of(body).num_experts for body in bodies if isinstance(body, Experts | OwnExperts)}
    mixers = [mixer for mixer in block.mixers if mixer.columns]
    for path, layer in block.module.named_modules():
        if not is_linear(layer) or not _is_one_product(layer):
            continue
        owner = path.rpartition(".")[0]
        mixer = next((mixer for mixer in mixers if path.startswith(f"{mixer.path}.")), None)
        is_router = mixer is None and feature_counts(layer)[1] in expert_counts
        is_nested = mixer is not None and owner not in (mixer.path, mixer.holder)
        if path in divided or not (is_router or is_nested):
            yield path


def _is_one_product(layer: nn.Module) -> bool:
    """Whether LoRA's addend has the shape of the layer's output, as it has not for a block-diagonal one."""
    if is_stock_linear(layer):
        return True
    inputs, outputs = feature_counts(layer)
    return ask(lambda: layer(matrix(layer).new_empty(2, 3, inputs)).shape).finding == (2, 3, outputs)


def _by_list_name(whole: PreTrainedModel, names: Iterable[str]) -> str:
    """A pattern that also fits another class's paths to these blocks."""
    layers = "|".join(sorted(map(re.escape, names)))
    lists = (re.escape(path.rpartition(".")[2]) for path in anatomy_of(whole).stacks)
    return "|".join(rf"(.*\.)?{name}\.\d+\.({layers})" for name in lists)


def _by_whole_paths(whole: PreTrainedModel, names: Iterable[str], image_parts: ImageParts) -> str:
    """A pattern that tells the blocks' layers from those of a tower, which may have the same names."""
    paths = {f"{stack}.0.{name}" for stack in anatomy_of(whole).stacks for name in names}
    tower, projectors = image_modules(whole)
    trained = {"none": {}, "projectors": projectors, "all": projectors | tower}[image_parts]
    paths |= {path for path, layer in trained.items() if is_linear(layer)}
    return "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(path)) for path in paths}))
