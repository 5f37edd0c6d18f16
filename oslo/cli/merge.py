"""Turn a split checkpoint, or a LoRA adapter with its base, into a plain Hugging Face folder."""

import argparse
from pathlib import Path

from oslo.cli.arguments import add_revision
from oslo.imports import importing_libraries
from oslo.progress import announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "split_dir", metavar="SPLIT_DIR", help="folder or hub name of a split checkpoint, a trainer's, or an adapter"
    )
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a checkpoint that is there is replaced")
    parser.add_argument("--max-shard-size", default="50GB", metavar="SIZE", help="of a file (default: %(default)s)")
    parser.add_argument("--variant", help="the variant that it was saved as, if any")
    add_revision(parser)
    parser.add_argument(
        "--dtype",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto keeps each tensor's own, which for an adapter is its base's",
    )
    parser.add_argument(
        "--dequantize",
        action="store_true",
        help="merge a QLoRA adapter into the rounded weights that it was trained on, and not into the base's own",
    )


def run(arguments: argparse.Namespace) -> None:
    announce(f"Merging {arguments.split_dir}")
    with importing_libraries():
        from transformers.utils import ADAPTER_CONFIG_NAME

        from oslo.checkpoint.dtypes import DTYPES
        from oslo.checkpoint.hub import locate, pinned

    source, target, dtype = arguments.split_dir, arguments.out_dir, DTYPES.get(arguments.dtype)
    hub = pinned(source, {"revision": arguments.revision})
    if locate(source, ADAPTER_CONFIG_NAME, hub):
        with importing_libraries():
            from oslo.adapters.merging import merge_adapter

        base = merge_adapter(source, hub, target, arguments.max_shard_size, dtype, arguments.dequantize)
        return print(f"Merged the adapter into {base}, and wrote the model in {target}")

    if arguments.dequantize:
        raise ValueError(f"--dequantize is for an adapter, and {source} is none.")

    from oslo.checkpoint.merge import merge_folder, split_folder

    folder = split_folder(source, hub, arguments.variant)
    files = merge_folder(folder, target, arguments.max_shard_size, arguments.variant, dtype)
    print(f"Wrote {', '.join(files)} in {target}")
