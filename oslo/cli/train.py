"""Fine-tune a causal language model on data files, and leave a Hugging Face folder or a peft adapter."""

import argparse

from oslo.cli.fields import add_fields, given_fields
from oslo.training.config import TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="YAML or JSON with these fields; flags override it")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="CHECKPOINT",
        help="continue from it; alone, from the output folder's latest, if it has one",
    )
    add_fields(parser, TrainConfig)


def run(arguments: argparse.Namespace) -> None:
    flags = given_fields(arguments, TrainConfig)
    config = TrainConfig.from_file(arguments.config, **flags) if arguments.config else TrainConfig.from_values(flags)
    if not (config.model and config.data):
        raise ValueError("Give --model and --data, or a config file that has model and data.")

    from oslo.training import job

    job.main(config, arguments.resume)
