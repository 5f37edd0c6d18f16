"""The `oslo` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from oslo import __version__
from oslo.cli import check, demo, info, merge, plan, preprocess, run, serve, train
from oslo.workers.signals import INTERRUPTED


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("oslo", description="Parallelism and fused kernels for Hugging Face models.")
    parser.add_argument("--version", action="version", version=f"oslo {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (demo, plan, check, preprocess, run, train, merge, serve, info):
        options = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(options)
        options.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = make_parser().parse_args(argv)
    arguments.argv = list(sys.argv[1:] if argv is None else argv)
    usual = warnings.formatwarning
    warnings.formatwarning = _as_a_line
    try:
        users_program = arguments.run(arguments)
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        sys.exit(f"oslo: {str(error).strip()}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        warnings.formatwarning = usual
    if users_program is not None:  # whose errors and warnings are its own
        users_program()


def _as_a_line(message: Warning | str, *where: object, **more: object) -> str:
    return f"oslo: warning: {message}\n"
