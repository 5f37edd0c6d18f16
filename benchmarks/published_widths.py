"""Language models of the twelve families at their published widths, against plain transformers. Nothing is downloaded.

The weights are random, and both sides read the same ones. A model that one GPU does not hold keeps only some blocks, so
its head weighs more than in the real one. A step is forward and backward. `packed` has five documents in a row, which
oslo keeps apart, and is set against the same plain step. An `error` is the distance of a side's gradients from those in
fp32, over their length. Plain transformers uses flash-linear-attention too, where that is installed and works.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import machine
import torch
import transformers
import workload

import oslo
from oslo.compat.transformers_private import without_optional_kernels
from oslo.extras import is_installed
from oslo.families.kept_blocks import KeptBlocks
from oslo.families.shrink import shrink
from oslo.verification.published import CHECKPOINTS

# Each checkpoint's most blocks, and any other change to its config.
MODELS: dict[str, tuple[int, dict[str, int]]] = {
    "Qwen/Qwen3-0.6B": (28, {}),
    "Qwen/Qwen3.5-0.8B": (24, {}),
    "google/gemma-4-E2B-it": (35, {}),
    "Qwen/Qwen3.5-35B-A3B": (4, {}),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (6, {}),
    "google/gemma-4-31B-it": (6, {}),
    "openai/gpt-oss-20b": (4, {}),
    "Qwen/Qwen3-30B-A3B": (4, {}),
    "deepseek-ai/DeepSeek-V3": (2, {"first_k_dense_replace": 1, "n_routed_experts": 32}),
}
_DOCUMENTS = 5
_COMPARED_TOKENS = 2048  # of a row, with fp32
_PROMPT = 64  # tokens
_SAMPLED = 1 << 16  # elements of each gradient, about

Runs = dict[str, Callable[[], Any]]


def config_of(name: str, options: argparse.Namespace) -> transformers.PreTrainedConfig:
    config = CHECKPOINTS[name].config().get_text_config()
    if options.small:
        return shrink(config)
    blocks, changes = MODELS[name]
    fields = config.to_dict()
    kept = KeptBlocks(fields, blocks)
    fields |= kept.renumbered() | {"num_hidden_layers": len(kept.indices)} | changes
    if by_block := {int(index): own for index, own in (fields.get("per_layer_config") or {}).items()}:
        fields["per_layer_config"] = {new: by_block[old] for new, old in enumerate(kept.indices) if old in by_block}
    return type(config).from_dict(fields)


def both_sides(name: str, options: argparse.Namespace) -> tuple[Any, Any]:
    """Plain transformers' model, and oslo's."""
    torch.manual_seed(0)
    with torch.device(options.device):
        config = config_of(name, options)
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype])
    plain.generation_config.eos_token_id = None
    for module in plain.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):  # Gemma 4 learns its scores' scale
            module.q_norm.weight.data *= module.head_dim**-0.5
    shared = {id(weight): torch.nn.Parameter(weight.data) for weight in plain.parameters()}
    return plain, oslo.parallelize(copy.deepcopy(plain, shared)).fuse()


def step(model: Any, **batch: torch.Tensor) -> torch.Tensor:
    """Returns a sample of the gradients."""
    model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    model.zero_grad()
    return torch.cat([gradient[:: len(gradient) // _SAMPLED | 1].float() for gradient in gradients])


def step_in_torch(model: Any, **batch: torch.Tensor) -> torch.Tensor:
    with without_optional_kernels():
        return step(model, **batch)


def timed_rounds(runs: Runs, options: argparse.Namespace) -> dict[str, float]:
    """Each one's median seconds. They take turns."""
    device = torch.device(options.device)
    rounds = [{name: harness.timed(run, device)[0] for name, run in runs.items()} for _ in range(options.rounds)]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in runs}


def plain_step(device: torch.device) -> Callable[..., torch.Tensor]:
    if device.type == "cuda" and is_installed("fla"):
        from oslo.kernels.recurrent.flash_linear import LACKS_GRADIENT_OF_HEADS_DECAY

        return step_in_torch if LACKS_GRADIENT_OF_HEADS_DECAY else step
    return step


