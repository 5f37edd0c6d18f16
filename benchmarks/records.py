"""Preparing chats for fine-tuning: TRL's SFTTrainer against oslo. Then training on them, padded and packed.

Each side starts from the JSON Lines file with an empty cache, and ends with the ids and the labels of the assistant's
turns. All have the same cores. The chats have one to four exchanges, of sentences from Python's language reference.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import harness
import machine
import torch
import transformers
import workload

import oslo
from oslo.training import DatasetForTraining, ParallelDataLoader
from oslo.training.data.loader import tokens_in
from oslo.training.data.packing import PackedRecords
from oslo.training.data.token_cache import RecordFiles


def write_chats(path: Path, count: int) -> None:
    sentences, draw = " ".join(" ".join(topics.values()).split()).split(". "), random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": ". ".join(draw.choices(sentences, k=draw.randint(1, most)))}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            exchanges = [(message("user", 2), message("assistant", 4)) for _ in range(draw.randint(1, 4))]
            file.write(json.dumps({"messages": [*itertools.chain.from_iterable(exchanges)]}) + "\n")


def tokenizer_for(options: argparse.Namespace) -> Any:
    os.environ.update(RAYON_NUM_THREADS=str(options.threads), TOKENIZERS_PARALLELISM="true")
    return transformers.AutoTokenizer.from_pretrained(options.tokenizer)


def inputs(path: Path) -> Iterator[Path]:
    """A side warms up on a few chats, and is then timed on them all."""
    return itertools.chain([path.with_name("few.jsonl")], itertools.repeat(path))


def with_trl(processes: int | None, path: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    import datasets
    import pyarrow.compute
    import trl

    datasets.disable_progress_bars()
    tokenizer = tokenizer_for(options)
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes is None).lower()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    settings = {"assistant_only_loss": True, "max_length": options.length, "dataset_num_proc": processes}
    paths, counts = inputs(path), {}

    def run() -> dict[str, float]:
        file = next(paths)
        machine.reset_peak(device)
        with tempfile.TemporaryDirectory(dir=path.parent) as cache:
            rows = datasets.Dataset.from_json(str(file), cache_dir=cache)
            arguments = trl.SFTConfig(cache, use_cpu=True, bf16=False, report_to=[], **settings)
            model = transformers.LlamaForCausalLM(config)
            prepared = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train_dataset
            peak = machine.peak_memory(device)
            if file not in counts:  # once, since counting is no part of the preparation
                tables = prepared.select_columns("input_ids").with_format("arrow").iter(10_000)
                counts[file] = sum(pyarrow.compute.list_value_length(table[0]).to_numpy().sum() for table in tables)
        return {"tokens": int(counts[file]), "peak MB": peak / 1e6}

    return run


def with_oslo(is_cached: bool, path: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    tokenizer, paths = tokenizer_for(options), inputs(path)

    def prepared(file: Path, cache: str | Path) -> DatasetForTraining:
        os.environ["OSLO_CACHE"] = str(cache)
        return DatasetForTraining(RecordFiles([str(file)]), tokenizer, options.length)

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        with tempfile.TemporaryDirectory(dir=path.parent) as empty:
            dataset = prepared(next(paths), path.with_name("cache") if is_cached else empty)
            return {"tokens": int(dataset.lengths.sum()), "peak MB": machine.peak_memory(device) / 1e6}

    if is_cached:
        prepared(path, path.with_name("cache"))
    return run


def training(is_packed: bool, path: Path, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """Each run takes the next steps of a shuffled epoch, on the fused model."""
    os.environ["OSLO_CACHE"] = str(path.with_name("cache"))
    dataset: Any = DatasetForTraining(RecordFiles([str(path)]), tokenizer_for(options), options.length)
    figures = {}
    if is_packed:
        dataset = PackedRecords(dataset, options.length, seed=0)
        figures["rows filled"] = dataset.fill
    rows = options.batch_size if is_packed else options.padded_batch_size
    loader = ParallelDataLoader(dataset, rows, shuffle=True)
    model = workload.load(oslo, name, options, device).fuse().train()
    optimizer, steps = workload.adamw(model.parameters()), itertools.cycle(range(len(loader)))

    def run() -> dict[str, float]:
        useful = computed = 0
        for step in itertools.islice(steps, options.steps):
            ((batch, _),) = loader.step(0, step)
            useful += tokens_in(batch)
            computed += batch["input_ids"].numel()
            model(**{key: value.to(device) for key, value in batch.items()}, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"tokens": useful, "not padding": useful / computed, **figures}

    return run


def compare_preparation(path: Path, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    peers = {"trl-processes": partial(with_trl, options.threads), "trl": partial(with_trl, None)}
    sides = {name: peers[name] for name in options.peers}
    sides |= {"oslo": partial(with_oslo, False), "oslo, second run": partial(with_oslo, True)}
    rows = harness.compare([harness.Side(name, partial(side, path, options)) for name, side in sides.items()], options)
    tenth = path.with_name("tenth.jsonl")
    write_chats(tenth, options.chats // 10)
    rows |= harness.compare([harness.Side("oslo, a tenth", partial(with_oslo, False, tenth, options))], options)
    del rows["oslo, a tenth"]["speed"]
    return rows


def compare_training(path: Path, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            sizes = workload.LLAMA | {"vocab_size": len(tokenizer_for(options))}
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder)
        sides = [
            harness.Side(name, partial(training, name == "packed", path, options.model or folder, options))
            for name in ("padded", "packed")
        ]
        rows = harness.compare(sides, options)
    for row in rows.values():  # the sides' steps hold different numbers of tokens, so their times do not compare
        row["speed"] = row["tokens"] / row["seconds"] / (rows["padded"]["tokens"] / rows["padded"]["seconds"])
    return rows


def main() -> None:
    parser = workload.parser(__doc__, None, batch_size=2, length=1024)
    parser.set_defaults(warm_up=1, rounds=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a template TRL knows")
    parser.add_argument("--chats", type=int, default=200_000, help="in the file")
    parser.add_argument("--peers", nargs="*", default=["trl-processes"], choices=["trl-processes", "trl"])
    parser.add_argument("--padded-batch-size", type=int, default=5, help="chats; about as many tokens as when packed")
    parser.add_argument("--steps", type=int, default=4, help="of training, in each timed run")
    parser.add_argument("--parts", nargs="+", default=["preparation", "training"], choices=["preparation", "training"])
    options = parser.parse_args()
    if options.warm_up < 1:
        parser.error("--warm-up must be at least 1: the first run is on a few chats.")
    os.environ["TQDM_DISABLE"] = "1"
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        write_chats(path, options.chats)
        write_chats(path.with_name("few.jsonl"), 20)
        if "preparation" in options.parts:
            rows |= compare_preparation(path, argparse.Namespace(**vars(options) | {"device": "cpu"}))
        if "training" in options.parts:
            rows |= compare_training(path, options)
    for row in rows.values():
        row["tokens/s"] = row["tokens"] / row["seconds"]
    formats = {"seconds": "{:.2f}", "speed": "{:.2f}x", "tokens": "{:,.0f}", "tokens/s": "{:,.0f}", "peak MB": "{:.0f}"}
    harness.report(__file__, options, rows, formats | {"not padding": "{:.1%}", "rows filled": "{:.1%}"})


if __name__ == "__main__":
    main()
