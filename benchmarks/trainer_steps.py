"""Runs a `transformers.Trainer`'s own loop one step at a time, so that the sides of a comparison can take turns."""

import os
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import harness
import machine
import torch
import transformers


def one_at_a_time(make_trainer: Callable[[], Any], device: torch.device, logged: Mapping[str, str]) -> harness.Run:
    """The loop has a thread of its own, and waits after each step until the next is wanted. It must log every step.

    Args:
        logged: for each figure to report beside the peak memory, its name in the trainer's logs.
    """
    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
    datasets.disable_progress_bars()
    before = machine.memory(device)
    trainer = make_trainer()
    wanted = threading.Semaphore(0)
    figures = queue.SimpleQueue[dict[str, float]]()

    class Paused(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            figures.put({name: logs[key] for name, key in logged.items()})
            wanted.acquire()

    def loop() -> None:
        wanted.acquire()
        trainer.train()

    def step() -> dict[str, float]:
        machine.reset_peak(device)
        wanted.release()
        return figures.get() | {"peak MB": (machine.peak_memory(device) - before) / 1e6}

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Paused())
    threading.Thread(target=loop, daemon=True).start()
    return step
