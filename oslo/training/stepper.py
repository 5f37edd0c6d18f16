"""One optimizer step on the global batch."""

import math
import random
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather
from oslo.distributed.random import derive_seed
from oslo.training.data.loader import ParallelDataLoader, tokens_in
from oslo.training.loss import Targets
from oslo.training.reporting.flops import FlopCounter
from oslo.training.state import StepReport
from oslo.training.updaters import Updater, Weighted
from oslo.transfer import upload

# The scale halves at each overflow. A run that gets this far would otherwise skip all its steps, and end untrained.
_LOWEST_LOSS_SCALE = 2**-10


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def exchange(values: list[float], axis: Axis) -> list[list[float]]:
    """For each value, every rank's. They travel between the hosts, which wait for no GPU."""
    if axis.size == 1:
        return [[value] for value in values]
    return all_gather(torch.tensor(values, dtype=torch.float64, device="cpu"), axis).t().tolist()


class _Taken(NamedTuple):
    """A step that the device may still be computing."""

    step: int  # counted from 1
    learning_rate: float
    tokens: int
    flops: float
    figures: Tensor  # (3), on the device: this rank's loss, whether the update was left out, and the gradient norm


class Stepper:
    """`take` queues a step's work on the device. Only `reports` waits for it. Call both on every rank."""

    def __init__(self, updater: Updater, loader: ParallelDataLoader, targets: Targets, flops: FlopCounter) -> None:
        self._updater = updater
        self._loader = loader
        self._targets = targets
        self._flops = flops
        self._config = updater.config
        self._unread: list[_Taken] = []
        self._started = 0.0  # the first of those
        self.per_epoch = loader.steps(self._config.gradient_accumulation_steps)

    def take(self, step: int) -> None:
        """`step` counts from 0."""
        updater = self._updater
        mesh = updater.mesh
        if not self._unread:
            self._started = time.perf_counter()
        # So no generator's state needs saving, and nothing that happens between steps can change a run.
        seed = derive_seed(self._config.seed, "step", step, mesh.data.rank)
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed % 2**32)

        dealt = self._loader.step(*divmod(step, self.per_epoch), self._config.gradient_accumulation_steps)
        batches = [self._targets.prepare(batch, counts) for batch, counts in dealt]
        counted = [(batch, tokens_in(batch)) for batch, counts in dealt if counts]
        mine = [
            sum(count for _, count in batches),
            sum(tokens for _, tokens in counted),
            sum(self._flops.of(batch, tokens) for batch, tokens in counted),
        ]
        targets, tokens, flops = map(sum, exchange(list(map(float, mine)), mesh.data))

        rate = float(updater.optimizer.param_groups[0]["lr"])
        weighted = [
            Weighted(batch, count * mesh.data.size / max(targets, 1), is_filler=not counts)
            for (batch, count), (_, counts) in zip(batches, dealt, strict=True)
        ]
        loss = updater.step(weighted)
        norm = math.nan if updater.grad_norm is None else updater.grad_norm
        figures = torch.stack([_scalar(value, mesh.device) for value in (loss, updater.is_rejected, norm)])
        self._unread.append(_Taken(step + 1, rate, int(tokens), flops, figures))

    def reports(self) -> Iterator[StepReport]:
        """The steps since the last call, each with an equal share of their time.

        Raises:
            FloatingPointError: in place of the first one whose loss or gradients were not finite.
        """
        unread = self._unread
        self._unread = []
        if not unread:
            return
        mesh = self._updater.mesh
        figures = torch.stack([taken.figures for taken in unread]).tolist()
        seconds = (time.perf_counter() - self._started) / len(unread)
        for taken, (own_loss, is_rejected, norm) in zip(unread, figures, strict=True):
            losses, rejections, peaks = exchange([own_loss, is_rejected, _peak_memory(mesh.device)], mesh.world)
            report = StepReport(
                step=taken.step,
                epoch=taken.step / self.per_epoch,
                loss=sum(losses) / len(losses),
                learning_rate=taken.learning_rate,
                grad_norm=norm if math.isfinite(norm) else None,
                seconds=seconds,
                tokens=taken.tokens,
                devices=mesh.world.size,
                peak_memory=int(max(peaks)),
                flops=taken.flops,
            )
            if fault := self._fault(report.loss, any(rejections)):
                raise FloatingPointError(
                    f"{fault} at step {report.step}, so the run stops. No gradient that is not finite was applied, and "
                    "no checkpoint was replaced. Try a lower learning_rate, or another precision."
                )
            yield report

    def _fault(self, loss: float, is_rejected: bool) -> str | None:
        """Why the run cannot go on after this step, if it cannot. It is the same on every rank."""
        updater = self._updater
        if updater.scaler and updater.scaler.get_scale() < _LOWEST_LOSS_SCALE:
            return "The fp16 gradients have overflowed at every loss scale"
        if not math.isfinite(loss) and not updater.scales_loss:
            return f"The loss is {loss}"
        return "A gradient is not finite" if is_rejected else None


def _scalar(value: Tensor | float, device: torch.device) -> Tensor:
    """In fp64 on the device, without a copy that the host would wait for."""
    if isinstance(value, Tensor):
        return upload(value.detach(), device).double().reshape(())
    return torch.full((), float(value), dtype=torch.float64, device=device)
