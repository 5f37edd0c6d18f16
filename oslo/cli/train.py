"""Fine-tune a causal language model on data files, and leave a Hugging Face folder or a peft adapter."""

import argparse

from oslo.cli.arguments import add_fields, given_fields
from oslo.imports import importing_libraries
from oslo.progress import announce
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
    parser.add_argument(
        "--preview",
        type=int,
        metavar="N",
        help="print the first N records as the model sees them, with the trained tokens marked, and load no weights",
    )
    add_fields(parser, TrainConfig)


def run(arguments: argparse.Namespace) -> None:
    flags = given_fields(arguments, TrainConfig)
    config = TrainConfig.from_file(arguments.config, **flags) if arguments.config else TrainConfig.from_values(flags)
    if not (config.model and config.data):
        raise ValueError("Give --model and --data, or a config file that has model and data.")
    if arguments.preview is not None and arguments.preview < 1:
        raise ValueError(f"--preview takes a number of records from 1, not {arguments.preview}.")

    announce(f"Preparing the data for {config.model}")
    with importing_libraries():
        from oslo.training import job

    if arguments.preview:
        job.preview(config, arguments.preview)
    else:
        job.main(config, arguments.resume)
