"""A training step (forward, backward, AdamW) of hybrid models and of a Llama, with random weights.

`of Llama` is a model's rate of linear-layer FLOPs over that of the Llama of the same width, both fused. Recurrences and
attention count as time, and not as FLOPs. The other columns are the times of plain transformers over oslo's.
"""

import argparse
import itertools
import statistics
from typing import Any

import harness
import torch
import transformers
import workload

import oslo

_MIXER, _ATTENTION = "linear_attention", "full_attention"
FAMILIES = ("qwen3_5_text", "nemotron_h", "granitemoehybrid")
PEERS = ("eager", "compile")


def config_for(family: str, width: int, vocabulary: int = 4096) -> transformers.PreTrainedConfig:
    """A few blocks, in the proportions of Llama 3, Qwen3.5's small models, Nemotron-H 8B and Granite 4.0 H Micro."""
    attention = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    sizes: dict[str, dict[str, Any]] = {
        "llama": {**attention, "intermediate_size": width * 7 // 2, "num_hidden_layers": 4},
        "qwen3_5_text": {
            "num_attention_heads": width // 128,
            "num_key_value_heads": max(width // 512, 1),
            "head_dim": 256,
            "intermediate_size": width * 7 // 2,
            "linear_num_key_heads": width // 64,
            "linear_num_value_heads": width // 64,
            "layer_types": [_MIXER] * 3 + [_ATTENTION],
        },
        "nemotron_h": {
            **attention,
            "head_dim": 64,
            "intermediate_size": width * 21 // 4,
            "mamba_num_heads": width // 32,
            "n_groups": max(width // 512, 1),
            "layer_types": [_MIXER, "mlp", _MIXER, "mlp", _MIXER, _ATTENTION, "mlp"],
        },
        "granitemoehybrid": {
            **attention,
            "num_local_experts": 0,
            "shared_intermediate_size": 4 * width,
            "mamba_n_heads": width // 32,
            "mamba_d_state": 128,
            "residual_multiplier": 0.22,
            "layer_types": [_MIXER] * 4 + [_ATTENTION],
        },
    }
    own = sizes[family]
    depth = {"num_hidden_layers": len(own["layer_types"])} if "layer_types" in own else {}
    return transformers.AutoConfig.for_model(family, hidden_size=width, vocab_size=vocabulary, **own, **depth)


def step_of(family: str, side: str, width: int, length: int, options: argparse.Namespace) -> tuple[harness.Run, int]:
    """The step, and the weights of the model's linear layers."""
    library: Any = oslo if side == "oslo" else transformers
    torch.manual_seed(0)
    model = library.AutoModelForCausalLM.from_config(config_for(family, width), dtype=harness.DTYPES[options.dtype])
    model = model.to(options.device)
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    shape = max(options.tokens // length, 1), length
    batch = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    prepare = {"oslo": lambda: model.fuse(), "eager": lambda: model, "compile": lambda: torch.compile(model)}[side]
    return workload.training(prepare(), batch.to(options.device)), weights


def measure(width: int, length: int, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The medians over the rounds. In each, all the models take a step in turn."""
    torch.compiler.reset()
    sides = [("llama", "oslo"), *itertools.product(options.families, ("oslo", *options.peers))]
    steps = {(family, side): step_of(family, side, width, length, options) for family, side in sides}
    rounds: dict[str, list[dict[str, float]]] = {family: [] for family in options.families}
    for _ in range(options.warm_up + options.rounds):
        timed = {key: harness.timed(step, torch.device(options.device)) for key, (step, _) in steps.items()}
        rates = {key: weights / timed[key][0] for key, (_, weights) in steps.items()}
        for family, rows in rounds.items():
            seconds, figures = timed[family, "oslo"]
            row = {"seconds": seconds, "of Llama": rates[family, "oslo"] / rates["llama", "oslo"], **figures}
            for peer in options.peers:
                row |= {peer: timed[family, peer][0] / seconds, f"{peer}'s loss": timed[family, peer][1]["loss"]}
            rows.append(row)
    return {
        f"{family}, width {width}, length {length}": {
            key: statistics.median(row[key] for row in rows[options.warm_up :]) for key in rows[0]
        }
        for family, rows in rounds.items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 1024], help="multiples of 128")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--tokens", type=int, default=1024, help="in a step, unless one row is longer")
    options = parser.parse_args()
    harness.restart_if_kept_heap(options)
    torch.set_num_threads(options.threads)

    rows = {}
    for width, length in itertools.product(options.widths, options.lengths):
        rows |= measure(width, length, options)
    formats = {"seconds": "{:.3f}", "of Llama": "{:.0%}", **dict.fromkeys(options.peers, "{:.2f}x")}
    harness.report(__file__, options, rows, formats | {"loss": "{:.3f}", "eager's loss": "{:.3f}"})


if __name__ == "__main__":
    main()
