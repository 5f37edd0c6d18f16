"""Which models can have pipeline stages. Each check takes the whole model, so every rank finds the same fault."""

from torch import nn

from oslo.compat import source
from oslo.compat.patches import author_of, class_patch, patch_of
from oslo.families.anatomy import Anatomy


def check_stack(anatomy: Anatomy) -> nn.ModuleList:
    """Returns the model's one list of blocks, and raises if stages cannot divide it."""
    model = anatomy.model
    if len(anatomy.stacks) != 1:
        reason = ", as an encoder-decoder" if model.config.is_encoder_decoder else ""
        raise ValueError(
            f"Pipeline stages need one list of blocks, and {type(model).__name__} has {len(anatomy.stacks)}{reason}. "
            "Use tensor_parallel_size instead."
        )
    (blocks,) = anatomy.stacks.values()
    if sum(len(list(block.parameters())) for block in blocks) != len(list(blocks.parameters())):
        raise ValueError(f"The blocks of {type(model).__name__} share weights. Use tensor_parallel_size instead.")
    obstacles = {
        "cross-attention": getattr(model.config, "add_cross_attention", False),
        "keys and values that blocks share": anatomy.shares_kv,
        "layerdrop": anatomy.has_layerdrop,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise ValueError(f"Pipeline stages do not work with {obstacle}. Use tensor_parallel_size instead.")
    return blocks


def check_code(anatomy: Anatomy) -> None:
    """Raises if the code is patched or has no source, from which oslo reads what passes between the blocks."""
    ((path, blocks),) = anatomy.stacks.items()
    steps = path.split(".")
    callers = [anatomy.model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
    patches = [*map(patch_of, callers), *map(class_patch, blocks)]
    if patch := next(filter(None, patches), None):
        raise ValueError(
            f"{patch} is patched, so oslo cannot tell what passes between stages. Remove the patch, or use "
            "tensor_parallel_size instead."
        )
    for module in (*callers, *blocks):
        if author_of(module) is not nn.Module and not source.is_available(module):
            raise ValueError(
                f"Pipeline stages need the source of {type(module).__name__}.forward, and Python cannot find it. "
                "Install its package with the .py files, or use tensor_parallel_size instead."
            )
