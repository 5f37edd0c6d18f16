"""For interfaces.py: a step of each trainer with its defaults, against transformers' or TRL's."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import grpo_step
import harness
import torch
import trainer
import trainer_steps
import transformers
import trl_trainers
import workload

import oslo

# Takes a folder, the options and the device.
Prepare = Callable[[str, argparse.Namespace, torch.device], harness.Run]


def drop_in(library: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """The weights are in fp32, and 16 bits come from autocast."""

    def make() -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        rows = [{"input_ids": row, "labels": row} for row in workload.tokens(model, options, torch.device("cpu"))]
        arguments = transformers.TrainingArguments(
            f"{folder}/{library}",
            per_device_train_batch_size=options.batch_size,
            max_steps=1000,
            bf16=options.dtype == "bf16",
            use_cpu=device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        cls = partial(oslo.Trainer, layout={}) if library == "oslo" else transformers.Trainer
        return cls(model, arguments, train_dataset=rows)

    return trainer_steps.one_at_a_time(make, device, {})


def own_trainer(folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    _, step = trainer.stepwise("adamw", options.model, f"{folder}/own", options)
    return lambda: {"loss": step()}


def grpo(side: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    return grpo_step.prepare(side, "plain", options.model, folder, options, device)


def _compare(
    sides: dict[str, Prepare], sizes: tuple[dict[str, int], dict[str, int]], is_large: bool, options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    options = argparse.Namespace(**vars(options), **sizes[is_large], no_checkpointing=False)
    with tempfile.TemporaryDirectory() as folder:
        return harness.compare([harness.Side(name, partial(sides[name], folder, options)) for name in sides], options)


def _of_trl(prepare: Callable[..., harness.Run], *arguments: str) -> dict[str, Prepare]:
    return {"TRL": partial(prepare, "trl", *arguments), "oslo": partial(prepare, "oslo", *arguments)}


_ROWS = {"batch_size": 2, "length": 56}, {"batch_size": 4, "length": 330}
_GROUPS = (
    {"batch_size": 1, "answers": 2, "length": 48, "new_tokens": 12},
    {"batch_size": 2, "answers": 4, "length": 110, "new_tokens": 40},
)
_STOCK = {"Trainer": partial(drop_in, "transformers")}
CASES = {
    "trainer, oslo.Trainer": partial(_compare, _STOCK | {"oslo": partial(drop_in, "oslo")}, _ROWS),
    "trainer, oslo's own": partial(_compare, _STOCK | {"oslo": own_trainer}, _ROWS),
    "trainer, SFT": partial(_compare, _of_trl(trl_trainers.prepare, "SFT"), _ROWS),
    "trainer, DPO": partial(_compare, _of_trl(trl_trainers.prepare, "DPO"), _ROWS),
    "trainer, GRPO": partial(_compare, _of_trl(grpo), _GROUPS),
}
