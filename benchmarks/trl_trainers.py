"""oslo.trl's SFTTrainer and DPOTrainer on a fused model against stock TRL's: a whole step, and its peak memory.

Both sides have TRL's defaults, activation checkpointing and the fused AdamW included. SFT learns every token of rows of
one length. DPO takes the same number of tokens as pairs, of which half is the prompt, and has a reference model.
"""

import argparse
import os
import tempfile
from functools import partial
from typing import Any

import datasets
import harness
import torch
import trainer_steps
import transformers
import trl
import workload

import oslo
import oslo.trl

_STEPS = 1000  # more than any run takes


def dataset(method: str, tokenizer: Any, options: argparse.Namespace) -> datasets.Dataset:
    generator = torch.Generator().manual_seed(0)
    if method == "SFT":
        rows = torch.randint(len(tokenizer), (8 * options.batch_size, options.length), generator=generator)
        return datasets.Dataset.from_dict({"input_ids": rows.tolist()})

    words = [word for word in (" the", " of", " and", " to", " in", " is") if len(tokenizer.tokenize(word)) == 1]

    def text(tokens: int) -> str:
        return "".join(words[index] for index in torch.randint(len(words), (tokens,), generator=generator))

    half = options.length // 2  # TRL ends each answer with one more token
    pairs = [{"prompt": text(half), "chosen": text(half - 1), "rejected": text(half - 1)} for _ in range(8)]
    return datasets.Dataset.from_list(pairs * options.batch_size)


def trainer_for(side: str, method: str, folder: str, options: argparse.Namespace, device: torch.device) -> Any:
    library = trl if side == "trl" else oslo.trl
    model = workload.load(transformers if side == "trl" else oslo, options.model, options, device)
    config = getattr(library, f"{method}Config")(
        folder,
        per_device_train_batch_size=options.batch_size if method == "SFT" else max(options.batch_size // 2, 1),
        max_length=options.length,
        max_steps=_STEPS,
        activation_checkpointing=not options.no_checkpointing,
        bf16=options.dtype == "bf16",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    return getattr(library, f"{method}Trainer")(
        model if side == "trl" else model.fuse(),
        args=config,
        train_dataset=dataset(method, tokenizer, options),
        processing_class=tokenizer,
    )


def prepare(side: str, method: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    make_trainer = partial(trainer_for, side, method, f"{folder}/{side}", options, device)
    return trainer_steps.one_at_a_time(make_trainer, device, {"loss": "loss"})


def main() -> None:
    parser = workload.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", length=256)
    parser.add_argument("--methods", nargs="+", default=["SFT", "DPO"], choices=["SFT", "DPO"])
    parser.add_argument("--no-checkpointing", action="store_true", help="keep the activations, on both sides")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for method in options.methods:
            sides = [
                harness.Side(f"{method}, {side}", partial(prepare, side, method, folder, options))
                for side in ("trl", "oslo")
            ]
            rows |= harness.compare(sides, options)
    formats = {"seconds": "{:.3f}", "speed": "{:.2f}x", "peak MB": "{:.0f}", "loss": "{:.4f}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
