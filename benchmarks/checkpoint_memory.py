"""Each rank's peak memory while a checkpoint is loaded and saved, split and merged.

The peak is counted above the bare process, and compared with the rank's own share plus the largest whole tensor. A
figure is the highest of any rank, and every row starts in new processes. On a GPU, host and device memory are added up.
"""

import argparse
import gc
import os
import tempfile
from functools import partial
from pathlib import Path

import harness
import machine
import torch
import transformers
import workload

import oslo
from oslo.distributed.shard import local_shards
from oslo.parallel.data.choice import engine_of

# 1.1B parameters: 2.2 GB in bf16.
LLAMA = workload.LLAMA | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
LLAMA |= {"num_attention_heads": 32}
ROWS = {  # what each row loads, and then whether it merges when it saves
    "load merged": ("source", None),
    "save split": ("source", False),
    "load split": ("split", None),
    "save merged": ("split", True),
}


def prepare(row: str, folders: dict[str, str], options: argparse.Namespace, device: torch.device) -> harness.Run:
    source, merges = ROWS[row]
    devices = {device, torch.device("cpu")}
    layout = {"tensor_parallel_size": options.tp, "pipeline_parallel_size": options.pp, "fsdp": options.fsdp > 1}
    with torch.device("meta"):  # the bare process has imported the model's code
        oslo.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folders[source]))
    load = partial(oslo.AutoModelForCausalLM.from_pretrained_with_parallel, dtype=harness.DTYPES[options.dtype])

    def run() -> dict[str, float]:
        gc.collect()
        bare = sum(map(machine.memory, devices))
        for each in devices:
            machine.reset_peak(each)
        seconds, model = harness.timed(lambda: load(folders[source], **layout), device)
        if merges is not None:
            for each in devices:
                machine.reset_peak(each)
            save = partial(model.save_pretrained_with_parallel, folders["merged" if merges else "split"], merges)
            seconds, _ = harness.timed(save, device)
        peak = sum(map(machine.peak_memory, devices)) - bare
        share = sum(engine_of(model).stored_value(parameter).nbytes for parameter in model.parameters())
        sizes = (torch.Size(shard.shape).numel() * p.itemsize for p, shard in local_shards(model).items())
        largest = max(sizes)
        figures = {"share MB": share, "largest tensor MB": largest, "peak MB": peak}
        return {name: size / 1e6 for name, size in figures.items()} | {
            "seconds": seconds,
            "peak / (share + largest)": peak / (share + largest),
        }

    return run


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(warm_up=0, rounds=1)
    parser.add_argument("--model", help="hub name or folder; None is a random Llama of 1.1B parameters")
    parser.add_argument("--tp", type=int, default=2, help="tensor ranks")
    parser.add_argument("--pp", type=int, default=2, help="stages")
    parser.add_argument("--fsdp", type=int, default=1, help="replicas that shard the weights")
    options, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as root:
        folders = {name: os.path.join(root, name) for name in ("source", "split", "merged")}
        if options.model:
            folders["source"] = options.model
        else:
            config, dtype = transformers.LlamaConfig(**LLAMA), harness.DTYPES[options.dtype]
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folders["source"])
        for row in ROWS:
            side = harness.Side(row, partial(prepare, row, folders, options), options.tp * options.pp * options.fsdp)
            rows |= harness.compare([side], options)
        options.checkpoint_gb = round(sum(path.stat().st_size for path in Path(folders["merged"]).iterdir()) / 1e9, 2)
    sizes = dict.fromkeys(("share MB", "largest tensor MB", "peak MB"), "{:.0f}")
    harness.report(__file__, options, rows, {"seconds": "{:.1f}", **sizes, "peak / (share + largest)": "{:.2f}"})


if __name__ == "__main__":
    main()
