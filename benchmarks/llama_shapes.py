"""A training step or greedy decoding on a random Llama of a published shape. Nothing is downloaded.

It measures one side, since a GPU holds only one copy of the larger shape. Every side has the same weights and tokens.
A step is forward, backward and fused AdamW, all in one dtype, on a batch that starts on the host.
"""

import argparse
import re
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import harness
import liger_on_cpu
import machine
import random_llama
import torch
import transformers
import workload

import oslo
from oslo.kernels import native
from oslo.training.reporting.flops import nominal_rate

# Rows and tokens in a row. With 2048 tokens, eager transformers should just fit 8B and its optimizer into 80 GB.
BATCHES = {"train": {"1b": (4, 2048), "8b": (1, 2048)}, "decode": {"1b": (8, 128), "8b": (8, 128)}}
SIDES = ("eager", "compile", "liger", "liger+compile", "oslo", "oslo+compile", "oslo+batch")

Step = Callable[[], torch.Tensor]


def build(options: argparse.Namespace, device: torch.device) -> Any:
    config = random_llama.config_of("small" if options.small else options.shape)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype])
    if "liger" in options.side:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        if device.type == "cpu":
            liger_on_cpu.prepare()
        apply_liger_kernel_to_llama(model=model)
    return oslo.parallelize(model).fuse() if "oslo" in options.side else model


def training(model: Any, ids: torch.Tensor, options: argparse.Namespace) -> Step:
    optimizer = workload.adamw(model.train().parameters())
    call = torch.compile(model, backend=options.backend) if "compile" in options.side else model
    inputs = {"input_ids": ids, "labels": ids}
    if options.documents > 1:
        positions = torch.cat([torch.arange(len(part)) for part in ids[0].tensor_split(options.documents)])
        inputs["position_ids"] = positions.repeat(len(ids), 1)

    def step() -> torch.Tensor:
        batch = inputs  # oslo moves its own
        if "oslo" not in options.side:
            batch = {name: value.to(options.device, non_blocking=True) for name, value in inputs.items()}
        loss = call(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def decoding(model: Any, ids: torch.Tensor, options: argparse.Namespace) -> Step:
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": options.new_tokens}
    if "compile" in options.side:
        mode = "reduce-overhead" if options.backend == "inductor" else None  # which is CUDA graphs
        compiling = transformers.CompileConfig(backend=options.backend, mode=mode)
        compiling._compile_all_devices = True
        settings |= {"cache_implementation": "static", "compile_config": compiling}
    prompt = ids.to(options.device)
    model.eval()
    if "batch" in options.side:  # each call captures its graphs anew, and that counts
        config = transformers.GenerationConfig(**settings | {"eos_token_id": -1})

        def batched() -> torch.Tensor:
            answers = model.generate_batch(ids.tolist(), config)
            return torch.tensor([one.prompt_ids + one.generated_tokens for one in answers.values()])

        return batched
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)


def peak_rate(options: argparse.Namespace, device: torch.device) -> tuple[float, str]:
    """The FLOP/s of which MFU is a share, and where that figure is from."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and options.dtype != "fp32" else ""
    if rate := nominal_rate(name):
        return rate, "nominal"
    return machine.matrix_rate(device, harness.DTYPES[options.dtype]), "measured"


def measure(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    rate, origin = peak_rate(options, device) if options.task == "train" else (0, "")
    model = build(options, device)
    ids = workload.tokens(model, options, torch.device("cpu"))
    step = (training if options.task == "train" else decoding)(model, ids, options)
    with warnings.catch_warnings(record=True) as warned:
        warm_up = [harness.timed(step, device) for _ in range(options.warm_up)]
    fallbacks = [str(one.message) for one in warned if re.search("Fused modules|CUDA graphs", str(one.message))]
    machine.reset_peak(device)
    rounds = [harness.timed(step, device) for _ in range(options.rounds)]
    if "oslo" in options.side and not native.launched:
        raise SystemExit(f"No native kernel ran: {native.describe(device)}.")

    seconds = statistics.median(seconds for seconds, _ in rounds)
    results = [result for _, result in warm_up + rounds]
    row = {"peak GB": machine.peak_memory(device) / 1e9, "warm-up seconds": sum(seconds for seconds, _ in warm_up)}
    batch = " ".join([*fallbacks, f"{options.batch_size} x {options.length} tokens"])
    if options.task == "decode":
        steps = results[-1].shape[1] - options.length
        weights = sum(parameter.nbytes for parameter in model.parameters())
        speeds = {"tokens/s": steps * options.batch_size / seconds, "weights GB/s": steps * weights / seconds / 1e9}
        return row | speeds | {"note": f"{batch} of prompt, and {steps} new in each row"}

    first, last = results[0].item(), results[-1].item()
    if not last < first:
        raise SystemExit(f"The loss went from {first} to {last} on one batch, so the model is not learning.")
    speeds = {"tokens/s": ids.numel() / seconds, "MFU": workload.matrix_flops(model, options) / seconds / rate}
    note = f"{batch}; MFU of a {origin} {rate / 1e12:.3g} TFLOP/s"
    return row | speeds | {"first loss": first, "last loss": last, "note": note}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("task", choices=BATCHES)
    parser.add_argument("shape", choices=random_llama.SHAPES)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--batch-size", type=int, help="rows; None suits a GPU of 80 GB")
    parser.add_argument("--length", type=int, help="tokens in a row, or in a prompt; None suits a GPU of 80 GB")
    parser.add_argument("--documents", type=int, default=1, help="packed into a row; MFU counts it as one")
    parser.add_argument("--new-tokens", type=int, default=128, help="to decode for each row")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--small", action="store_true", help="a toy model and batch, and no code generation")
    parser.set_defaults(warm_up=3)  # CUDA graphs are recorded in the second run
    options = parser.parse_args()
    if options.task == "train" and "batch" in options.side:
        parser.error(f"{options.side} is `generate_batch`, so it only decodes.")
    rows, length = (2, 8) if options.small else BATCHES[options.task][options.shape]
    options.batch_size = options.batch_size or rows
    options.length = options.length or length
    if options.small:
        options.backend = "aot_eager"
        options.new_tokens = 4
    torch.set_num_threads(options.threads)

    try:
        row = measure(options, torch.device(options.device))
    except torch.OutOfMemoryError:
        if "oslo" in options.side:
            raise
        row = {"note": "out of memory"}  # which is the peer's result, and no fault
    formats = {"tokens/s": "{:.0f}", "MFU": "{:.1%}", "weights GB/s": "{:.0f}", "peak GB": "{:.2f}"}
    formats |= {"first loss": "{:.4f}", "last loss": "{:.4f}", "warm-up seconds": "{:.0f}", "note": "{}"}
    harness.report(__file__, options, {options.side: row}, formats)


if __name__ == "__main__":
    main()
