"""Serve a model, sharded if need be, behind an OpenAI-compatible API."""

import argparse

from oslo.cli.arguments import add_fields, given_fields
from oslo.serving import DeployConfig, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=DeployConfig.model_fields["model"].description)
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON with these fields; flags override it")
    add_fields(parser, DeployConfig, skipped=("model",))


def run(arguments: argparse.Namespace) -> None:
    flags = given_fields(arguments, DeployConfig)
    serve(DeployConfig.from_file(arguments.config, **flags) if arguments.config else DeployConfig.from_values(flags))
