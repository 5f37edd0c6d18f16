"""Finds the checkpoint that a hub name or a folder holds."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from oslo.checkpoint import folder
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.split_reader import SplitReader


def refuse_old_split_files(source: str) -> None:
    if os.path.isdir(source) and any(Path(source).glob("pytorch_model_tp=*_pp=*.bin")):
        raise ValueError(
            f"{source} holds split files from OSLO 2021 (pytorch_model_tp=0_pp=0.bin), which oslo does not read. "
            "Save the model there with save_with_merging=True, and load that merged form."
        )


@contextmanager
def naming_what_is_missing(source: str) -> Iterator[None]:
    """For a mistyped folder, the hub's own errors speak only of repositories and connections."""
    try:
        yield
    except (OSError, ValueError) as error:
        if os.path.exists(source):
            raise
        raise OSError(f"{source} is not a folder here, and could not be read from the hub. {error}") from error


def options_for_config(source: str, hub: dict[str, Any], variant: str | None, config_file: str) -> dict[str, Any]:
    """The hub options with which transformers finds the config that belongs to the source's weights."""
    local = Path(source, hub.get("subfolder") or "")
    found = folder.current(local, folder.Names(variant), config_file).parent
    return hub if found == local else {**hub, "subfolder": os.path.relpath(found, source)}


def open_weights(source: str, hub: dict[str, Any], variant: str | None, safetensors: bool | None) -> Reader:
    """Downloads them if `source` is a hub name. `safetensors` of None prefers them to `.bin` files."""
    names = folder.Names(variant)
    pickled = (("pytorch_model", variant, "bin"), ("pytorch_model.bin.index", variant, "json"))
    forms = {True: names.entries, False: [".".join(filter(None, parts)) for parts in pickled]}
    entries = [entry for is_safe, form in forms.items() if safetensors in (None, is_safe) for entry in form]
    for entry in entries:
        if (path := locate(source, entry, hub)) is None:
            continue
        if entry == names.manifest:
            return SplitReader(Path(path), lambda name: locate(source, name, hub))
        if not entry.endswith(".json"):
            return Reader([path])
        try:
            files = sorted(set(json.loads(Path(path).read_text(encoding="utf-8"))["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise OSError(f"{path} is not a valid index of weight files: {error!r}") from error
        return Reader([cached_file(source, file, **hub) for file in files])
    raise OSError(f"{source} has no weights: none of {', '.join(entries)} is there.")


def read_tokenizer(source: str, hub: dict[str, Any]) -> Any:
    """None if it has none that loads without code of its own."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub)
    except (OSError, ValueError, TypeError):
        return None
    # From a config alone, transformers makes one with no words.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def locate(source: str, name: str, hub: dict[str, Any]) -> str | None:
    """None if the file is just not there, as against a failed download or a refused token."""
    try:
        return cached_file(source, name, **hub)
    except OSError as error:
        if os.path.isdir(source) or "EntryNotFound" in type(error.__cause__).__name__:
            return None
        raise
