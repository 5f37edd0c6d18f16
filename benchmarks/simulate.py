"""Single ranks of Llama-shaped models of 70B and 405B, run on shapes alone, against what `oslo plan` says of them."""

import tempfile
import time

import harness
import transformers
from rehearsal import rehearse

from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.search import stages_of

_COMMON = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {  # the sizes, the layout, and the micro-batches of a replica
    "70B": ((8192, 28672, 80, 64), Choice(8, 4, 2, 1), 8),
    "405B": ((16384, 53248, 126, 128), Choice(8, 16, 8, 1, checkpointing=True), 16),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a row")
    options, rows = parser.parse_args(), {}
    for name in options.models:
        sizes, choice, count = MODELS[name]
        ranks = choice.tensor * choice.pipeline * choice.data
        with tempfile.TemporaryDirectory() as folder:
            transformers.LlamaConfig(**dict(zip(_NAMES, sizes, strict=True)), **_COMMON).save_pretrained(folder)
            job = Workload(folder, ranks, 0, options.length, "full", count * choice.data, options.dtype)
            with search.Planner.of(search.outline(folder, options.dtype), job.mode) as planner:
                plans = [
                    (one.parameter_bytes, one.traffic(), one.memory())
                    for one in stages_of(planner.profiler, job, choice)
                ]
            for stage in (0, 1, choice.pipeline - 1):
                rank, started = stage * ranks // choice.pipeline, time.perf_counter()
                model, layout = search.outline(folder, options.dtype), choice.layout
                found = rehearse(model, layout, rank, ranks, count, options.length, choice.checkpointing)
                held, traffic, memory = plans[stage]
                rows[f"{name}, rank {rank} of {ranks}"] = {
                    "weights GB": found.parameter_bytes / 1e9,
                    "weights, planned": held / found.parameter_bytes,
                    "step GB": found.peak / 1e9,
                    "step, planned": (memory.gradients + memory.activations) / found.peak,
                    "sent GB": found.sent / 1e9,
                    "sent, planned": (traffic.tensor + traffic.pipeline) / found.sent,
                    "seconds": time.perf_counter() - started,
                }
    harness.report(
        __file__, options, rows, {key: "{:.3f}x" if "planned" in key else "{:.2f}" for key in next(iter(rows.values()))}
    )


if __name__ == "__main__":
    main()
