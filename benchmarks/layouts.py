"""What the comparisons of one training step over several ranks share."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import harness
import machine
import torch
import workload

import oslo

# Loads the named model on one rank of a side, and returns its step.
Start = Callable[[str, argparse.Namespace, torch.device], harness.Run]
ONE_PROCESS = "one-process"


def add_arguments(parser: argparse.ArgumentParser, sides: Mapping[str, Start], meaning_of_ranks: str) -> None:
    parser.add_argument("--ranks", type=int, default=2, help=meaning_of_ranks)
    parser.add_argument("--sides", nargs="+", default=list(sides), choices=sides, help="speed is against the first")


def load(name: str, options: argparse.Namespace, fused: bool, **layout: Any) -> Any:
    dtype = harness.DTYPES[options.dtype]
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(name, dtype=dtype, **layout)
    return model.fuse() if fused else model


def oslo_step(model: Any, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """`workload.training`, through the call that suits every layout."""
    optimizer = workload.adamw(model.train().parameters())
    batch = workload.tokens(model, options, device)

    def step() -> dict[str, float]:
        loss = oslo.forward_backward(model, input_ids=batch, labels=batch, use_cache=False)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    return step


def in_one_process(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """Fused, and with all the ranks' threads: what they could reach if they never waited."""
    model = workload.load(oslo, name, options, device).fuse()
    return workload.training(model, workload.tokens(model, options, device))


def _prepare(start: Start, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    return machine.with_peak(start(name, options, device), device)


def compare(sides: Mapping[str, Start], name: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The figures of the sides that the options name, each with its ranks' peak memory."""
    chosen = []
    for side in options.sides:
        ranks = 1 if side == ONE_PROCESS else options.ranks
        chosen.append(harness.Side(side, partial(_prepare, sides[side], name, options), ranks))
    return harness.compare(chosen, options)
