"""The memory that a training step adds on a rank, by the number of context ranks and the length of the row.

On the CPU it is the rise of the resident size. Every large tensor is mapped by itself, so freeing one returns it.
"""

import argparse
import os

import harness
import hybrids
import machine
import torch
import transformers
import workload

import oslo
from oslo.kernels import buffers
from oslo.workers.pool import CONTEXT, Pool

NARROW = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 2000,
}
_WARM_UP_LENGTH = 64


def step_bytes(name: str, ranks: int, options: argparse.Namespace) -> list[float]:
    """For each length. The gradients count, and the weights do not."""
    buffers._IS_USABLE = False  # as on a GPU, where the kernels have no pool of their own
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        name, dtype=harness.DTYPES[options.dtype], context_parallel_size=ranks, mlp_tile_size=options.mlp_tile_size
    )
    model.fuse().train()
    if options.checkpointing:
        model.activation_checkpointing_enable()
    rises = []
    for length in (_WARM_UP_LENGTH, *options.lengths):
        ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        model.zero_grad()
        before = machine.memory(model.device)
        machine.reset_peak(model.device)
        oslo.forward_backward(model, input_ids=ids, labels=ids)
        rises.append(machine.peak_memory(model.device) - before)
    return rises[1:]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", help="hub name or folder; None is a random Llama of 5M parameters")
    parser.add_argument("--hybrid", choices=hybrids.FAMILIES, help="a random one of width 256, in place of that Llama")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4], help="shares are of the first")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 20480], help="growth is from the first")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--mlp-tile-size", type=int)
    parser.set_defaults(dtype="fp32")
    options = parser.parse_args()
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "65536"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    CONTEXT.set_forkserver_preload(["oslo.modeling.mixin"])

    found = {}
    config = hybrids.config_for(options.hybrid, 256) if options.hybrid else transformers.LlamaConfig(**NARROW)
    with workload.source(options, config) as name:
        for ranks in options.ranks:
            with Pool(ranks) as pool:
                found[ranks] = list(map(max, zip(*pool.run(step_bytes, name, ranks, options), strict=True)))
    rows = {
        f"{ranks} ranks, {length} tokens": {"MB": rise / 1e6, "share": rise / first, "growth": rise / rises[0]}
        for ranks, rises in found.items()
        for length, rise, first in zip(options.lengths, rises, found[options.ranks[0]], strict=True)
    }
    harness.report(__file__, options, rows, {"MB": "{:.0f}", "share": "{:.0%}", "growth": "{:.1f}x"})


if __name__ == "__main__":
    main()
