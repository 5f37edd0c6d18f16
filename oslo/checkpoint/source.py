"""What a folder or a hub name holds: weights, an adapter, a tokenizer."""

import glob
import json
import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.hub import get_checkpoint_shard_files

from oslo.checkpoint import folder
from oslo.checkpoint.hub import HubOptions, OneBar, downloading, fetch, locate, pinned, without
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.split import Manifest, SplitReader
from oslo.compat.transformers_private import weight_files, with_variant

ADAPTER_WEIGHTS = (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)
TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization_*.py",
    "vocab*",
    "*_vocab.json",
    "merges.txt",
    "bpe.codes",
    "tekken.json",
    "*tokens*.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template*.jinja",
    "additional_chat_templates/*.jinja",
)


def refuse_old_split_files(source: str) -> None:
    if os.path.isdir(source) and any(Path(source).glob("pytorch_model_tp=*_pp=*.bin")):
        raise ValueError(
            f"{source} holds split files from OSLO 2021 (pytorch_model_tp=0_pp=0.bin), which oslo does not read. "
            "Save the model there with save_with_merging=True, and load that merged form."
        )


def options_for_config(source: str, hub: HubOptions, variant: str | None, config_file: str) -> HubOptions:
    """The hub options with which transformers finds the config that belongs to the source's weights."""
    local = Path(source, hub.get("subfolder") or "")
    found = folder.current(local, folder.FileNames(variant), config_file).parent
    return hub if found == local else {**hub, "subfolder": os.path.relpath(found, source)}


def first_file(source: str, names: tuple[str, ...], hub: HubOptions) -> str | None:
    """The local path of the first of these files that the source has."""
    return next(filter(None, (locate(source, name, hub) for name in names)), None)


def open_weights(
    source: str,
    hub: HubOptions,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    config: PreTrainedConfig | None = None,
) -> Reader:
    """The weights that `from_pretrained` would read, or else a split checkpoint's. Those on the Hub are downloaded.

    Args:
        config: the checkpoint's, which may name its weight files.
    """
    hub = pinned(source, hub)
    names = folder.FileNames(variant)
    named = getattr(config, "transformers_weights", None)
    safe = () if use_safetensors is False else names.entries
    pickled = (
        () if use_safetensors else tuple(with_variant(name, variant) for name in (WEIGHTS_NAME, WEIGHTS_INDEX_NAME))
    )
    entries = (named,) if named else (*safe, *pickled)

    # transformers would pass over a file that it fails to fetch. Here it finds them all in the cache.
    entry = source if os.path.isfile(source) else first_file(source, entries, hub)
    if entry is None:
        raise OSError(f"{source} has no weights: none of {', '.join(entries)} is there.")
    if os.path.basename(entry) == names.manifest:
        return open_split(source, Path(entry), hub)
    if entry.endswith(".json"):
        _fetch_listed_files(source, entry, hub)
    paths = weight_files(source, without(hub, "force_download"), variant, use_safetensors, named)
    further = (locate(source, name, hub) for name in getattr(type(config), "extra_files", ()))
    return Reader([*paths, *filter(None, further)])


def _fetch_listed_files(source: str, index: str, hub: HubOptions) -> None:
    try:
        get_checkpoint_shard_files(os.path.dirname(index), index)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"{index} is not a valid index of weight files: {error!r}") from error
    if not os.path.isdir(source):
        with downloading(source, "its weights"):
            get_checkpoint_shard_files(source, index, tqdm_class=OneBar, **hub)


def open_split(source: str, manifest: Path, hub: HubOptions) -> SplitReader:
    """`manifest` is the local path of the source's."""
    if not os.path.isdir(source):
        fetch(source, map(glob.escape, Manifest.read(manifest).file_sizes), hub, shows_progress=True)
    return SplitReader(manifest)


def base_of_adapter(source: str, hub: HubOptions) -> str | None:
    """The checkpoint on top of which `from_pretrained` loads the source's adapter. None if it has no adapter."""
    config_file = locate(source, ADAPTER_CONFIG_NAME, hub)
    if config_file is None:
        return None
    if os.path.isdir(source) and locate(source, CONFIG_NAME, hub):
        return source
    base = json.loads(Path(config_file).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{source} is an adapter that names no base. Load the base, then call oslo.load_peft_model.")
    return base


def load_tokenizer(source: str, hub: HubOptions) -> PreTrainedTokenizerBase:
    """No code of the source's own is run."""
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **_with_tokenizer_fetched(source, hub))


def read_tokenizer(source: str, hub: HubOptions) -> PreTrainedTokenizerBase | None:
    """As `load_tokenizer`, but None if the source has none that loads. A failed download still raises."""
    hub = _with_tokenizer_fetched(source, hub)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub)
    except (OSError, ValueError, TypeError):
        return None
    # From a config alone, transformers makes one with no words.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _with_tokenizer_fetched(source: str, hub: HubOptions) -> HubOptions:
    """The options with which transformers then finds its files in the cache, and so cannot pass over one."""
    hub = without(pinned(source, hub), "force_download")
    if not os.path.exists(source):
        fetch(source, (*TOKENIZER_FILES, CONFIG_NAME), hub)
    return hub
