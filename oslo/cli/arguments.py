"""Flags that several commands have."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_layout(parser: argparse.ArgumentParser, defaults: str) -> None:
    parser.add_argument("--tensor-parallel-size", "--tp", type=positive, metavar="N", help=defaults)
    parser.add_argument("--pipeline-parallel-size", "--pp", type=positive, metavar="N", help=defaults)


def add_revision(parser: argparse.ArgumentParser, of: str = "a hub name") -> None:
    parser.add_argument("--revision", help=f"the branch, tag or commit of {of} (default: main)")
