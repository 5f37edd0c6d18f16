"""Random streams that ranks share, and streams that they must not."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from oslo.distributed.axis import Axis

GeneratorStates = list[torch.Tensor]


def draw_seed() -> int:
    """A new seed from the CPU's generator, so `torch.manual_seed` and checkpointing govern it and no GPU waits."""
    return int(torch.randint(2**62, (), device="cpu"))


def derive_seed(*parts: int | str) -> int:
    """A seed that depends only on the parts, such as a base seed, a replica and a step."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


def states(device: torch.device) -> GeneratorStates:
    """The present states of the generators of the CPU and the device."""
    return [generator.get_state() for generator in _generators(device)]


def branch_off(seed: int, device: torch.device) -> GeneratorStates:
    """Seeds the generators of the CPU and the device, and returns what `restore` needs to undo that."""
    before = states(device)
    for generator in _generators(device):
        generator.manual_seed(seed)
    return before


def restore(states: GeneratorStates, device: torch.device) -> None:
    """Puts the generators of the CPU and the device back in the given states."""
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Runs the body on a stream of its own, and leaves the caller's where it was."""
    states = branch_off(seed, device)
    try:
        yield
    finally:
        restore(states, device)


def follow_first_rank(axis: Axis, device: torch.device) -> None:
    """Puts the generator that samples on the device in the state that it has on the axis's first rank."""
    generator = _generators(device)[-1]
    state = generator.get_state()
    dist.broadcast(state, axis.ranks[0], group=axis.group)
    generator.set_state(state)
