"""Which branches may be divided by heads or features.

Inside a divided branch a rank sees only its part of each tensor. That is right for the code that the family describes.
Someone else's code there may mix the parts, so its branch is split layer by layer, or stays whole.
"""

import warnings

from torch import nn

from oslo.compat.patches import author_of, package_of, patch_of
from oslo.compat.torch_private import is_hooked, own_parameters
from oslo.distributed.shard import records
from oslo.families.anatomy import Anatomy
from oslo.families.builtin import FAMILIES
from oslo.families.description import Branch, Experts

_PATCH_WHEN_DIVIDED = "_patch_when_divided"  # the attribute that marks a divided branch


def stores_weight(layer: nn.Module) -> bool:
    """Whether the layer's weight is a parameter, and not computed from others as by pruning or a parametrization."""
    return "weight" in dict(layer.named_parameters(recurse=False))


def foreign_code(block: nn.Module, branch: Branch) -> str | None:
    """Describes the first code in the branch that its family's description does not vouch for, if there is any."""
    module = block.get_submodule(branch.path)
    trusted_packages = {"torch", "transformers", "oslo", package_of(author_of(block))}
    for part in module.modules():
        if patch := patch_of(part):
            return f"{patch} is patched"
        if package_of(author_of(part)) not in trusted_packages:
            return f"{author_of(part).__name__} has a forward of its own"

    layer_paths = () if isinstance(branch, Experts) else (*branch.columns, branch.row)
    for path in layer_paths:
        layer = module.get_submodule(path)
        if not stores_weight(layer) or is_hooked(layer):
            return f"its {path} is hooked or wrapped"
    return None


def divisible_branches(anatomy: Anatomy, block: nn.Module) -> list[Branch]:
    """The block's branches that tensor ranks may divide. Warns of each of the others."""
    family = anatomy.family
    described_by_user = () if family in FAMILIES else (family.attention, family.mlp)  # who thereby vouches for them
    divisible = []
    for branch in anatomy.branches(block):
        reason = None if branch in described_by_user else foreign_code(block, branch)
        if reason is None:
            divisible.append(branch)
        else:
            warnings.warn(
                f"Tensor ranks do not divide the heads or features of {branch.path or 'the MLP'}, because {reason}. "
                "The results are the same, but take more time and memory.",
                stacklevel=1,
            )
    return divisible


def check_vocabulary(anatomy: Anatomy) -> None:
    """Raises if the embedding or the head is patched."""
    for layer in (anatomy.token_embedding, anatomy.model.get_output_embeddings()):
        patch = None if layer is None else patch_of(layer)
        if patch:
            raise ValueError(
                f"Tensor ranks divide the embedding and the head by token, but {patch} is patched, and would see only "
                "this rank's tokens. Use a forward hook in its place."
            )


def mark_as_divided(holder: nn.Module) -> None:
    """Marks the module for `check_still_divisible`, with any patch that the user's own description has vouched for."""
    vars(holder)[_PATCH_WHEN_DIVIDED] = patch_of(holder)


def check_still_divisible(path: str, module: nn.Module) -> None:
    """Refuses code and parameters that were put into a branch after it was divided."""
    if _PATCH_WHEN_DIVIDED not in vars(module):
        return
    patch = patch_of(module)
    if patch is not None and patch != vars(module)[_PATCH_WHEN_DIVIDED]:
        raise ValueError(
            f"{patch} was patched after the model was sharded, and would see only this rank's heads or features. "
            "Patch it first, and then shard the model."
        )
    for inner_path, part in module.named_modules(prefix=path):
        for name, _ in own_parameters(part):
            if name not in records(part):
                raise ValueError(
                    f"The parameter {inner_path}.{name} was added after the model was sharded, and would be trained "
                    "on this rank's heads or features alone. Add it first, or use oslo.get_peft_model."
                )
