"""The fuse pass: moves the modules that a kernel can compute to their fused classes, and back."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch import nn

from oslo.compat.mixins import add_inner_mixin, add_mixin, original_classes, without_mixins
from oslo.compat.patches import forward_code, package_of
from oslo.compat.peft import is_parameter_lora
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block
from oslo.fusion.base import ByFormula, Fused
from oslo.fusion.candidates import CANDIDATE_MIXINS, find_candidates, is_unpatched, within_classes
from oslo.fusion.experts import FusedExperts
from oslo.fusion.layers import FusedEmbedding, FusedHead, has_options
from oslo.fusion.stacked_lora import FusedLoraInModule, hand_to_module
from oslo.kernels import buffers


def fuse(
    model: nn.Module, blocks: Iterable[Block], classes: Iterable[type] | None, adapted: Mapping[nn.Module, nn.Module]
) -> None:
    """Fuses a model's blocks and norms in place. Its parameters and their names stay.

    Args:
        model: without its adapters.
        blocks: this rank's, as they are now.
        classes: if given, only the modules of these classes, and what is inside them, are fused.
        adapted: the layers that an adapter wraps, with their wrappers. Each is fused by itself too, for it to call.
    """
    candidates = find_candidates(model, blocks, adapted)
    if classes is not None:
        candidates = within_classes(candidates, model, classes)
    for candidate in candidates:
        if candidate.derived is not None and issubclass(candidate.mixin, ByFormula):
            add_inner_mixin(candidate.module, candidate.mixin).keep(candidate.derived)
        else:
            add_mixin(candidate.module, candidate.mixin, **candidate.attributes)
    for module, outermost in adapted.items():
        if isinstance(module, FusedExperts):
            for wrapper in filter(is_parameter_lora, outermost.modules()):
                if wrapper.parameter_name in (module.formula.up, module.formula.down):
                    hand_to_module(cast(Any, wrapper), FusedLoraInModule)


def fuse_vocabulary(anatomy: Anatomy) -> None:
    """Fuses the token embedding and the head, where this rank has them and they are torch's own layers."""
    table = anatomy.token_embedding
    is_plain_table = original_classes(type(table))[0] is nn.Embedding and not has_options(table)
    if is_plain_table and not isinstance(table, FusedEmbedding) and is_unpatched(table):
        add_mixin(table, FusedEmbedding, is_vocab_parallel=hasattr(table, "local_embeddings"))

    head = anatomy.model.get_output_embeddings()
    if original_classes(type(head))[0] is nn.Linear and not isinstance(head, FusedHead) and is_unpatched(head):
        add_mixin(head, FusedHead, is_vocab_parallel=hasattr(head, "local_logits"))


def unfuse(model: nn.Module) -> None:
    """Gives every fused module its earlier class back, and frees the kernels' pooled memory."""
    for module in model.modules():
        if isinstance(module, Fused):
            module.__class__ = without_mixins(type(module), Fused)
    buffers.empty_cache()


def fused_classes(model: nn.Module) -> list[type]:
    """The classes that `fuse` would have to be given to fuse what is fused now."""
    classes = [original_classes(type(module))[0] for module in model.modules() if isinstance(module, CANDIDATE_MIXINS)]
    return list(dict.fromkeys(classes))


def replaced_classes(model: nn.Module) -> frozenset[type]:
    """torch's and transformers' classes whose own code the fused modules no longer run."""
    fused = (module for module in model.modules() if isinstance(module, Fused))
    classes = {original_classes(type(part))[0] for module in fused for part in module.modules()}
    return frozenset(cls for cls in classes if package_of(cls) in ("torch", "transformers"))


def refuse_late_patch(classes: Iterable[type]) -> None:
    """Raises if someone has patched one of the classes that `replaced_classes` gave when the model was fused."""
    for cls in classes:
        if patch := forward_code(cls).patch:
            raise RuntimeError(
                f"{patch} was patched after the model was fused, and the kernels would pass it by. "
                "Call model.unfuse().fuse(), which leaves patched modules as they are."
            )
