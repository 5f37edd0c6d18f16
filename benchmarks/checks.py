"""What oslo's checks add to a training step, against another checkout of oslo.

They cost time for each weight and each call, whatever the sizes, and far less than a step's noise. So the two checkouts
are compared on a narrow model with as many weights as the wide one, whose step is timed beside them.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import harness
import torch

HERE = Path(__file__).parents[1]
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "stages": {"pipeline_parallel_size": 2},
    "fsdp": {"fsdp": True},
    "ddp": {},
    "zero2": {},
}


def training(
    checkout: Path, layout: str, is_narrow: bool, options: argparse.Namespace, device: torch.device
) -> harness.Run:
    sys.path.insert(0, str(checkout))
    if layout == "zero2":
        import deepspeed
    import oslo

    assert Path(oslo.__file__).is_relative_to(checkout), "Leave --fork out."
    width, vocabulary, length = (16, 64, 4) if is_narrow else (options.hidden_size, 49152, options.length)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8, "vocab_size": vocabulary}
    config = oslo.LlamaConfig(**sizes, num_hidden_layers=options.blocks, tie_word_embeddings=True, use_cache=False)
    model = wrapped = oslo.LlamaForCausalLM.from_config_with_parallel(config, seed=0, **LAYOUTS[layout]).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if layout == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=model.mpu.get_data_parallel_group())
    if layout == "zero2":
        zero = {"stage": 2, "reduce_bucket_size": 10_000_000}
        settings = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
        wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, mpu=model.mpu, config=settings)
    tokens = torch.randint(vocabulary, (2, length))

    def step() -> dict[str, float]:
        started = time.process_time()
        oslo.forward_backward(wrapped, input_ids=tokens, labels=tokens)
        if layout == "zero2":
            wrapped.step()
        else:
            model.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        return {"cpu": time.process_time() - started}

    return step


def measure(layout: str, options: argparse.Namespace) -> dict[str, float]:
    def side(name: str, checkout: Path, is_narrow: bool) -> harness.Side:
        return harness.Side(name, partial(training, checkout.resolve(), layout, is_narrow, options), ranks=2)

    many_rounds = argparse.Namespace(**vars(options) | {"rounds": 20 * options.rounds})
    narrow = harness.compare([side("this", HERE, True), side("other", Path(options.other), True)], many_rounds)
    added = narrow["this"]["seconds"] * (1 - 1 / narrow["other"]["speed"])
    step = harness.compare([side("wide", HERE, False)], options)["wide"]["seconds"]
    added_cpu = narrow["this"]["cpu"] - narrow["other"]["cpu"]  # which other work on the machine disturbs less
    return {"step, s": step, "added, ms": 1000 * added, "of CPU, ms": 1000 * added_cpu, "added, %": 100 * added / step}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("other", help="the root of the other checkout")
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS, help="each on two ranks")
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--hidden-size", type=int, default=512, help="of the wide model")
    parser.add_argument("--length", type=int, default=128, help="of each of a replica's two rows")
    parser.set_defaults(dtype="fp32")
    options = parser.parse_args()
    rows = {layout: measure(layout, options) for layout in options.layouts}
    formats = {"step, s": "{:.2f}", "added, ms": "{:+.1f}", "of CPU, ms": "{:+.1f}", "added, %": "{:+.2f}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
