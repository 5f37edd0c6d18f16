"""Run an unchanged Trainer or TRL script at a layout, as python would."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial

from oslo.cli.arguments import add_fields, given_fields, positive
from oslo.imports import importing_libraries
from oslo.progress import announce
from oslo.running import processes
from oslo.running.program import Program
from oslo.training.config import LAYOUT_FIELDS, TrainConfig

_FIELDS = (*LAYOUT_FIELDS.values(), "dp_size", "fuse")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "oslo run [FLAGS] (SCRIPT | -m MODULE) [ITS ARGUMENTS]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="what follows is a module's name")
    parser.add_argument(
        "--nproc", type=positive, metavar="N", help="ranks to start; by default those of --dp replicas, or the GPUs"
    )
    add_fields(parser, TrainConfig, skipped=tuple(name for name in TrainConfig.model_fields if name not in _FIELDS))
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="followed by its own arguments")


def run(arguments: argparse.Namespace) -> Callable[[], None]:
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise ValueError("Give a script, or -m and a module, after the flags.")
    program = Program(words[0], words[1:], arguments.is_module)
    program.check()
    flags = given_fields(arguments, TrainConfig)
    config = TrainConfig.from_values(flags)
    launched = int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ else None
    size = _count_ranks(config, arguments.nproc, launched)
    if launched is None:
        announce(f"Starting {size} ranks" if size > 1 else "Starting one rank")
    if launched is None and size > 1:
        return partial(processes.run_ranks, [sys.executable, "-m", "oslo", *arguments.argv], size)

    with importing_libraries():
        from oslo.running import rank

    fuse = {"fuse": config.fuse} if "fuse" in flags else {}
    return partial(rank.main, program, config.layout.arguments() | fuse)


def _count_ranks(config: TrainConfig, asked: int | None, launched: int | None) -> int:
    layout = config.layout
    if asked and launched and asked != launched:
        raise ValueError(f"--nproc is {asked}, but the launcher has started {launched} ranks. Leave it out.")
    size = launched or asked or config.ranks_to_start()
    if size % layout.replica_size:
        raise ValueError(f"A replica of this layout takes {layout.replica_size} ranks, which do not divide {size}.")
    if config.dp_size not in (None, replicas := size // layout.replica_size):
        raise ValueError(f"{size} ranks make {replicas} replicas of this layout, but --dp is {config.dp_size}.")
    layout.check(replicas)
    return size
