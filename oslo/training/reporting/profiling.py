"""Writes a trace of a few training steps, for Perfetto or chrome://tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from oslo.distributed.mesh import Mesh


@contextmanager
def profiling(steps: int, steps_left: int, folder: Path, mesh: Mesh) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. Each rank of the first replica writes `rank-N.json.gz`.

    Args:
        steps: how many to record. 0 records none.
        steps_left: in the run. If there are enough, the first two are left out, since they allocate and warm up.
    """
    if not steps or not steps_left or mesh.data.rank:
        yield lambda: None
        return

    def write(finished: profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(str(folder / f"rank-{mesh.world.rank}.json.gz"))

    skipped = min(max(steps_left - steps, 0), 2)
    schedule = profiler.schedule(wait=skipped // 2, warmup=min(skipped, 1), active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as running:
        yield running.step
