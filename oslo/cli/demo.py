"""Fine-tune a real model, sharded and fused, under DeepSpeed ZeRO 1; then reload it with plain transformers."""

import argparse
from pathlib import Path


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="openai-community/gpt2", help="hub name or folder (default: %(default)s)")
    parser.add_argument("--steps", type=_positive, default=30, help="optimizer steps (default: %(default)s)")
    parser.add_argument(
        "--output-dir", type=Path, default=Path("outputs/demo"), help="where to save (default: %(default)s)"
    )
    layout = "default: as many GPUs as there are, up to four; without any, 2 x 2 on CPU processes"
    parser.add_argument("--tensor-parallel-size", "--tp", type=_positive, metavar="N", help=layout)
    parser.add_argument("--pipeline-parallel-size", "--pp", type=_positive, metavar="N", help=layout)


def run(arguments: argparse.Namespace) -> None:
    from oslo import demo

    sizes = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    tensor, pipeline = (size or 1 for size in sizes) if any(sizes) else demo.default_layout()
    demo.main(demo.Job(arguments.model, tensor, pipeline, arguments.steps, arguments.output_dir))