def training(plain: Any, ours: Any, options: argparse.Namespace) -> dict[str, float]:
    device = torch.device(options.device)
    ids = workload.tokens(plain, options, device)
    positions = torch.cat([torch.arange(len(part)) for part in ids[0].tensor_split(_DOCUMENTS)]).repeat(len(ids), 1)
    runs: Runs = {
        "oslo": partial(step, ours.train(), input_ids=ids),
        "packed": partial(step, ours, input_ids=ids, position_ids=positions.to(device)),
        "plain": partial(plain_step(device), plain.train(), input_ids=ids),
    }
    peaks = {}
    for name, run in [*runs.items()] * options.warm_up:
        machine.reset_peak(device)
        run()
        peaks[name] = machine.peak_memory(device) / 1e9
    seconds = timed_rounds(runs, options)
    row = {"tokens/s": ids.numel() / seconds["oslo"], "peak GB": peaks["oslo"], "plain's GB": peaks["plain"]}
    return row | {"step": seconds["plain"] / seconds["oslo"], "packed": seconds["plain"] / seconds["packed"]}


def errors(plain: Any, ours: Any, options: argparse.Namespace) -> dict[str, float]:
    device = torch.device(options.device)
    ids = workload.tokens(plain, options, device)[:1, :_COMPARED_TOKENS]
    exact = step_in_torch(copy.deepcopy(plain).float(), input_ids=ids)
    found = {"error": step(ours, input_ids=ids), "plain's error": plain_step(device)(plain, input_ids=ids)}
    return {name: float((gradients - exact).norm() / exact.norm()) for name, gradients in found.items()}


def decoding(plain: Any, ours: Any, options: argparse.Namespace) -> dict[str, float]:
    prompts = torch.randint(3, plain.config.vocab_size // 2, (options.answers, min(_PROMPT, options.length)))
    arguments = {"input_ids": prompts.to(options.device), "attention_mask": torch.ones_like(prompts).to(options.device)}
    config = transformers.GenerationConfig(max_new_tokens=options.new_tokens, eos_token_id=-1)
    runs: Runs = {
        "plain": partial(plain.eval().generate, **arguments, max_new_tokens=options.new_tokens),
        "generate": partial(ours.eval().generate, **arguments, max_new_tokens=options.new_tokens),
        "generate_batch": partial(ours.generate_batch, prompts.tolist(), config, progress_bar=False),
    }
    for run in runs.values():
        run()
    seconds = timed_rounds(runs, options)
    row = {name: seconds["plain"] / seconds[name] for name in ("generate", "generate_batch")}
    return row | {"new tokens/s": options.answers * options.new_tokens / seconds["generate"]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS, metavar="NAME")
    parser.add_argument("--batch-size", type=int, default=1, help="rows in a step")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a row")
    parser.add_argument("--answers", type=int, default=8, help="rows to decode")
    parser.add_argument("--new-tokens", type=int, default=64, help="in each")
    parser.add_argument("--small", action="store_true", help="tiny models with the same switches")
    parser.set_defaults(warm_up=1, rounds=3)
    options = parser.parse_args()
    if options.warm_up < 1:
        parser.error("--warm-up must be at least 1")
    torch.set_num_threads(options.threads)

    rows = {}
    for name in options.models:
        plain, ours = both_sides(name, options)
        size = {"blocks": plain.config.num_hidden_layers, "parameters": plain.num_parameters() / 1e9}
        rows[name] = size
        for measure in (training, errors, decoding):
            rows[name] |= measure(plain, ours, options)
        del plain, ours
    formats = {"blocks": "{}", "parameters": "{:.1f}B", "tokens/s": "{:.0f}", "step": "{:.2f}x", "packed": "{:.2f}x"}
    formats |= {"peak GB": "{:.1f}", "plain's GB": "{:.1f}", "error": "{:.3f}", "plain's error": "{:.3f}"}
    formats |= {"new tokens/s": "{:.0f}", "generate": "{:.2f}x", "generate_batch": "{:.2f}x"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
