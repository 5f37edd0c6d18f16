"""Shrink a model's config, run it sharded and fused, and print how it differs from plain transformers."""

import argparse
import importlib
import os
import sys

from oslo.cli.arguments import add_layout, add_revision, positive
from oslo.imports import importing_libraries
from oslo.progress import announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="hub name, folder or model type; only its config is read")
    add_revision(parser)
    add_layout(parser, "default: 1, or 2 x 2 if no size is given")
    parser.add_argument("--context-parallel-size", "--cp", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument("--expert-parallel-size", "--ep", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument("--sequence-parallel", action="store_true", help="tensor ranks divide the tokens too")
    parser.add_argument("--pipeline-schedule", default="1f1b", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--import", dest="module", help="a module of yours to import, which calls register_family")


def run(arguments: argparse.Namespace) -> None:
    announce(f"Running a tiny copy of {arguments.model} against plain transformers")
    with importing_libraries():
        import torch
        import transformers

        from oslo.modeling.trial import TOLERANCE
        from oslo.verification.check import check

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.module:
        sys.path.insert(0, os.getcwd())
        try:
            importlib.import_module(arguments.module)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"--import {arguments.module} failed: {error}. Give a module's name, not a file's."
            ) from None
    sizes = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    context, expert = arguments.context_parallel_size, arguments.expert_parallel_size
    tensor, stages = (size or 1 for size in sizes) if any(sizes) or context * expert > 1 else (2, 2)
    if 0 < torch.cuda.device_count() < tensor * stages * context * expert:
        print("There are fewer GPUs than ranks, so the ranks run on the CPU.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    name, (unfused, fused) = check(
        arguments.model,
        arguments.revision,
        tensor_parallel_size=tensor,
        pipeline_parallel_size=stages,
        context_parallel_size=context,
        expert_parallel_size=expert,
        sequence_parallel=arguments.sequence_parallel,
        pipeline_schedule=arguments.pipeline_schedule,
    )

    further = {"context": context, "expert": expert}
    others = "".join(f", on {size} {kind} ranks" for kind, size in further.items() if size > 1)
    print(f"A tiny {name} at tensor x pipeline = {tensor} x {stages}{others}. The largest relative differences:")
    print(f"\n{'':<30}{'unfused':>10}{'fused':>10}")
    for what in unfused.differences:
        cells = (f"{side.differences[what]:.1e}" if what in side.differences else "" for side in (unfused, fused))
        print(f"{what:<30}" + "".join(f"{cell:>10}" for cell in cells))
    print(f"\nNo rank holds more than {unfused.share:.0%} of the blocks' parameters.")
    if unfused.refusal:
        print(f"Text alone runs at this layout. Images are refused: {unfused.refusal}")
    if (coverage := fused.coverage) is not None:
        why = f" The rest are fused by layers. In the first, {coverage.obstacle}." if coverage.obstacle else ""
        print(f"Blocks that are fused whole: {coverage.whole} of {coverage.blocks}.{why}")
    print(f"Native kernels that ran: {', '.join(sorted(fused.kernels)) or 'none; see oslo info'}.")
    if faults := dict.fromkeys(unfused.faults + fused.faults):
        sys.exit(f"FAILED: the {', '.join(faults)} differ from plain transformers' by more than {TOLERANCE:g}.")
    print(f"Passed: everything is within {TOLERANCE:g} of plain transformers.")
