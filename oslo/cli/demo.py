"""Fine-tune a real model, sharded and fused, under DeepSpeed ZeRO 1; then reload it with plain transformers."""

import argparse
from pathlib import Path

from oslo.cli.arguments import add_layout, add_revision, positive
from oslo.distributed.layout import Layout
from oslo.imports import importing_libraries
from oslo.progress import announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="openai-community/gpt2", help="hub name or folder (default: %(default)s)")
    add_revision(parser)
    parser.add_argument("--steps", type=positive, default=30, help="optimizer steps (default: %(default)s)")
    parser.add_argument(
        "--output-dir", type=Path, default=Path("outputs/demo"), help="where to save (default: %(default)s)"
    )
    add_layout(parser, "default: as many GPUs as there are, up to four; without any, 2 x 2 on CPU processes")


def run(arguments: argparse.Namespace) -> None:
    announce(f"Fetching {arguments.model}")
    with importing_libraries():
        from oslo import demo

    sizes = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    layout = Layout(sizes[0] or 1, sizes[1] or 1) if any(sizes) else demo.default_layout()
    demo.main(demo.DemoSettings(arguments.model, layout, arguments.steps, arguments.output_dir, arguments.revision))
