"""One optimizer step on the global batch."""

import math
import random
import sys
import time

import numpy as np
import torch

from oslo.distributed.collectives import all_gather
from oslo.distributed.mesh import Axis
from oslo.distributed.random import derive_seed
from oslo.training import precision
from oslo.training.engines import Engine
from oslo.training.loader import ParallelDataLoader
from oslo.training.loss import Targets
from oslo.training.state import StepReport


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def exchange(values: list[float], axis: Axis, device: torch.device) -> list[list[float]]:
    """For each value, every rank's."""
    if axis.size == 1:
        return [[value] for value in values]
    return all_gather(torch.tensor(values, dtype=torch.float64, device=device), axis).t().tolist()


class Stepper:
    def __init__(self, engine: Engine, loader: ParallelDataLoader, targets: Targets) -> None:
        self._engine, self._loader, self._targets, self._config = engine, loader, targets, engine.config
        self.per_epoch = loader.steps(self._config.gradient_accumulation_steps)

    def take(self, step: int) -> StepReport:
        """`step` counts from 0."""
        engine, mesh, started = self._engine, self._engine.mesh, time.perf_counter()
        # So no generator's state needs saving, and nothing that happens between steps can change a run.
        seed = derive_seed(self._config.seed, "step", step, mesh.data.rank)
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed % 2**32)

        dealt = self._loader.step(*divmod(step, self.per_epoch), self._config.gradient_accumulation_steps)
        batches = [self._targets.prepare(batch, counts) for batch, counts in dealt]
        mine = [sum(count for _, count in batches), sum(_tokens(batch) for batch, counts in dealt if counts)]
        targets, tokens = map(sum, exchange(list(map(float, mine)), mesh.data, mesh.device))

        rate = float(engine.optimizer.param_groups[0]["lr"])
        loss = engine.step([(batch, count * mesh.data.size / max(targets, 1)) for batch, count in batches])
        norm = math.nan if engine.grad_norm is None else float(engine.grad_norm)
        losses, peaks = exchange([float(loss), _peak_memory(mesh.device)], mesh.world, mesh.device)
        report = StepReport(
            step=step + 1,
            epoch=(step + 1) / self.per_epoch,
            loss=sum(losses) / len(losses),
            learning_rate=rate,
            grad_norm=norm if math.isfinite(norm) else None,
            seconds=time.perf_counter() - started,
            tokens=int(tokens),
            devices=mesh.world.size,
            peak_memory=int(max(peaks)),
        )
        if not math.isfinite(report.loss) and precision.chosen(self._config) != "fp16":  # which skips such a step
            raise FloatingPointError(
                f"The loss is {report.loss} at step {report.step}, so the run stops before it replaces a checkpoint. "
                "Try a lower learning_rate."
            )
        return report


def _tokens(batch: dict[str, torch.Tensor]) -> int:
    if "attention_mask" in batch:
        return int(batch["attention_mask"].sum())
    return batch["input_ids"].numel() if "input_ids" in batch else len(next(iter(batch.values())))
