"""Whether stages can divide a model, and how many blocks each gets. It takes the whole model, so all ranks agree."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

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


class _Split(NamedTuple):
    """One way to cut some blocks into stages. The lesser of two is the better."""

    costs: list[float]  # of the stages, slowest first
    counts: list[int]  # blocks in each stage. So a tie loads the later stage, which holds fewer activations.

    def with_stage(self, cost: float, count: int) -> "_Split":
        return _Split(sorted([*self.costs, cost], reverse=True), [*self.counts, count])


def check_stages(blocks: int, stages: int, chunks: int, split: Sequence[int] | None) -> None:
    """Raises unless the blocks can be cut into `chunks` runs, one or two for each stage, of the sizes in `split`."""
    if chunks > blocks:
        need = "each stage needs one" if chunks == stages else "this pipeline_schedule needs two for each stage"
        raise ValueError(
            f"pipeline_parallel_size={stages} needs more than the model's {blocks} blocks, since {need}. "
            f"Use at most {blocks * stages // chunks}, and give the other devices to tensor_parallel_size or replicas."
        )
    if split is None:
        return
    are_counts = all(isinstance(count, int) and count > 0 for count in split)
    if len(split) != chunks or not are_counts or sum(split) != blocks:
        raise ValueError(
            f"pipeline_split={list(split)} must give each of the {chunks} {'stages' if chunks == stages else 'chunks'} "
            f"at least one block, and add up to the model's {blocks}."
        )


def balance(costs: Sequence[float], stages: int, head_cost: float) -> list[int]:
    """How many of the blocks each stage gets, so that the slowest is fastest. The last also computes the head."""
    cumulative = list(accumulate([*costs[:-1], costs[-1] + head_cost], initial=0))
    # Dynamic programming: `best[stop]` is the best split of the first `stop` blocks over the stages so far.
    best = {stop: _Split([cumulative[stop]], [stop]) for stop in range(1, len(cumulative))}
    for stage in range(1, stages):
        earlier = best
        best = {}
        for stop in range(stage + 1, len(cumulative)):
            best[stop] = min(
                earlier[start].with_stage(cumulative[stop] - cumulative[start], stop - start)
                for start in range(stage, stop)
            )
    return best[len(costs)].counts
