"""Several families at one size, with random weights: a training step, a LoRA step or decoding, eager and fused.

Both sides of a family run in turn in this process. `speed` is against eager transformers, with stock peft for LoRA.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import harness
import machine
import torch
import transformers
import workload

import oslo

_WINDOW = {"sliding_window": 512, "query_pre_attn_scalar": 64}
# What each family adds to the sizes of `workload.LLAMA`. A token's experts are as wide in all as the others' MLP.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW,
    "phi3": {},
    "gpt_neox": {"intermediate_size": 3072},
    "granite": {"residual_multiplier": 0.22, "attention_multiplier": 1 / 64},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 1024},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
}
SIDES = {"eager": transformers, "oslo": oslo}


def build(family: str, side: str, options: argparse.Namespace) -> Any:
    sizes = workload.LLAMA | {"num_hidden_layers": options.blocks, "head_dim": 64, "vocab_size": options.vocabulary}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family], pad_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    model = SIDES[side].AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype])
    model = model.to(options.device)
    return model.fuse() if side == "oslo" else model


def matrix_flops(model: Any, options: argparse.Namespace) -> float:
    """`workload.matrix_flops`, and those of the experts that each token goes through."""
    stacks = [parameter for parameter in model.parameters() if parameter.ndim == 3]
    weights = sum(stack[0].numel() * model.config.num_experts_per_tok for stack in stacks)
    return workload.matrix_flops(model, options) + 6 * options.batch_size * options.length * weights


def lora_step(model: Any, batch: torch.Tensor, options: argparse.Namespace) -> harness.Run:
    import peft

    names = {
        name.rpartition(".")[2] for name, layer in model.base_model.named_modules() if hasattr(layer, "in_features")
    }
    torch.manual_seed(0)
    adapted = oslo.get_peft_model(
        model, peft.LoraConfig(r=options.rank, target_modules=sorted(names))
    )  # stock if eager
    return workload.training(adapted, batch)


def decoding(model: Any, batch: torch.Tensor, options: argparse.Namespace) -> harness.Run:
    count = options.new_tokens

    def generate() -> dict[str, float]:
        model.eval().generate(batch[:1, :8], max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return {"tokens": count}

    return generate


TASKS: dict[str, Callable[[Any, torch.Tensor, argparse.Namespace], harness.Run]] = {
    "train": lambda model, batch, _: workload.training(model, batch),
    "lora": lora_step,
    "decode": decoding,
}


def measure(family: str, options: argparse.Namespace) -> dict[str, float]:
    """The medians over the rounds, for the last side. The matrix rate is taken in each round, as the machine drifts."""
    device = torch.device(options.device)
    runs = {}
    for side in options.sides:
        model = build(family, side, options)
        flops = matrix_flops(model, options)
        runs[side] = TASKS[options.task](model, workload.tokens(model, options, device), options)
    rounds = []
    for _ in range(options.warm_up + options.rounds):
        results = [harness.timed(run, device) for run in runs.values()]
        seconds, figures = results[-1]
        row = {"seconds": seconds, **figures}
        if len(results) > 1:
            row["speed"] = results[0][0] / seconds
        if len(results) > 1 and "loss" in figures:
            row["first side's loss"] = results[0][1]["loss"]
        if options.task == "train":
            row["floor's share"] = flops / machine.matrix_rate(device, harness.DTYPES[options.dtype]) / seconds
        if options.task == "decode":
            row["tokens/s"] = figures["tokens"] / seconds
        rounds.append(row)
    return {key: statistics.median(row[key] for row in rounds[options.warm_up :]) for key in rounds[0]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--task", default="train", choices=TASKS)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="figures are of the last")
    parser.add_argument("--blocks", type=int, default=workload.LLAMA["num_hidden_layers"])
    parser.add_argument("--vocabulary", type=int, default=workload.LLAMA["vocab_size"])
    parser.add_argument("--batch-size", type=int, default=2, help="rows of a step")
    parser.add_argument("--length", type=int, default=512, help="tokens in such a row")
    parser.add_argument("--rank", type=int, default=16, help="of LoRA, on every linear layer of the blocks")
    parser.add_argument("--new-tokens", type=int, default=64, help="in decoding, for one row")
    options = parser.parse_args()
    harness.restart_if_kept_heap(options)
    torch.set_num_threads(options.threads)

    rows = {family: measure(family, options) for family in options.families}
    formats = {"seconds": "{:.3f}", "speed": "{:.2f}x"}
    if options.task == "decode":
        formats["tokens/s"] = "{:.1f}"
        if "speed" in rows.get("llama", {}):
            formats["of Llama's gain"] = "{:.0%}"
            for row in rows.values():
                row["of Llama's gain"] = row["speed"] / rows["llama"]["speed"]
    else:
        formats |= {"floor's share": "{:.0%}", "loss": "{:.3f}", "first side's loss": "{:.3f}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
