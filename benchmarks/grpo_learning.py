"""A real GRPO run under oslo.trl on two ranks, and under stock TRL in one process with the same threads.

The model is told the values of three variables, and asked for one. An answer is rewarded if its first number is that
value. The curves are of values that it never trains on, and the seconds those of the training steps alone.
"""

import argparse
import itertools
import os
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import harness
import torch
import transformers
import trl
from matplotlib import pyplot

import oslo.trl

LAYOUTS = {"tensor": {"tensor_parallel_size": 2}, "stages": {"pipeline_parallel_size": 2}, "fsdp": {"fsdp": True}}
_HELD_OUT = 40  # prompts
_ANSWERS = 4  # to each prompt
_BATCH = 6 * _ANSWERS


def questions() -> tuple[datasets.Dataset, datasets.Dataset]:
    """Those to train on, and those held out. No two have the same values."""
    generator = random.Random(0)
    rows = []
    for a, b, c in generator.sample(list(itertools.permutations(range(10), 3)), 5 * _HELD_OUT):
        name, value = generator.choice([("a", a), ("b", b), ("c", c)])
        rows.append({"prompt": f"a={a}, b={b}, c={c}. So {name}=", "value": value})
    return datasets.Dataset.from_list(rows[_HELD_OUT:]), datasets.Dataset.from_list(rows[:_HELD_OUT])


def is_right(completions: list[str], value: list[int], **_: Any) -> list[float]:
    numbers = [re.findall(r"\d+", completion)[:1] for completion in completions]
    return [float(found == [str(wanted)]) for found, wanted in zip(numbers, value, strict=True)]


class Curve(transformers.TrainerCallback):
    """Notes each evaluation's reward, and the seconds of all the steps before it."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self._seconds = self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds += time.perf_counter() - self._started

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_reward" in logs:
            step = state.global_step
            self.figures |= {f"reward {step}": logs["eval_reward"], f"seconds {step}": self._seconds}


def prepare(side: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    datasets.disable_progress_bars()
    replicas = 2 if side == "oslo" and options.layout == "fsdp" else 1
    config = (trl if side == "trl" else oslo.trl).GRPOConfig(
        f"{folder}/{side}",
        per_device_train_batch_size=_BATCH // replicas,
        per_device_eval_batch_size=_HELD_OUT * _ANSWERS // 2 // replicas,
        num_generations=_ANSWERS,
        max_completion_length=3,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        eval_strategy="steps",
        eval_steps=options.evaluate_every,
        eval_on_start=True,
        bf16=options.dtype == "bf16",
        use_cpu=device.type == "cpu",
        seed=options.seed,
        save_strategy="no",
        disable_tqdm=True,
    )
    train, held_out = questions()
    curve = Curve()
    make = trl.GRPOTrainer if side == "trl" else partial(oslo.trl.GRPOTrainer, layout=LAYOUTS[options.layout])
    trainer = make(options.model, is_right, config, train, held_out, callbacks=[curve])
    trainer.remove_callback(transformers.PrinterCallback)

    def run() -> dict[str, float]:
        trainer.train()
        return curve.figures

    return run


def draw(rows: dict[str, dict[str, float]], steps: list[int], path: Path) -> None:
    figure, panel = pyplot.subplots(figsize=(6, 2.8), layout="constrained")
    for name, row in rows.items():
        seconds, rewards = ([row[f"{what} {step}"] for step in steps] for what in ("seconds", "reward"))
        panel.plot(seconds, rewards, "o-", label=name, color="#1f6fb2" if "oslo" in name else "#a6adb4")
    panel.set(xlabel=f"seconds of training, for {steps[-1]} steps", ylabel="right on held-out prompts", ylim=(0, 1))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder")
    parser.add_argument("--sides", nargs="+", default=["trl", "oslo"], choices=["trl", "oslo"])
    parser.add_argument("--layout", default="tensor", choices=LAYOUTS, help="of oslo's two ranks")
    parser.add_argument("--steps", type=int, default=18)
    parser.add_argument("--evaluate-every", type=int, default=6, help="steps")
    parser.add_argument("--learning-rate", type=float, default=4e-5)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--picture", default="outputs/benchmarks/grpo.png", help="where to draw the curves")
    parser.set_defaults(warm_up=0, rounds=1)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        names = {"trl": "stock TRL", "oslo": f"oslo, two ranks ({options.layout})"}
        sides = [
            harness.Side(names[side], partial(prepare, side, folder, options), 1 if side == "trl" else 2)
            for side in options.sides
        ]
        rows = harness.compare(sides, options)
    steps = [int(name.split()[1]) for name in rows[sides[0].name] if name.startswith("reward")]
    formats = {f"reward {step}": "{:.2f}" for step in steps} | {f"seconds {steps[-1]}": "{:.1f}"}
    harness.report(__file__, options, rows, formats)
    Path(options.picture).parent.mkdir(parents=True, exist_ok=True)
    draw(rows, steps, Path(options.picture))


if __name__ == "__main__":
    main()
