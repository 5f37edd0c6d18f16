"""Turn a split checkpoint, or a LoRA adapter with its base, into a plain Hugging Face folder."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "split_dir", type=Path, metavar="SPLIT_DIR", help="a split checkpoint, a trainer's, or an adapter"
    )
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a checkpoint that is there is replaced")
    parser.add_argument("--max-shard-size", default="50GB", metavar="SIZE", help="of a file (default: %(default)s)")
    parser.add_argument("--variant", help="the variant that it was saved as, if any")
    parser.add_argument(
        "--dtype",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto is a split checkpoint's own, and for a trainer's checkpoint or an adapter the source model's",
    )
    parser.add_argument(
        "--dequantize",
        action="store_true",
        help="merge a QLoRA adapter into the rounded weights that it was trained on, and not into the base's own",
    )


def run(arguments: argparse.Namespace) -> None:
    from oslo.checkpoint.dtypes import DTYPES

    dtype = DTYPES.get(arguments.dtype)
    if (arguments.split_dir / "adapter_config.json").is_file():
        from oslo.adapters.merging import merge_adapter

        base = merge_adapter(
            arguments.split_dir, arguments.out_dir, arguments.max_shard_size, dtype, arguments.dequantize
        )
        return print(f"Merged the adapter into {base}, and wrote the model in {arguments.out_dir}")

    if arguments.dequantize:
        raise ValueError(f"--dequantize is for an adapter, and {arguments.split_dir} is none.")

    from oslo.checkpoint.merge import merge_folder

    files = merge_folder(arguments.split_dir, arguments.out_dir, arguments.max_shard_size, arguments.variant, dtype)
    print(f"Wrote {', '.join(files)} in {arguments.out_dir}")
