"""Turn a split checkpoint into a plain Hugging Face folder. Needs no launcher, and memory for one tensor."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split_dir", type=Path, metavar="SPLIT_DIR", help="saved by save_pretrained_with_parallel")
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a checkpoint that is there is replaced")
    parser.add_argument("--max-shard-size", default="50GB", metavar="SIZE", help="of a file (default: %(default)s)")
    parser.add_argument("--variant", help="the variant that it was saved as, if any")


def run(arguments: argparse.Namespace) -> None:
    from oslo.checkpoint.merge import merge_folder

    files = merge_folder(arguments.split_dir, arguments.out_dir, arguments.max_shard_size, arguments.variant)
    print(f"Wrote {', '.join(files)} in {arguments.out_dir}")
