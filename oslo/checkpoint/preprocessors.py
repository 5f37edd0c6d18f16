"""The files beside a model's weights that say how to prepare its inputs: tokenizer, chat templates and processor."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import PreTrainedTokenizerBase

from oslo.checkpoint.hub import HubOptions, fetch
from oslo.checkpoint.source import TOKENIZER_FILES, read_tokenizer

Files = dict[str, bytes]  # contents, by path within a model's folder

_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json", _PROCESSOR_TEMPLATE)
# transformers reads these but no longer writes them, so they would overrule a tokenizer that is saved later.
_LEGACY_FILES = ("special_tokens_map.json", "added_tokens.json")


def read_files(folder: Path, patterns: Iterable[str] = TOKENIZER_FILES + _PROCESSOR_FILES) -> Files:
    """By default, all the tokenizer and processor files that the folder has."""
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fetch_files(source: str, hub: HubOptions) -> Path:
    """A local folder that has those of a folder or a hub name."""
    return fetch(source, TOKENIZER_FILES + _PROCESSOR_FILES, hub)


def read_source_files(source: str, hub: HubOptions) -> Files:
    """Those of a folder or a hub name. A tokenizer in the legacy form is brought to the present one, if it loads."""
    if os.path.isabs(source) and not os.path.isdir(source):
        raise FileNotFoundError("the folder is no longer there")
    root = fetch_files(source, hub)
    folder = root / (hub.get("subfolder") or "")
    files = read_files(root) | read_files(folder)
    if any(name in files for name in _LEGACY_FILES) and (tokenizer := read_tokenizer(str(folder), {})) is not None:
        files = {name: content for name, content in files.items() if name not in _LEGACY_FILES} | files_of(tokenizer)
    return files


def files_of(tokenizer: PreTrainedTokenizerBase) -> Files:
    """What the tokenizer's `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return read_files(Path(folder), ["**/*"])


def with_tokenizer(files: Files, own: Files) -> Files:
    """A source's processor files, with the files of another tokenizer in place of its own."""
    processor = {name: files[name] for name in files if any(map(PurePosixPath(name).match, _PROCESSOR_FILES))}
    if _TEMPLATE in own and own[_TEMPLATE].decode() not in _templates(files):
        processor.pop(_PROCESSOR_TEMPLATE, None)  # a processor would prefer it to the new template
    return processor | own


def missing_from(folder: Path, files: Files) -> Files:
    """Those that would replace nothing. A tokenizer that the folder has already is not mixed with another's files."""
    if any((folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
        files = {name: content for name, content in files.items() if name.endswith("_config.json")}
    return {name: content for name, content in files.items() if not (folder / name).exists()}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def remove_earlier_tokenizer(folder: Path, written: Iterable[str]) -> None:
    """Removes what another tokenizer left in the folder, if it would overrule the one that has just been written."""
    kept = {folder / name for name in written}
    if folder / "tokenizer_config.json" not in kept:
        return
    earlier = [folder / name for name in ("tokenizer.json", _TEMPLATE, *_LEGACY_FILES)]
    if folder / _TEMPLATE in kept:
        earlier.append(folder / _PROCESSOR_TEMPLATE)
    for path in (*earlier, *folder.glob("additional_chat_templates/*.jinja")):
        if path not in kept:
            path.unlink(missing_ok=True)


def _templates(files: Files) -> list[Any]:
    """The chat templates in each of the places where a folder may have one."""
    in_json = [json.loads(files[name]) for name in ("tokenizer_config.json", _PROCESSOR_TEMPLATE) if name in files]
    return [files.get(_TEMPLATE, b"").decode(), *(fields.get("chat_template") for fields in in_json)]
