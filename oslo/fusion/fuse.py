"""The fuse pass: moves the modules that a family describes to their fused classes, and back."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oslo.compat import source
from oslo.compat.linear import is_stock_linear
from oslo.compat.mixins import add_mixin, original_classes, without_mixins
from oslo.compat.patches import author_of, class_patch, forward_code, is_foreign, package_of
from oslo.families.anatomy import Anatomy
from oslo.families.description import Attention, Mlp
from oslo.families.probes import norm_formula
from oslo.fusion.attention import FusedAttention
from oslo.fusion.base import Fused, argument_names
from oslo.fusion.decoding import Decoder
from oslo.fusion.layers import FusedActivation, FusedCore, FusedLinear, uses_interface
from oslo.fusion.mlp import FusedMlp, activation_kind
from oslo.fusion.residual import FusedBlock, FusedNorm, Handover
from oslo.fusion.vocabulary import FusedEmbedding, FusedHead
from oslo.kernels import buffers, native
from oslo.kernels.plain_linear import PostponingLinear

Candidate = tuple[nn.Module, type, dict[str, Any]]


def fuse(anatomy: Anatomy, classes: Iterable[type] | None = None, adapted: Collection[nn.Module] = ()) -> None:
    """Fuses all that can be or, given `classes`, the modules of those classes and what is inside them.

    The `adapted` layers will be called by their adapters, so each is fused by itself.
    """
    model, family, blocks = anatomy.model, anatomy.family, anatomy.local_blocks
    candidates = [*(found for block in blocks for found in _in_block(anatomy, block, adapted)), *_norms(model)]
    candidates = [candidate for candidate in candidates if _is_unpatched(candidate[0])]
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
    if not (family.attention and family.attention.norm and family.mlp):
        return
    branches = ((family.attention.path, family.mlp.norm), (family.mlp.path, None))
    for block in blocks:
        if (
            _runs_stock_forward(block)
            and _is_unpatched(block)
            and any(isinstance(block.get_submodule(path), Fused) for path, _ in branches)
        ):
            decoder = Decoder(block, family.attention, family.mlp)
            add_mixin(block, FusedBlock, branches=branches, decoder=decoder)


def fuse_vocabulary(anatomy: Anatomy) -> None:
    table, head = anatomy.token_embedding, anatomy.model.get_output_embeddings()
    is_plain = original_classes(type(table))[0] is nn.Embedding and not isinstance(table, FusedEmbedding)
    if is_plain and not (table.max_norm or table.scale_grad_by_freq or table.sparse) and _is_unpatched(table):
        add_mixin(table, FusedEmbedding, is_split=hasattr(table, "own_vectors"))
    if original_classes(type(head))[0] is nn.Linear and not isinstance(head, FusedHead) and _is_unpatched(head):
        add_mixin(head, FusedHead, is_split=hasattr(head, "own_logits"))


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            module.__class__ = without_mixins(type(module), Fused)
            vars(module).pop("decoder", None)  # it holds the block's modules, which the next pass may drop
    buffers.empty_cache()


def fused_classes(model: nn.Module) -> list[type]:
    """The classes that `fuse` would have to be given to fuse what is fused now."""
    fused = (module for module in model.modules() if isinstance(module, Fused) and "handover" in vars(module))
    return list({original_classes(type(module))[0]: None for module in fused})


def replaced_classes(model: nn.Module) -> frozenset[type]:
    """The classes whose own code the fused modules no longer run."""
    fused = (module for module in model.modules() if isinstance(module, Fused))
    classes = {original_classes(type(part))[0] for module in fused for part in module.modules()}
    return frozenset(cls for cls in classes if package_of(cls) in ("torch", "transformers"))


def refuse_late_patch(classes: Iterable[type]) -> None:
    """Takes what `replaced_classes` gave when the model was fused."""
    for cls in classes:
        if patch := forward_code(cls).patch:
            raise RuntimeError(
                f"{patch} was patched after the model was fused, and the kernels would pass it by. "
                "Call model.unfuse().fuse(), which leaves patched modules as they are."
            )


def _is_unpatched(module: nn.Module) -> bool:
    """Whether the module, and all inside it that a kernel might compute in its place, run their libraries' code."""
    patch = next(filter(None, map(class_patch, module.modules())), None)
    if (
        patch is None
        and "ALL_ATTENTION_FUNCTIONS" in source.names(module)
        and is_foreign(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ):
        patch = "the attention function sdpa"
    if patch:
        native.warn_of_fallback(f"{patch} is patched, so the modules that run it are left as they are")
    return patch is None


def _runs_stock_forward(module: nn.Module) -> bool:
    """Whether the module is what its family describes, and not a class that someone has put in its place."""
    if author_of(module).__module__.startswith("transformers.models."):
        return True
    native.warn_of_fallback(f"{type(module).__name__} has a forward of its own, and is left as it is")
    return False


def _in_block(anatomy: Anatomy, block: nn.Module, adapted: Collection[nn.Module]) -> Iterator[Candidate]:
    done: set[nn.Module] = set()
    for branch in anatomy.branches(block):
        module = block.get_submodule(branch.path)
        if isinstance(branch, Attention) and branch.core:
            found: Candidate = module, FusedAttention, {"parts": branch, "argument_names": argument_names(module)}
        elif isinstance(branch, Mlp) and branch.activation:
            found = module, FusedMlp, {"parts": branch}
        else:
            continue
        done |= {*module.modules()}
        if _runs_stock_forward(module):
            yield found
    for module in (module for module in block.modules() if module not in done or module in adapted):
        if isinstance(module, FusedLinear | PostponingLinear) or is_stock_linear(module):
            yield module, FusedLinear, {}
        elif (kind := activation_kind(module)) is not None:
            yield module, FusedActivation, {"kind": kind}
        elif uses_interface(module):
            yield module, FusedCore, {}


def _norms(model: PreTrainedModel) -> Iterator[Candidate]:
    for module in model.modules():
        if formula := module.formula if isinstance(module, FusedNorm) else norm_formula(module):
            yield module, FusedNorm, {"formula": formula}
