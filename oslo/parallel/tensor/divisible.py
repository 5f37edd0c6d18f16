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
from oslo.families.block import Block, Body, Branch
from oslo.families.builtin import FAMILIES
from oslo.families.description import Family

_PATCH_WHEN_DIVIDED = "_patch_when_divided"  # the attribute that marks a divided branch


def stores_weight(layer: nn.Module) -> bool:
    """Whether the layer's weight is a parameter, and not computed from others as by pruning or a parametrization."""
    return "weight" in dict(layer.named_parameters(recurse=False))


def foreign_code(block: Block, body: Body) -> str | None:
    """Describes the first code in the body that its family's description does not vouch for, if there is any."""
    module = block.module_of(body)
    trusted_packages = {"torch", "transformers", "oslo", package_of(author_of(block.module)), package_of(type(body))}
    for part in module.modules():
        if patch := patch_of(part):
            return f"{patch} is patched"
        if package_of(author_of(part)) not in trusted_packages:
            return f"{author_of(part).__name__} has a forward of its own"

    for path in filter(None, (*body.columns, body.row)):
        layer = module.get_submodule(path)
        if not stores_weight(layer) or is_hooked(layer):
            return f"its {path} is hooked or wrapped"
    return None


def divisible_branches(anatomy: Anatomy, block: Block, ranks: int, by_layer: tuple[type, ...] = ()) -> list[Branch]:
    """The branches that tensor ranks divide, but for the kinds in `by_layer`. Warns of any with foreign code."""
    vouched_for = () if anatomy.family in FAMILIES else _described_paths(anatomy.family)  # by the user
    divisible = []
    for branch in block.walk():
        body = branch.body
        if body.count == 0 or isinstance(body, by_layer) or (body.may_stay_whole and (body.count or 0) < ranks):
            continue
        if body.path not in vouched_for and (reason := foreign_code(block, body)):
            warnings.warn(
                f"Tensor ranks do not divide the heads or features of {body.path or 'the MLP'}, because {reason}. "
                "The results are the same, but take more time and memory.",
                stacklevel=1,
            )
        elif body.count is None:
            raise ValueError(f"The layers of {body.path} do not come to whole heads. Check the family's description.")
        else:
            divisible.append(branch)
    return divisible


def check_description(anatomy: Anatomy, block: Block) -> None:
    """Raises if the family describes a module that the block does not have."""
    found = {branch.body.path for branch in block.walk()}
    for path in _described_paths(anatomy.family):
        if path not in found:
            raise ValueError(f"The family's description names {path}, which a block does not have.")


def _described_paths(family: Family) -> list[str]:
    return [described.path for described in (family.attention, family.mlp) if described is not None]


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
