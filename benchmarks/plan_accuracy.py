"""What `oslo plan` predicts, against real runs of the Trainer: parameter bytes, traffic, and the peak of tensor memory.

On the CPU the peak is the resident size, with every large tensor mapped by itself, so that freeing one returns it.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import harness
import machine
import torch
import transformers
import workload

from oslo.kernels import buffers
from oslo.parallel.data.choice import engine_of
from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.ledger import Ledger
from oslo.planning.search import stages_of
from oslo.planning.stage import bucket_for
from oslo.training import TrainConfig, Trainer
from oslo.workers.pool import CONTEXT, Pool

CASES = {  # the mode, the layout, and the micro-batches of a replica
    "one rank": ("full", Choice(1, 1, 1, None, 2), 1),
    "2x1x1": ("full", Choice(2, 1, 1, None, 2), 2),
    "1x2x1": ("full", Choice(1, 2, 1, None, 1), 4),
    "2x2x1, checkpointing": ("full", Choice(2, 2, 1, None, 2, True), 2),
    "2x1x2, DDP": ("full", Choice(2, 1, 2, None, 2), 2),
    "1x1x2, DDP, one micro-batch": ("full", Choice(1, 1, 2, None, 2), 1),
    "1x2x2, ZeRO 1": ("full", Choice(1, 2, 2, 1, 1), 2),
    "1x1x2, ZeRO 2": ("full", Choice(1, 1, 2, 2, 1), 2),
    "1x1x2, ZeRO 3": ("full", Choice(1, 1, 2, 3, 1), 2),
    "1x1x2, FSDP2": ("full", Choice(1, 1, 2, None, 1, fsdp=True), 2),
    "1x2x2, FSDP2": ("full", Choice(1, 2, 2, None, 1, fsdp=True), 2),
    "2x1x2, FSDP2, LoRA": ("lora", Choice(2, 1, 2, None, 2, fsdp=True), 1),
    "2x2x1, LoRA": ("lora", Choice(2, 2, 1, None, 2), 2),
    "2x1x1, LoRA, checkpointing": ("lora", Choice(2, 1, 1, None, 4, True), 1),
    "2x1x1, sequence_parallel": ("full", Choice(2, 1, 1, None, 4, sequence=True), 1),
    "1x2x1, interleaved": ("full", Choice(1, 2, 1, None, 1, schedule="interleaved"), 4),
    "1x2x1, zero_bubble": ("full", Choice(1, 2, 1, None, 1, schedule="zero_bubble"), 4),
    "2 context ranks": ("full", Choice(1, 1, 1, None, 4, context=2), 1),
    "2 context ranks, FSDP2, tiles": ("full", Choice(1, 1, 1, None, 4, fsdp=True, context=2, tile_size=128), 1),
    "2 expert ranks": ("full", Choice(1, 1, 2, None, 2, expert=2), 1),
    "2 expert ranks of 4, FSDP2": ("full", Choice(1, 1, 4, None, 2, fsdp=True, expert=2), 1),
    "2x1x2, LOMO": ("lomo", Choice(2, 1, 2, None, 2), 1),
}
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 16,
}
SMALL = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6, "num_attention_heads": 8}


def predicted(job: Workload, choice: Choice) -> tuple[dict[str, Any], list[float]]:
    with search.Planner.of(search.outline(job.model, job.precision, job.quantization), job.mode) as planner:
        stages = stages_of(planner.profiler, job, choice)
        figures = [(stage.parameter_bytes, stage.traffic().total, stage.memory().total) for stage in stages]
        return choice.settings(job, bucket_for(planner.profiler)), list(map(max, zip(*figures, strict=True)))


def trained(settings: dict[str, Any], folder: str) -> tuple[int, Trainer]:
    # DDP makes its buckets anew in the second step, and they are resident only once that has filled them.
    config = TrainConfig(**settings, output_dir=folder, max_steps=3, trainset_rate=0, report_to=[])
    model = config.build_model()
    held = sum(engine_of(model).stored_value(parameter).nbytes for parameter in model.parameters())
    rows = torch.randint(model.config.vocab_size, (64, config.max_seq_len), generator=torch.Generator().manual_seed(0))
    trainer = Trainer(model, config, [{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    return held, trainer


def measured(settings: dict[str, Any], folder: str) -> tuple[float, float, float]:
    buffers._IS_USABLE = False  # as on a GPU, where the kernels have no pool of their own
    tiny_model = f"{folder}/tiny-experts" if "ep" in settings else f"{folder}/tiny"
    _, tiny = trained(settings | {"model": tiny_model}, folder)  # so that no library loads later
    before = machine.memory(device := tiny.model.device)
    machine.reset_peak(device)
    held, trainer = trained(settings, folder)
    peak = machine.peak_memory(device) - before
    trainer.total_steps += 1
    with Ledger() as ledger:
        trainer.train()
    return held, ledger.sent, peak


def compare(name: str, model: str, folder: str, options: argparse.Namespace) -> dict[str, float]:
    mode, choice, count = CASES[name]
    if options.dtype == "bf16" and mode == "full" and not choice.fsdp and choice.expert == 1:
        choice = replace(choice, zero=choice.zero or 1)
    if choice.expert > 1 and not options.model:
        model = f"{folder}/small-experts"
    ranks, rows = choice.tensor * choice.pipeline * choice.sharers, choice.micro_batch * count * choice.data
    job = Workload(model, ranks, 0, options.length, mode, rows, options.dtype)
    if mode == "lora":
        job = replace(job, quantization=options.quantization)
    with ProcessPoolExecutor(1, CONTEXT) as process:
        settings, expected = process.submit(predicted, job, choice).result()
    with Pool(ranks) as pool:
        found = list(map(max, zip(*pool.run(measured, settings, folder), strict=True)))
    row = {}
    for what, guess, fact in zip(("parameters", "sent", "peak"), expected, found, strict=True):
        row |= {f"{what} MB": fact / 1e6, f"{what}, predicted": guess / fact if fact else float(guess == fact)}
    return row


def map_large_tensors(options: argparse.Namespace) -> None:
    """In the processes that start from now on."""
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "65536", "TQDM_DISABLE": "1"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}


def main() -> None:
    parser = workload.parser(__doc__, None, length=256)
    parser.add_argument(
        "--cases", nargs="+", default=list(CASES), choices=CASES, metavar="CASE", help=f"of {list(CASES)}"
    )
    parser.add_argument("--tied", action="store_true", help="the random model's embedding is its head")
    parser.add_argument("--quantization", help="of the frozen weights in the cases with LoRA, such as nf4")
    parser.set_defaults(dtype="fp32")
    options = parser.parse_args()
    map_large_tensors(options)
    CONTEXT.set_forkserver_preload(["deepspeed", "peft", "oslo.training.trainer", "oslo.planning.search"])
    with tempfile.TemporaryDirectory() as folder:
        small = SMALL | {"num_key_value_heads": 4, "vocab_size": 16000, "tie_word_embeddings": options.tied}
        for name, sizes in {"tiny": TINY, "small": small}.items():
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(f"{folder}/{name}")
            mixture = transformers.MixtralConfig(**sizes | {"intermediate_size": sizes["hidden_size"]})
            transformers.MixtralForCausalLM(mixture).save_pretrained(f"{folder}/{name}-experts")
        rows = {name: compare(name, options.model or f"{folder}/small", folder, options) for name in options.cases}
    formats = {key: "{:.1f}" if key.endswith("MB") else "{:.4f}x" for key in next(iter(rows.values()))}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
