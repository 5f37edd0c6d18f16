"""For interfaces.py: each command, from its start to its result, against what a user would run in its place.

`oslo plan`, `oslo check` and `oslo demo` have no peer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import harness
import interfaces_calls
import peft
import serve
import torch
import transformers

Rows = dict[str, dict[str, float]]
_MERGE = """import peft, sys, transformers
peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload().save_pretrained("merged")
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("merged")
"""
_TOKENIZE = """import datasets, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
data = datasets.load_dataset("json", data_files="data/train.jsonl", split="train")
data.map(lambda rows: {"ids": tokenizer(rows["text"])["input_ids"]}, batched=True, remove_columns="text")
"""


def _in_turn(sides: dict[str, Callable[[], object]], options: argparse.Namespace) -> Rows:
    def measure(work: Callable[[], object]) -> dict[str, float]:
        return {"seconds": harness.timed(work, torch.device("cpu"))[0]}

    rows = serve.in_turn({name: partial(measure, work) for name, work in sides.items()}, options)
    return {name: row | {"speed": 1 / row["seconds vs first"]} for name, row in rows.items()}


def _python(folder: Path, words: Sequence[object], options: argparse.Namespace) -> None:
    """Every run prepares its data anew."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"OSLO_CACHE": cache, "HF_DATASETS_CACHE": cache, "HF_HUB_DISABLE_TELEMETRY": "1"}
        variables |= {"OMP_NUM_THREADS": str(options.threads)} | (harness.KEPT_HEAP if options.kept_heap else {})
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def _commands(sides: dict[str, Sequence[object]], folder: Path, options: argparse.Namespace) -> Rows:
    return _in_turn({name: partial(_python, folder, words, options) for name, words in sides.items()}, options)


@contextmanager
def _folder_with_texts(count: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").mkdir()
        lines = (json.dumps({"text": text}) + "\n" for text in interfaces_calls.texts(count, 6))
        Path(folder, "data/train.jsonl").write_text("".join(lines))
        yield Path(folder)


def tune(command: str, is_large: bool, options: argparse.Namespace) -> Rows:
    """From nothing to a saved model, after one step or eight."""
    steps = 8 if is_large else 1
    script = ["-m", "trl.scripts.sft", "--model_name_or_path", options.model, "--dataset_name", "data"]
    script += ["--output_dir", "tuned", "--max_steps", steps, "--per_device_train_batch_size", 4]
    script += ["--bf16", options.dtype == "bf16", "--use_cpu", options.device == "cpu", "--save_strategy", "no"]
    own = ["train", "--model", options.model, "--data", "data/train.jsonl", "--output-dir", "own", "--max-steps", steps]
    own += ["--batch-size", 4, "--precision", options.dtype, "--trainset-rate", 0, "--gradient-checkpointing"]
    with _folder_with_texts(5000 if is_large else 20) as folder:
        ours = ["-m", "oslo", *(own if command == "train" else ["run", *script])]
        return _commands({"TRL's script": script, "oslo": ours}, folder, options)


def merge(is_large: bool, options: argparse.Namespace) -> Rows:
    config = peft.LoraConfig(r=128, target_modules="all-linear") if is_large else peft.LoraConfig()
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        peft.get_peft_model(model, config).save_pretrained(f"{folder}/adapter")
        sides = {"peft": ["-c", _MERGE, options.model], "oslo": ["-m", "oslo", "merge", "adapter", "own"]}
        return _commands(sides, Path(folder), options)


def preprocess(is_large: bool, options: argparse.Namespace) -> Rows:
    own = ["-m", "oslo", "preprocess", "data/train.jsonl", "--tokenizer", options.model, "--output", "tokens"]
    with _folder_with_texts(60_000 if is_large else 100) as folder:
        return _commands({"datasets.map": ["-c", _TOKENIZE, options.model], "oslo": own}, folder, options)


def _for_servers(options: argparse.Namespace, sides: list[str], new_tokens: int) -> argparse.Namespace:
    return argparse.Namespace(**vars(options), sides=sides, new_tokens=new_tokens)


def first_answer(is_large: bool, options: argparse.Namespace) -> Rows:
    def start_and_ask(side: str) -> None:
        own = _for_servers(options, [side], 100 if is_large else 1)
        with serve.started(own) as urls:
            serve.answer(urls[side], 0, own)

    return _in_turn({side: partial(start_and_ask, side) for side in ("transformers", "oslo")}, options)


def chat(is_large: bool, options: argparse.Namespace) -> Rows:
    """Streams for one client, or for six at once."""
    options = _for_servers(options, ["transformers", "transformers-batching", "oslo"], 24)
    with serve.started(options) as urls:
        for url in urls.values():
            serve.answer(url, 0, options)
        clients = 6 if is_large else 1
        return _in_turn({side: partial(serve.rate, url, clients, options) for side, url in urls.items()}, options)


CASES = {
    "server, chat": chat,
    "command, serve": first_answer,
    "command, run": partial(tune, "run"),
    "command, train": partial(tune, "train"),
    "command, merge": merge,
    "command, preprocess": preprocess,
}
