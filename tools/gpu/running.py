"""Runs parts under a time limit, and records how each went."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tools.gpu.bundle import ROOT
from tools.gpu.parts import Part

PASSED = "passed"
FAILED = "FAILED"
TIMED_OUT = "TIMED OUT"
CUT_SHORT = "CUT SHORT"  # by the deadline
GRACE_SECONDS = 10  # that ending a part may take
_POLL_SECONDS = 0.05


@dataclass
class Result:
    status: str
    seconds: float
    output: str
    figures: dict[str, Any] | None  # as `harness.report` writes them
    setting: str  # a digest of the source and the machine that it ran with

    def save(self, folder: Path, name: str) -> None:
        (folder / f"{name}.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path, name: str) -> "Result | None":
        path = folder / f"{name}.json"
        return cls(**json.loads(path.read_text())) if path.is_file() else None


@dataclass(frozen=True)
class Conditions:
    """What the parts of one run have in common."""

    folder: Path  # for the logs and the results
    environment: dict[str, str]
    setting: str  # as in `Result`
    jobs: int  # the most parts that run at once
    limit: float  # seconds for each part
    deadline: float  # by `time.monotonic`, when the last part must have been ended


class _Running:
    """A part's processes, which write to its log."""

    def __init__(self, part: Part, conditions: Conditions) -> None:
        self.part = part
        self._setting = conditions.setting
        self._log = conditions.folder / f"{part.name}.log"
        self._started = time.monotonic()
        self._due = min(self._started + conditions.limit, conditions.deadline - GRACE_SECONDS)
        self._if_late = TIMED_OUT if self._due == self._started + conditions.limit else CUT_SHORT
        self._is_late = False
        if part.figures:
            part.figures.unlink(missing_ok=True)
        environment = conditions.environment | ({} if part.runs_alone else {"OMP_NUM_THREADS": "1"})
        with self._log.open("w") as file:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
            command = [sys.executable, *part.arguments]
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)

    def poll(self) -> Result | None:
        """The result, once it has ended or has been ended."""
        now = time.monotonic()
        if self._process.poll() is None and now < self._due + GRACE_SECONDS:
            if now >= self._due and not self._is_late:
                self._is_late = True
                self._process.send_signal(signal.SIGINT)  # at which pytest prints the failures so far
            return None
        self.kill()
        path = self.part.figures
        figures = json.loads(path.read_text()) if path and path.is_file() else None
        has_passed = self._process.returncode == 0 and (figures is not None or path is None)
        status = self._if_late if self._is_late else PASSED if has_passed else FAILED
        return Result(status, now - self._started, self._log.read_text(errors="replace"), figures, self._setting)

    def kill(self) -> None:
        """Ends its whole group, or a rank that hangs would keep its share of the GPU."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run(parts: Sequence[Part], conditions: Conditions) -> Generator[tuple[Part, Result | None], None, None]:
    """Starts the parts in order, and yields each as it ends: with None if the deadline came before its turn."""
    waiting = list(parts)
    running: list[_Running] = []
    try:
        while waiting or running:
            together = [*(one.part for one in running), *waiting[:1]]
            has_room = len(together) <= conditions.jobs and not any(part.runs_alone for part in together)
            if waiting and (has_room or not running):
                if time.monotonic() < conditions.deadline - GRACE_SECONDS:
                    running.append(_Running(waiting.pop(0), conditions))
                else:
                    yield waiting.pop(0), None
                continue
            time.sleep(_POLL_SECONDS)
            for one in running.copy():
                if result := one.poll():
                    running.remove(one)
                    yield one.part, result
    finally:
        for one in running:
            one.kill()
