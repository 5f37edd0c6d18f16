"""What both trainers save in order to resume, and how a run at any layout is matched with it.

Each parameter's own state goes through `Engine.save_optimizer`. Here are the parameter groups, the scheduler, the
trained weights and the files' checksums. docs/training.md and docs/trainers.md say where each trainer keeps them.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oslo.checkpoint.folder import FileNames
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.save import save_shards
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, local_shards
from oslo.nested import to_device
from oslo.parallel.balancing import buffer_shard, moving_biases
from oslo.parallel.data.engine import Engine, mesh_of

# An adapter's file does not hold all that was trained: P-tuning's has the prompt, and not the encoder that makes it.
TRAINED = FileNames("trained")


class GroupState(TypedDict):
    """A stage may have parameter groups of its own, and a scheduler keeps a rate for each group."""

    names: NotRequired[list[list[str]]]  # of each group's parameters, in the whole model
    groups: list[dict[str, Any]]  # their settings
    scheduler: dict[str, Any] | None


def group_state(engine: Engine, optimizer: Optimizer, scheduler: LRScheduler | None) -> GroupState:
    """The state of this rank's groups and of its scheduler, on the CPU."""
    state = GroupState(
        names=_names_by_group(engine, optimizer),
        groups=[{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups],
        scheduler=scheduler.state_dict() if scheduler else None,
    )
    return to_device(state, "cpu")


def _names_by_group(engine: Engine, optimizer: Optimizer) -> list[list[str]]:
    """The flat tensors that ZeRO puts in place of the parameters have none."""
    shards = local_shards(engine.model)
    return [[shards[one].name for one in group["params"] if one in shards] for group in optimizer.param_groups]


def read(engine: Engine, optimizer: Optimizer, groups_file: Path) -> tuple[list[Any], Callable[[], None]]:
    """Reads an optimizer's folder. It changes nothing and does not communicate.

    Returns:
        The saved `GroupState`s, and a function that gives the optimizer each parameter's state.
    """
    with reporting_damage(groups_file.parent):
        return torch.load(groups_file, weights_only=True), engine.read_optimizer(optimizer, groups_file.parent)


def matching(saved: Sequence[GroupState], engine: Engine, optimizer: Optimizer, folder: Path) -> int:
    """The index of a saved state whose groups give each of this rank's parameters the settings that it had."""
    names = _names_by_group(engine, optimizer)
    settings = {
        name: group
        for state in saved
        for members, group in zip(state.get("names", ()), state["groups"], strict=False)
        for name in members
    }

    def fits(groups: list[dict[str, Any]]) -> bool:
        if len(groups) != len(names):
            return False
        pairs = zip(names, groups, strict=True)
        return all(settings.get(name, group) == group for members, group in pairs for name in members)

    fitting = [index for index, state in enumerate(saved) if fits(state["groups"])]
    # A checkpoint without names does not say which state is whose, so they must all be alike.
    is_ambiguous = not settings and any(saved[index]["groups"] != saved[fitting[0]]["groups"] for index in fitting)
    if not fitting or is_ambiguous:
        raise ValueError(
            f"The optimizer in {folder} has other parameter groups than this run's. Keep weight_decay as it was, make "
            "the same groups on every rank, or resume with the same pipeline stages."
        )
    return fitting[0]


def restore_groups(saved: GroupState, optimizer: Optimizer, scheduler: LRScheduler | None) -> None:
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(settings)
    if scheduler and saved["scheduler"] is not None:
        scheduler.load_state_dict(saved["scheduler"])


def trained_weights(model: nn.Module) -> Held:
    """With the routing biases, if steps move them."""
    held: Held = {shard.name: (one, shard) for one, shard in local_shards(model).items() if one.requires_grad}
    return held | {name: (one, buffer_shard(name, one, mesh_of(model))) for name, one in moving_biases(model).items()}


def save_trained(
    weights: Held, mesh: Mesh, read: Read, folder: Path, write_more: Callable[[Path], None] | None = None
) -> None:
    """Saves the `trained_weights` of a model with an adapter, as a split checkpoint. Call it on every rank."""
    save_shards(weights, mesh, read, folder, False, {"variant": TRAINED.variant}, write_more)


def check_shapes(reader: Reader, needed: Iterable[Shard], folder: Path) -> None:
    """Raises unless the checkpoint has each of these weights."""
    for shard in needed:
        if (found := reader.shapes.get(shard.name, "missing")) != shard.shape:
            raise ValueError(f"{folder} is of another model: its {shard.name} is {found}, and not {shard.shape}.")


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turns what reading a bad file or folder raises in the body into an OSError that names it."""
    try:
        yield
    except (RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise OSError(f"{path} is damaged or incomplete: {type(error).__name__}: {error}.") from error
