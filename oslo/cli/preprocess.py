"""Tokenize text, JSON, CSV, TSV or Parquet files, or a hub dataset, into Megatron's .bin and .idx files."""

import argparse
import re

from oslo.cli.arguments import add_revision, positive
from oslo.imports import importing_libraries
from oslo.progress import announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files", nargs="+", metavar="FILE", help="a file (gzip and zstd too), a glob, a folder, or a hub dataset's name"
    )
    add("--tokenizer", required=True, metavar="NAME", help="hub name or folder")
    add_revision(parser, "the tokenizer's hub name")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and .idx; with several keys, PREFIX_KEY.*")
    add("--key", action="append", help="the field or column with the text; may be repeated (default: text)")
    add("--format", help="txt, json, jsonl, csv, tsv or parquet (default: by each file's suffix)")
    add("--encoding", help="of files without a byte order mark (default: utf-8)")
    add("--documents", default="line", help="in a text file: each line, paragraph or file (default: %(default)s)")
    add("--max-record-size", type=positive, metavar="N", help="in characters (default: 16,777,216)")
    add("--no-eod", action="store_true", help="do not end each document with the end token")
    add("--eod-token-id", type=int, metavar="ID", help="default: the tokenizer's end token")
    add("--subset", help="of a hub dataset")
    add("--split", default="train", help="of a hub dataset (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    announce(f"Loading the tokenizer of {arguments.tokenizer}")
    with importing_libraries():
        from oslo.checkpoint.source import load_tokenizer
        from oslo.data import DatasetPreprocessor
        from oslo.data.lines import RECORD_LIMIT
        from oslo.data.records import RecordReader

    keys = list(dict.fromkeys(arguments.key or ["text"]))
    limit = arguments.max_record_size or RECORD_LIMIT
    stem = re.sub(r"\.(bin|idx)$", "", arguments.output)
    prefixes = {key: stem + "_" + re.sub(r"\W", "_", key) if len(keys) > 1 else stem for key in keys}
    if len({prefix.casefold() for prefix in prefixes.values()}) < len(keys):
        raise ValueError(f"The keys {keys} would share a file name. Preprocess them one by one.")
    options = arguments.format, arguments.encoding, arguments.documents, limit, arguments.subset, arguments.split
    records = RecordReader(keys, *options).read(arguments.files)
    tokenizer = load_tokenizer(arguments.tokenizer, {"revision": arguments.revision})
    preprocessor = DatasetPreprocessor(tokenizer, append_eod=not arguments.no_eod, eod_token_id=arguments.eod_token_id)
    preprocessor.write(records, prefixes, log_interval=1, limit=limit)
