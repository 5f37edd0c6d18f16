"""The fuse pass: moves the modules that a family describes to their fused classes, and back."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from oslo.families.description import Family
from oslo.fusion.attention import FusedAttention
from oslo.fusion.base import Fused, argument_names
from oslo.fusion.decoding import Decoder
from oslo.fusion.mlp import FusedMlp
from oslo.fusion.residual import FusedBlock, FusedBranch, FusedNorm, Handover
from oslo.fusion.vocabulary import FusedEmbedding, FusedHead
from oslo.kernels import buffers, native
from oslo.modules.mixins import add_mixin, original_classes, remove_mixin


def fuse(model: PreTrainedModel, family: Family, classes: Iterable[type] | None = None) -> None:
    """Fuses all that can be or, given `classes`, the modules of those classes and what is inside them."""
    blocks = family.local_blocks(model)
    candidates = list(_candidates(model, family, blocks))
    if classes is not None:
        chosen = set()
        for cls in classes:
            if not isinstance(cls, type):
                raise TypeError(f"fuse takes a list of module classes, but was given {cls!r}.")
            matches: list[Any] = [module for module in model.modules() if isinstance(module, cls)]
            inside = {part for module in matches for part in module.modules()}
            if not any(module in inside for module, _, _ in candidates):
                names = sorted({type(module).__name__.removeprefix("Fused") for module, _, _ in candidates})
                raise ValueError(f"This model has no {cls.__name__} to fuse. Choose from: {', '.join(names)}.")
            chosen |= inside
        candidates = [candidate for candidate in candidates if candidate[0] in chosen]

    for module, mixin, attributes in candidates:
        add_mixin(module, mixin, handover=Handover(), **attributes)
    branches = ((family.attention.path, family.mlp.norm), (family.mlp.path, None))
    for block in filter(_runs_stock_forward, blocks):
        if any(isinstance(block.get_submodule(path), Fused) for path, _ in branches):
            add_mixin(block, FusedBlock, branches=branches, decoder=Decoder(block, family))


def fuse_vocabulary(model: PreTrainedModel) -> None:
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_plain = original_classes(type(table))[0] is nn.Embedding and not isinstance(table, FusedEmbedding)
    if is_plain and not (table.max_norm or table.scale_grad_by_freq or table.sparse):
        add_mixin(table, FusedEmbedding, is_split=hasattr(table, "own_vectors"))
    if original_classes(type(head))[0] is nn.Linear and not isinstance(head, FusedHead):
        add_mixin(head, FusedHead, is_split=hasattr(head, "own_logits"))


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            remove_mixin(module)
            vars(module).pop("decoder", None)  # it holds the block's modules, which the next pass may drop
    buffers.empty_cache()


def fused_classes(model: nn.Module) -> list[type]:
    """The classes that `fuse` would have to be given to fuse what is fused now."""
    fused = (module for module in model.modules() if isinstance(module, FusedBranch | FusedNorm))
    return list({type(module).__bases__[1]: None for module in fused})


def _runs_stock_forward(module: nn.Module) -> bool:
    """Whether the module is what its family describes, and not a class that someone has put in its place."""
    if type(module).forward.__module__.startswith("transformers.models."):
        return True
    native.warn_of_fallback(f"{type(module).__name__} has a forward of its own, and is left as it is")
    return False


def _candidates(
    model: PreTrainedModel, family: Family, blocks: list[nn.Module]
) -> Iterator[tuple[nn.Module, type, dict[str, Any]]]:
    for block in blocks:
        if _runs_stock_forward(attention := block.get_submodule(family.attention.path)):
            yield attention, FusedAttention, {"parts": family.attention, "argument_names": argument_names(attention)}
        if _runs_stock_forward(mlp := block.get_submodule(family.mlp.path)):
            yield mlp, FusedMlp, {"parts": family.mlp}
    for module in model.modules():
        if isinstance(module, FusedNorm):
            yield module, FusedNorm, {}
        elif original_classes(type(module))[0] is nn.LayerNorm and len(module.normalized_shape) == 1:
            yield module, FusedNorm, {"eps_name": "eps", "is_centered": True}
        elif family.rms_norm and type(module).__name__ == family.rms_norm.class_name:
            yield module, FusedNorm, {"eps_name": family.rms_norm.eps, "is_centered": False}
