"""The peak of memory that `oslo plan` predicts for dpo, grpo and distill, against real runs of oslo.trl's trainers.

As in plan_accuracy.py, the peak on the CPU is the resident size, with every large tensor mapped by itself.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import datasets
import harness
import machine
import tokenizers
import torch
import transformers
from plan_accuracy import SMALL, TINY, map_large_tensors

import oslo.trl
from oslo.kernels import buffers
from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.stage import bucket_for
from oslo.workers.pool import CONTEXT, Pool

CASES = {  # the mode, the layout, and the micro-batches of a replica
    "dpo, one rank": ("dpo", Choice(1, 1, 1, None, 2), 2),
    "dpo, 1x2x1, checkpointing": ("dpo", Choice(1, 2, 1, None, 1, True), 4),
    "dpo, 1x1x2, DDP": ("dpo", Choice(1, 1, 2, None, 2), 2),
    "dpo, 1x1x2, FSDP2": ("dpo", Choice(1, 1, 2, None, 2, fsdp=True), 1),
    "dpo, 1x1x2, ZeRO 2": ("dpo", Choice(1, 1, 2, 2, 2), 2),
    "grpo, one rank": ("grpo", Choice(1, 1, 1, None, 2, True), 2),
    "grpo, 1x1x2, FSDP2": ("grpo", Choice(1, 1, 2, None, 2, True, fsdp=True), 1),
    "distill, 2x1x1": ("distill", Choice(2, 1, 1, None, 2), 2),
}
_TRAINERS = {"dpo": "DPO", "grpo": "GRPO", "distill": "Distillation"}


def predicted(job: Workload, choice: Choice) -> tuple[dict[str, Any], int]:
    teacher = None if job.teacher is None else search.outline(job.teacher, job.precision)
    with search.Planner.of(search.outline(job.model, job.precision), job.tuning, teacher=teacher) as planner:
        peak = max(stage.memory().total for stage in search.stages_of(planner.profiler, job, choice))
        return choice.settings(job, bucket_for(planner.profiler)), peak


def lengths(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(set(ids))) for ids in completion_ids]


def train(job: Workload, choice: Choice, settings: dict[str, Any], model: str, folder: str) -> None:
    options = {name: value for name, value in settings.items() if name not in ("model_name_or_path", "dtype")}
    name = _TRAINERS[job.mode]
    config = getattr(oslo.trl, f"{name}Config")(
        folder, **options, max_steps=3, use_cpu=not torch.cuda.is_available(), save_strategy="no"
    )
    record = {"prompt": "a " * (job.seq_len - job.completion_len)}
    if job.mode == "dpo":
        record = {"prompt": "a ", "chosen": "b " * (job.seq_len - 2), "rejected": "c " * (job.seq_len - 2)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate("_.abc")}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    others = {"grpo": {"reward_funcs": lengths}, "distill": {"teacher_model": f"{model}-teacher"}}.get(job.mode, {})
    trainer = getattr(oslo.trl, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list([record] * 3 * job.rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token="."),
        layout=choice.layout.arguments() | {"micro_batch_size": choice.micro_batch},
        **others,
    )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def measured(job: Workload, choice: Choice, settings: dict[str, Any], folder: str) -> float:
    buffers._IS_USABLE = False  # as on a GPU, where the kernels have no pool of their own
    datasets.disable_progress_bars()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train(job, choice, settings, f"{folder}/tiny", folder)  # so that no library loads later
    before = machine.memory(device)
    machine.reset_peak(device)
    train(job, choice, settings, job.model, folder)
    return machine.peak_memory(device) - before


def compare(name: str, folder: str, options: argparse.Namespace) -> dict[str, float]:
    mode, choice, count = CASES[name]
    ranks, rows = choice.tensor * choice.pipeline * choice.sharers, choice.micro_batch * count * choice.data
    of_mode: dict[str, Any] = {
        "dpo": {"batch_size": rows // 2},
        "grpo": {"batch_size": rows, "completion_len": options.length // 2, "num_generations": 2},
        "distill": {"batch_size": rows, "completion_len": options.length // 2, "teacher": f"{folder}/small-teacher"},
    }[mode]
    job = Workload(f"{folder}/small", ranks, 10**12, options.length, mode, precision=options.dtype, **of_mode)
    with ProcessPoolExecutor(1, CONTEXT) as process:
        settings, expected = process.submit(predicted, job, choice).result()
    with Pool(ranks) as pool:
        peak = max(pool.run(measured, job, choice, settings, folder))
    return {"peak MB": peak / 1e6, "peak, predicted": expected / peak}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument(
        "--cases", nargs="+", default=list(CASES), choices=CASES, metavar="CASE", help=f"of {list(CASES)}"
    )
    options = parser.parse_args()
    map_large_tensors(options)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    CONTEXT.set_forkserver_preload(["deepspeed", "oslo.trl", "oslo.planning.search"])
    small = SMALL | {"num_key_value_heads": 4, "vocab_size": 16000}
    sizes = {"tiny": TINY, "tiny-teacher": TINY, "small": small, "small-teacher": small | {"num_hidden_layers": 12}}
    with tempfile.TemporaryDirectory() as folder:
        for name, fields in sizes.items():
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields)).save_pretrained(f"{folder}/{name}")
        rows = {name: compare(name, folder, options) for name in options.cases}
    harness.report(__file__, options, rows, {"peak MB": "{:.1f}", "peak, predicted": "{:.2f}x"})


if __name__ == "__main__":
    main()
