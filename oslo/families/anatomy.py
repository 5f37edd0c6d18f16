"""Where one model keeps its blocks, and what runs around them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from oslo.compat import source
from oslo.families.answer import ask
from oslo.families.description import Family
from oslo.families.vision import language_model, media_paths


class Anatomy:
    """A model's outline. The model may be whole or sharded, with weights or on the meta device.

    A block is one transformer layer, and a stack is the `ModuleList` of them. block.py describes what is in one.
    """

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model = model
        self.family = family

    @cached_property
    def stacks(self) -> dict[str, nn.ModuleList]:
        """The lists of blocks, by path. An encoder-decoder has two. Those of an image or audio tower do not count."""
        if self.family.blocks:
            stack = self.model.base_model.get_submodule(self.family.blocks)
            return {path: stack for path, module in self.model.named_modules() if module is stack}
        config = self.model.config
        own_configs = (type(config), type(config.get_text_config()))
        text = language_model(self.model) or self.model
        prefix = next(f"{path}." if path else "" for path, module in self.model.named_modules() if module is text)
        return dict(_find_stacks(text, prefix, own_configs))

    @property
    def local_blocks(self) -> list[nn.Module]:
        """The blocks that this rank computes: not the stubs of other stages' blocks, which have no parameters."""
        return [block for stack in self.stacks.values() for block in stack if _has_parameters(block)]

    @property
    def decoder(self) -> PreTrainedModel:
        """The innermost model that holds the one stack: the base model, or the language model in a multimodal one."""
        (path,) = self.stacks
        while True:
            path = path.rpartition(".")[0]
            module = self.model.get_submodule(path)
            if isinstance(module, PreTrainedModel):
                return module

    @property
    def tensor_plan(self) -> Mapping[str, str]:
        """transformers' own, such as `{"layers.*.mlp.up_proj": "colwise"}`."""
        return getattr(self.model.config.get_text_config(), "base_model_tp_plan", None) or {}

    def window_of(self, block: nn.Module) -> int:
        """The sliding window of the mask that the model gives this block, or 0 if it has none."""
        config = self.model.config.get_text_config()
        index = next(index for stack in self.stacks.values() for index, one in enumerate(stack) if one is block)
        is_sliding = ask(lambda: config.layer_types[index] == "sliding_attention").finding is not False
        window = ask(lambda: config.per_layer_config[index].sliding_window).finding
        return window if is_sliding and isinstance(window, int) else 0

    @property
    def shares_kv(self) -> bool:
        """Whether some blocks attend to the keys and values of others, which must then have all their heads."""
        return bool(getattr(self.model.config.get_text_config(), "num_kv_shared_layers", 0))

    @property
    def has_layerdrop(self) -> bool:
        """Whether the model uses LayerDrop, which skips blocks at random in training."""
        config = self.model.config.get_text_config()
        return any(getattr(config, name, 0) for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"))

    @property
    def token_embedding(self) -> Any:
        """The input embedding, or its stub on a stage that does not hold it. None if the model takes no tokens."""
        try:
            embedding = self.model.get_input_embeddings()
        except NotImplementedError:
            return None
        return embedding if hasattr(embedding, "num_embeddings") else None

    @property
    def hidden_size(self) -> int:
        """The config's `hidden_size`, or 0 if it has none."""
        return getattr(self.model.config.get_text_config(), "hidden_size", 0)

    def before_blocks(self) -> list[str]:
        """The paths of the modules and parameters that are used before the blocks, for a model with one stack.

        Unless the family names them, they are found by walking from the model down to its stack, and taking at each
        level whatever comes before the next module on the way. Towers and their projectors always count.
        """
        (stack_path,) = self.stacks
        if self.family.embeddings is not None:
            base_prefix = self._base_model_prefix(stack_path)
            return [*(base_prefix + path for path in self.family.embeddings), *media_paths(self.model)]
        paths = media_paths(self.model)
        module: nn.Module = self.model
        prefix = ""
        for child in stack_path.split("."):
            paths += [prefix + name for name in _members_before(module, child)]
            module = module.get_submodule(child)
            prefix += f"{child}."
        return list(dict.fromkeys(paths))

    def _base_model_prefix(self, stack_path: str) -> str:
        """What turns a path from the base model into one from the model, such as "transformer."."""
        if self.family.blocks:
            return stack_path.removesuffix(self.family.blocks)
        if self.model.base_model is self.model:
            return ""
        return f"{self.model.base_model_prefix}."


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _members_before(module: nn.Module, child: str) -> Iterator[str]:
    """The module's parameters and children that come before `child`.

    The order is that of their first mention in `forward` if it mentions both, and otherwise that of their creation.
    """
    created = [name for name, _ in module.named_parameters(recurse=False)]
    created += [name for name, _ in module.named_children()]
    mentioned = source.attributes_used(module)
    for name in created:
        order = mentioned if name in mentioned and child in mentioned else created
        if order.index(name) < order.index(child):
            yield name


def _find_stacks(module: nn.Module, prefix: str, configs: tuple[type, ...]) -> Iterator[tuple[str, nn.ModuleList]]:
    """The path and the list of each stack under the module, leaving out sub-models with another class of config.

    Their `model_type` would not do: some checkpoints give the tower's config that of the whole model.
    """
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            # `any`, since the stubs of other stages' blocks have no parameters.
            if any(_is_block(entry) for entry in child):
                yield prefix + name, child
            continue
        config = getattr(child, "config", None)
        if not hasattr(config, "model_type") or isinstance(config, configs):
            yield from _find_stacks(child, f"{prefix}{name}.", configs)


def _is_block(module: nn.Module) -> bool:
    """Whether it has several weight matrices, as a norm or a single layer does not. ZeRO 3 leaves them empty."""
    matrices = [parameter for parameter in module.parameters() if parameter.ndim != 1 or parameter.numel() == 0]
    return len(matrices) > 1
