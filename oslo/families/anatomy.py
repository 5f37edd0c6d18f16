"""A family's description, completed for one model: where its blocks are, what is in them, and what runs around them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from oslo.compat import source
from oslo.families.branches import branches_of
from oslo.families.description import Attention, Branch, Family


class Anatomy:
    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model, self.family = model, family

    @cached_property
    def stacks(self) -> dict[str, nn.ModuleList]:
        """The lists of blocks, by path. An encoder-decoder has two. Those of an image or audio tower do not count."""
        if self.family.blocks:
            stack = self.model.base_model.get_submodule(self.family.blocks)
            return {path: stack for path, module in self.model.named_modules() if module is stack}
        config = self.model.config
        own = {config.model_type, config.get_text_config().model_type}
        return dict(_stacks(self.model, "", own))

    @property
    def local_blocks(self) -> list[nn.Module]:
        """The blocks that this rank computes: not the stubs of other stages' blocks, which have no parameters."""
        return [
            block for stack in self.stacks.values() for block in stack if next(block.parameters(), None) is not None
        ]

    def branches(self, block: nn.Module) -> list[Branch]:
        plan = getattr(self.model.config.get_text_config(), "base_model_tp_plan", None)
        found = branches_of(block, self.family, plan or {})
        return [branch for branch in found if not (isinstance(branch, Attention) and self.shares_keys)]

    @property
    def shares_keys(self) -> bool:
        """Whether some blocks attend to the keys and values of others, which must then have all their heads."""
        return bool(getattr(self.model.config.get_text_config(), "num_kv_shared_layers", 0))

    @property
    def skips_blocks(self) -> bool:
        """At random, in training."""
        config = self.model.config.get_text_config()
        return any(getattr(config, f"{side}layerdrop", 0) for side in ("", "encoder_", "decoder_"))

    @property
    def token_embedding(self) -> Any:
        """A stub on a stage that does not hold it, and None if the model takes no tokens."""
        try:
            embedding = self.model.get_input_embeddings()
        except NotImplementedError:
            return None
        return embedding if hasattr(embedding, "num_embeddings") else None

    @property
    def width(self) -> int:
        """Of the hidden states."""
        return getattr(self.model.config.get_text_config(), "hidden_size", 0)

    def before_blocks(self) -> list[str]:
        """The paths of the modules and parameters that are used before the one stack. The others come after it."""
        (stack_path,) = self.stacks
        if self.family.embeddings is not None:
            base = stack_path.removesuffix(self.family.blocks) if self.family.blocks else self._base_prefix
            return [base + path for path in self.family.embeddings]
        found, module, prefix = [], self.model, ""
        for step in stack_path.split("."):
            names = [name for name, _ in (*module.named_parameters(recurse=False), *module.named_children())]
            used = [name for name in source.attributes_used(module) if name in names]
            for name in names:
                order = used if name in used and step in used else names
                if order.index(name) < order.index(step):
                    found.append(prefix + name)
            module, prefix = module.get_submodule(step), f"{prefix}{step}."
        return found

    @property
    def _base_prefix(self) -> str:
        return "" if self.model.base_model is self.model else f"{self.model.base_model_prefix}."


def _stacks(module: nn.Module, prefix: str, model_types: set[str]) -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            # Another stage's block has no parameters, but then this stage has one that does.
            if any(sum(p.ndim != 1 or not p.numel() for p in block.parameters()) > 1 for block in child):
                yield prefix + name, child
        elif getattr(getattr(child, "config", None), "model_type", None) in (None, *model_types):
            yield from _stacks(child, f"{prefix}{name}.", model_types)
