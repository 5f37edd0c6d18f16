"""The Trainer against a bare loop over the same fused model, and the bytes per parameter of each way to train.

For the bytes, use a batch so small that activations do not count: --batch-size 1 --length 16.
"""

import argparse
import os
import queue
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import machine
import torch
import transformers
import workload

import oslo
from oslo.training import Callback, TrainConfig, Trainer

SIDES: dict[str, dict[str, Any]] = {
    "bare": {},
    "adamw": {},
    "lora": {"peft_type": "LoRA"},
    "lomo": {"optimizer": "lomo"},
    "lomo-unclipped": {"optimizer": "lomo", "max_grad_norm": 0},
    "adalomo": {"optimizer": "adalomo"},
}
Pause = Callable[[float], None]  # takes a step's loss, and returns when the next is wanted


def bare_loop(model: Any, config: TrainConfig, rows: torch.Tensor, pause: Pause) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, weight_decay=0.0, fused=True)
    is_mixed = model.dtype != harness.DTYPES[config.precision]
    while True:
        with torch.autocast(model.device.type, harness.DTYPES[config.precision], enabled=is_mixed):
            loss = oslo.forward_backward(model, input_ids=rows, labels=rows, use_cache=False)
        model.clip_grad_norm_(config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        pause(loss.item())


def trainer_loop(model: Any, config: TrainConfig, rows: torch.Tensor, pause: Pause) -> None:
    """With every monitor, its CSV and TensorBoard files, and the progress bar."""

    class Paused(Callback):
        def on_step_end(self, trainer: Any, report: Any) -> None:
            pause(report.loss)

    Trainer(model, config, [{"input_ids": row, "labels": row} for row in rows], callbacks=[Paused()]).train()


def stepwise(side: str, name: str, folder: str, options: argparse.Namespace) -> tuple[Any, Callable[[], float]]:
    """The model, and a function that lets its loop take one step. Every side's loop has a thread of its own."""
    config = TrainConfig(model=name, output_dir=folder, precision=options.dtype, **SIDES[side])
    config.batch_size = options.batch_size
    config.max_steps = 10**9
    config.trainset_rate = 0
    config.shuffle = False
    model = config.build_model()
    wanted, losses = threading.Semaphore(0), queue.SimpleQueue[float]()

    def pause(loss: float) -> None:
        losses.put(loss)
        wanted.acquire()

    def loop() -> None:
        wanted.acquire()
        rows = workload.tokens(model, options, torch.device("cpu"))
        (bare_loop if side == "bare" else trainer_loop)(model, config, rows, pause)

    def step() -> float:
        wanted.release()
        return losses.get()

    threading.Thread(target=loop, daemon=True).start()
    return model, step


def prepare(side: str, name: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
    stepwise(side, f"{folder}/tiny", f"{folder}/tiny-{side}", options)[1]()  # so that no library loads later
    oslo.empty_cache()
    before = machine.memory(device)
    model, step = stepwise(side, name, f"{folder}/{side}", options)
    weights = [parameter for key, parameter in model.named_parameters() if "lora_" not in key]
    count, largest = sum(map(torch.numel, weights)), max(parameter.nbytes for parameter in weights)

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        loss, peak = step(), machine.peak_memory(device) - before
        return {"loss": loss, "bytes/parameter": peak / count, "less twice the largest": (peak - 2 * largest) / count}

    return run


def main() -> None:
    parser = workload.parser(__doc__, None)
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="speed is against the first")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with workload.source(options) as name, tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        tiny = transformers.LlamaConfig(vocab_size=64, max_position_embeddings=options.length, **sizes)
        transformers.LlamaForCausalLM(tiny).save_pretrained(f"{folder}/tiny")
        sides = [harness.Side(side, partial(prepare, side, name, folder, options)) for side in options.sides]
        rows = harness.compare(sides, options)
    formats = {"seconds": "{:.3f}", "speed": "{:.3f}x", "bytes/parameter": "{:.2f}", "less twice the largest": "{:.2f}"}
    harness.report(__file__, options, rows, formats | {"loss": "{:.3f}"})


if __name__ == "__main__":
    main()
