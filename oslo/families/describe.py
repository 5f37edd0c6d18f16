"""Describes a block: finds its bodies in the module tree, and joins them with what the traces show."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from oslo.compat.patches import package_of
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Answer
from oslo.families.assumptions import Derived
from oslo.families.block import Block, Body, Branch, Mixer, Wiring
from oslo.families.derivation.block import derive_block
from oslo.families.derivation.recall import foreign_part, recall
from oslo.families.feed_forward import Experts, FeedForward, Mixture
from oslo.families.own_experts import OwnExperts, SharedExperts

_PINNED = "_bodies"  # the attribute in which a block keeps them


def describe(module: nn.Module, anatomy: Anatomy, mixers: Sequence[type[Mixer]]) -> Block:
    """Describes one block, which may be sharded or have no weights. With adapters in it, it has no formulas."""
    kinds = (Experts, OwnExperts, SharedExperts, Mixture, *mixers, FeedForward)
    bodies = vars(module).get(_PINNED) or _find_bodies(module, anatomy, kinds)
    packages = {package_of(mixer) for mixer in mixers} - {"oslo"}  # whoever adds a mixer vouches for its module
    obstacles = []
    branches: list[Branch] = []
    for body in bodies:
        is_cross_attention = isinstance(body, Mixer) and any(type(one.body) is type(body) for one in branches)
        if is_cross_attention or isinstance(body, Mixture) or not body.holder:
            branches.append(Branch(body))
            continue
        answer = _formula(body, module.get_submodule(body.holder), packages)
        branches.append(Branch(body, answer.finding))
        if isinstance(body, Mixer) and not answer:
            obstacles.append(answer.reason)
    branches = _nested(branches)

    whole: Answer[Derived[Wiring]]
    if obstacle := next(iter(obstacles), None) or foreign_part(module, *packages):
        whole = Answer("no", obstacle)
    else:
        whole = recall(repr(bodies), module, lambda: derive_block(module, branches, anatomy.hidden_size))
    if whole.finding is not None:
        wired = whole.finding.formula.branches
        branches = [*wired, *(branch for branch in branches if all(branch.body != one.body for one in wired))]
    return Block(module, tuple(branches), whole.finding, whole.reason or None, anatomy.window_of(module))


def pin(block: Block) -> None:
    """Makes the block keep its bodies, since a pass changes the shapes and the classes that they are found by."""
    paths = [path for path, _ in block.module.named_modules()]
    vars(block.module)[_PINNED] = sorted((one.body for one in block.walk()), key=lambda body: paths.index(body.path))


def _is_inside(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _find_bodies(block: nn.Module, anatomy: Anatomy, kinds: Sequence[type[Body]]) -> list[Body]:
    """For each module, the first kind that knows it."""
    bodies: list[Body] = []
    for path, module in block.named_modules():
        # A block that holds an MLP's layers itself, as OPT's does, holds other bodies too.
        around = [body for body in bodies if _is_inside(path, body.path)]
        if any(body.count != 0 for body in around) or any(body.holder == path for body in bodies):
            continue
        found = next(filter(None, (kind.find(module, path, anatomy) for kind in kinds)), None)
        if found is not None and any(_is_inside(path, whole) for whole in anatomy.family.by_layer):
            found = replace(found, count=0)
        if found is not None and (found.count != 0 or not any(isinstance(body, Mixer) for body in around)):
            bodies.append(found)
    return bodies


def _formula(body: Body, holder: nn.Module, packages: set[str]) -> Answer[Derived[Any]]:
    if reason := foreign_part(holder, *packages):
        return Answer("no", reason)
    return recall(repr(type(body)), holder, lambda: body.derive(holder))


def _nested(branches: list[Branch]) -> list[Branch]:
    """Moves what lies in a mixture into that branch."""
    outer: list[Branch] = []
    for branch in branches:
        if outer and isinstance(outer[-1].body, Mixture) and _is_inside(branch.body.path, outer[-1].body.path):
            outer[-1] = replace(outer[-1], inner=(*outer[-1].inner, branch))
        else:
            outer.append(branch)
    return outer
