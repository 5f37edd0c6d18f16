"""Simulated on shapes alone: the longest row that a Llama of 8B trains on, and DeepSeek-V3's shape on 1,024 ranks.

`oslo plan` chooses each layout, for devices of 80 GB. One rank then runs a whole step at that layout with no engine.
"""

import argparse
import tempfile
from dataclasses import replace

import harness
import transformers
from rehearsal import rehearse

from oslo.planning import search
from oslo.planning.job import Workload
from oslo.planning.search import Estimate

_MEMORY = 80 * 10**9
_STEP = 2**14  # tokens for each device, to within which the longest row is found
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def longest(job: Workload) -> tuple[Workload, Estimate]:
    """Bisects the length, which is taken to fit at one step and not at 128."""
    fits, too_long = 1, 128
    with search.Planner.of(search.outline(job.model, job.precision), job.mode) as planner:
        while too_long - fits > 1:
            steps = (fits + too_long) // 2
            if planner.fits(replace(job, seq_len=steps * _STEP * job.gpus)):
                fits = steps
            else:
                too_long = steps
        job = replace(job, seq_len=fits * _STEP * job.gpus)
        return job, planner.plan(job)[0]


def fastest_with_expert_ranks(job: Workload) -> tuple[Workload, Estimate]:
    with search.Planner.of(search.outline(job.model, job.precision), job.mode) as planner:
        return job, next(one for one in planner.plan(job, is_exhaustive=True) if one.choice.expert > 1)


def figures(job: Workload, planned: Estimate) -> dict[str, float]:
    choice = planned.choice
    print(choice.command(job, 0).replace(job.model, "MODEL"))
    layout = replace(choice.layout, micro_batch_size=choice.micro_batch, fsdp=False, fsdp_cpu_offload=False)
    rows = job.rows // choice.data if choice.pipeline > 1 else choice.micro_batch
    rank = job.gpus // choice.pipeline * (choice.pipeline > 1)  # the second stage has experts, and much waits on it
    model = search.outline(job.model, job.precision)
    step = rehearse(model, layout, rank, job.gpus, rows, job.seq_len, choice.checkpointing)
    return {
        "tokens in a row": job.seq_len,
        "planned GB": planned.memory.total / 1e9,
        "on the host GB": planned.host_bytes / 1e9,
        "whole step GB": step.peak / 1e9,
        "unsharded weights GB": step.parameter_bytes / 1e9,
    }


def cases(options: argparse.Namespace, folder: str) -> dict[str, dict[str, float]]:
    rows = {}
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(folder)
    for devices in options.llama_devices:
        rows[f"Llama 8B on {devices}"] = figures(*longest(Workload(folder, devices, _MEMORY, 0, batch_size=1)))
    transformers.DeepseekV3Config().save_pretrained(folder)
    for devices in options.deepseek_devices:
        job = Workload(folder, devices, _MEMORY, 4096, batch_size=2 * devices)
        rows[f"DeepSeek-V3 on {devices}"] = figures(*fastest_with_expert_ranks(job))
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--llama-devices", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--deepseek-devices", type=int, nargs="*", default=[1024])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = cases(options, folder)
    formats = {key: "{:.1f}" if key.endswith("GB") else "{:,}" for key in next(iter(rows.values()))}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
