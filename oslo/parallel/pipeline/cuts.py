"""Whether stages can divide a model, and how many blocks each gets. It takes the whole model, so all ranks agree."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from torch import nn

from oslo.compat import source
from oslo.compat.patches import author_of, class_patch, patch_of
from oslo.families.anatomy import Anatomy
from oslo.parallel.pipeline.sharing import Sharing, StackSharing, sharing_of


def joined(stacks: Iterable[nn.ModuleList]) -> nn.ModuleList:
    """The blocks of all the stacks, as stages count them."""
    first, *others = stacks
    return nn.ModuleList(chain(first, *others)) if others else first


def check_stack(anatomy: Anatomy) -> nn.ModuleList:
    """Returns the model's blocks, and raises if stages cannot divide them."""
    model = anatomy.model
    is_encoder_decoder = model.config.is_encoder_decoder and len(anatomy.stacks) == 2
    if len(anatomy.stacks) != 1 and not is_encoder_decoder:
        raise ValueError(
            f"Pipeline stages need one list of blocks, or an encoder's and a decoder's, and {type(model).__name__} has "
            f"{len(anatomy.stacks)}. Use tensor_parallel_size instead."
        )
    blocks = joined(anatomy.stacks.values())
    if sum(len(list(block.parameters())) for block in blocks) != len(list(blocks.parameters())):
        raise ValueError(f"The blocks of {type(model).__name__} share weights. Use tensor_parallel_size instead.")
    if anatomy.has_layerdrop:
        raise ValueError("Pipeline stages do not work with layerdrop. Use tensor_parallel_size instead.")
    return blocks


def check_code(anatomy: Anatomy) -> None:
    """Raises if the code is patched or has no source, from which oslo reads what the blocks return."""
    blocks = joined(anatomy.stacks.values())
    callers = []
    for steps in (path.split(".") for path in anatomy.stacks):
        callers += [anatomy.model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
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


def check_sharing(anatomy: Anatomy) -> Sharing:
    """Returns what crosses a cut, and raises if stages cannot carry it.

    A model that does not run at a tiny size counts as plain. The check at loading refuses it, unless that is skipped.
    """
    answer = sharing_of(anatomy.model)
    if answer.finding is not None:
        return answer.finding
    if answer.kind == "unknown" and len(anatomy.stacks) == 1:
        return Sharing([StackSharing()], {})
    reason = answer.reason if answer.kind == "no" else f"it does not run at a tiny size ({answer.reason})"
    raise ValueError(
        f"Pipeline stages cannot divide {type(anatomy.model).__name__}: {reason}. Use tensor_parallel_size instead."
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
