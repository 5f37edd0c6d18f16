"""Tokenizing a JSON Lines file: `datasets.map` against oslo. Then oslo on ten times the input, and building an index.

The peers start from a dataset that is already loaded, and append no end tokens, though those are counted. oslo starts
from the file. The text is sentences from Python's language reference, in a random order.
"""

import argparse
import json
import os
import random
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import harness
import machine
import numpy as np
import torch
import transformers

import oslo
from oslo.data.token_file import TokenWriter


def write_corpus(path: Path, size: float) -> None:
    sentences, draw = " ".join(" ".join(topics.values()).split()).split(". "), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            file.write(json.dumps({"text": ". ".join(draw.choices(sentences, k=draw.randint(1, 20)))}) + "\n")


def tokenizer_for(options: argparse.Namespace) -> transformers.PreTrainedTokenizerBase:
    os.environ.update(RAYON_NUM_THREADS=str(options.threads), TOKENIZERS_PARALLELISM="true")
    transformers.logging.set_verbosity_error()
    return transformers.AutoTokenizer.from_pretrained(options.tokenizer)


def with_map(is_forked: bool, path: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    import datasets

    datasets.disable_progress_bars()
    tokenizer, rows = tokenizer_for(options), datasets.Dataset.from_json(str(path), cache_dir=str(path.parent))
    os.environ["TOKENIZERS_PARALLELISM"] = str(not is_forked).lower()
    settings = {"input_columns": "text", "remove_columns": "text", "fn_kwargs": {"return_attention_mask": False}}
    settings |= {"num_proc": options.threads if is_forked else None, "load_from_cache_file": False}

    def run() -> dict[str, float]:
        done = rows.map(tokenizer, batched=True, **settings)
        return {"tokens": len(done) + sum(len(chunk.values) for chunk in done.data["input_ids"].chunks)}

    return run


def with_oslo(path: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    preprocessor = oslo.DatasetPreprocessor(tokenizer_for(options))

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        summary = preprocessor.preprocess(preprocessor.open_jsonl(path), path.with_suffix(""), log_interval=0)
        return {"tokens": summary.tokens, "peak MB": machine.peak_memory(device) / 1e6}

    return run


def indexing(prefix: Path, documents: int) -> dict[str, float]:
    lengths = np.random.RandomState(0).randint(1, 20, documents)
    with TokenWriter(prefix, 2) as writer:
        writer.add(np.ones(lengths.sum(), np.uint16), lengths)
    dataset, cpu = oslo.DatasetForCausalLM, torch.device("cpu")
    return {"seconds": harness.timed(lambda: dataset(prefix, 2048, seed=0), cpu)[0], "tokens": int(lengths.sum())}


PEERS = {"map-processes": partial(with_map, True), "map-threads": partial(with_map, False)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(device="cpu", warm_up=1)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="hub name or folder")
    parser.add_argument("--megabytes", type=float, default=30, help="of text")
    parser.add_argument("--documents", type=int, default=10_000_000, help="in the index")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS, help="speed is against the first")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        write_corpus(small, options.megabytes * 1e6)
        write_corpus(large, options.megabytes * 1e7)
        sides = {name: PEERS[name] for name in options.peers} | {"oslo": with_oslo}
        rows = harness.compare(
            [harness.Side(name, partial(side, small, options)) for name, side in sides.items()], options
        )
        for row in rows.values():
            row["MB/s"] = options.megabytes / row["seconds"]
        once = argparse.Namespace(**vars(options) | {"warm_up": 0, "rounds": 1})
        rows |= harness.compare([harness.Side("oslo, 10x the input", partial(with_oslo, large, options))], once)
        del rows["oslo, 10x the input"]["speed"]
        rows["index, checked and shuffled"] = indexing(Path(folder, "many"), options.documents)
    formats = {"seconds": "{:.2f}", "speed": "{:.2f}x", "MB/s": "{:.1f}", "tokens": "{:.0f}", "peak MB": "{:.0f}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
