"""QLoRA: a rank's peak memory while it loads and quantizes, and a step against stock peft with bitsandbytes.

The peak is counted above the bare process, and compared with the rank's quantized share plus the largest whole tensor.
It is the highest of any rank. Both sides of the step run in one process, on the same NF4 weights and the same adapter.
"""

import argparse
import gc
import math
import tempfile
from functools import partial
from typing import Any

import harness
import machine
import peft
import torch
import transformers
import workload
from checkpoint_memory import LLAMA

import oslo
from oslo.parallel.data.choice import engine_of
from oslo.quantization.convert import dense_parameters
from oslo.quantization.formats import bitsandbytes

PARTS = ("load", "step")


def load(side: str, source: str, options: argparse.Namespace, device: torch.device, **layout: Any) -> Any:
    dtype = harness.DTYPES[options.dtype]
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=options.double,
    )
    arguments = {"quantization_config": nf4, "dtype": dtype}
    if side == "peft":
        return transformers.AutoModelForCausalLM.from_pretrained(source, device_map={"": device}, **arguments)
    return oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, **arguments, **layout)


def prepare_load(source: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    devices = {device, torch.device("cpu")}
    layout = {"tensor_parallel_size": options.tp, "pipeline_parallel_size": options.pp, "fsdp": options.fsdp > 1}
    bitsandbytes()  # the bare process has imported it, and the model's code
    with torch.device("meta"):
        oslo.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))

    def run() -> dict[str, float]:
        gc.collect()
        bare = sum(map(machine.memory, devices))
        for each in devices:
            machine.reset_peak(each)
        model = load("oslo", source, options, device, **layout)
        peak = sum(map(machine.peak_memory, devices)) - bare
        stored_value = engine_of(model).stored_value
        share = sum(stored_value(parameter).nbytes for parameter in model.parameters())
        most_values = max(math.prod(shard.shape) for _, shard, _ in dense_parameters(model, stored_value))
        largest = most_values * harness.DTYPES[options.dtype].itemsize
        sizes = {"share MB": share / 1e6, "largest tensor MB": largest / 1e6, "peak MB": peak / 1e6}
        return sizes | {"peak / (share + largest)": peak / (share + largest)}

    return run


def prepare_step(side: str, source: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    model = load(side, source, options, device)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, lora) if side == "peft" else oslo.get_peft_model(model.fuse(), lora)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / math.sqrt(parameter.shape[1]))
    step = workload.training(model, workload.tokens(model, options, device))
    held = machine.memory(device)

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        with torch.autocast(device.type, harness.DTYPES[options.dtype], enabled=options.autocast):
            figures = step()
        return figures | {"step MB": (machine.peak_memory(device) - held) / 1e6}

    return run


def main() -> None:
    parser = workload.parser(__doc__, None, batch_size=1, length=512)
    parser.set_defaults(warm_up=1, rounds=3)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--double", action="store_true", help="quantize the scales too")
    parser.add_argument("--autocast", action="store_true", help="the fp32 adapter multiplies in 16 bits, on both sides")
    parser.add_argument("--tp", type=int, default=2, help="tensor ranks that load")
    parser.add_argument("--pp", type=int, default=2, help="stages that load")
    parser.add_argument("--fsdp", type=int, default=1, help="replicas that shard the weights as they load")
    options, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        source = options.model or folder
        if not options.model:  # of 1.1B parameters
            config, dtype = transformers.LlamaConfig(**LLAMA), harness.DTYPES[options.dtype]
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
        if "load" in options.parts:
            side = harness.Side("load", partial(prepare_load, source, options), options.tp * options.pp * options.fsdp)
            rows |= harness.compare([side], argparse.Namespace(**vars(options) | {"warm_up": 0, "rounds": 1}))
            del rows["load"]["speed"]
        if "step" in options.parts:
            sides = [
                harness.Side(f"step, {one}", partial(prepare_step, one, source, options)) for one in ("peft", "oslo")
            ]
            rows |= harness.compare(sides, options)
    formats = {"seconds": "{:.2f}", "speed": "{:.2f}x", "loss": "{:.3f}"}
    formats |= dict.fromkeys(("step MB", "share MB", "largest tensor MB", "peak MB"), "{:.0f}")
    harness.report(__file__, options, rows, formats | {"peak / (share + largest)": "{:.2f}"})


if __name__ == "__main__":
    main()
