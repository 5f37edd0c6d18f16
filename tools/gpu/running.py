"""Runs one part under a time limit, and records how it went."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tools.gpu.bundle import ROOT
from tools.gpu.parts import Part

PASSED = "passed"
FAILED = "FAILED"
TIMED_OUT = "TIMED OUT"
CUT_SHORT = "CUT SHORT"  # by the deadline
GRACE_SECONDS = 20  # that ending a part may take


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


def run(part: Part, folder: Path, environment: dict[str, str], limit: float, setting: str) -> Result:
    """Runs a part, with its output in a log in the folder. No process of its group is left afterwards."""
    log = folder / f"{part.name}.log"
    if part.figures:
        part.figures.unlink(missing_ok=True)
    started = time.monotonic()
    with log.open("w") as file:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            status = PASSED if process.wait(limit) == 0 else FAILED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
            process.send_signal(signal.SIGINT)  # at which pytest prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # or a rank that hangs would keep its share of the GPU
            process.wait()

    figures = None
    if part.figures and part.figures.is_file():
        figures = json.loads(part.figures.read_text())
    elif part.figures and status == PASSED:
        status = FAILED
    return Result(status, time.monotonic() - started, log.read_text(errors="replace"), figures, setting)
