"""Single files of a folder or a hub repository. huggingface_hub downloads and caches them.

transformers takes a request that fails for a file that is absent, and loads what is left. Here it is an error.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import (
    ResolvedRevision,
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import tqdm
from transformers.utils.hub import resolve_revision

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

HubOptions = dict[str, Any]  # values for some of HUB_OPTIONS


class OneBar(tqdm):
    """Of the bars that huggingface_hub opens for a download, shows the one that counts the bytes written."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("unit") != "B" or str(kwargs.get("name")).endswith(".transfer"):
            kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def hub_options_in(arguments: Mapping[str, Any]) -> HubOptions:
    return _only(arguments, *HUB_OPTIONS)


def without(hub: HubOptions, *names: str) -> HubOptions:
    return {name: value for name, value in hub.items() if name not in names}


def pinned(source: str, hub: HubOptions) -> HubOptions:
    """The options with their revision fixed to its present commit, so that all files come from that one."""
    if os.path.exists(source):
        return hub
    options = _only(hub, "cache_dir", "local_files_only", "token")
    return hub | {"revision": resolve_revision(source, hub.get("revision"), **options)}


def commit_of(hub: HubOptions) -> str | None:
    """The commit that `pinned` has found, if it has."""
    revision = hub.get("revision")
    return revision.resolved if isinstance(revision, ResolvedRevision) else None


def asked_revision(hub: HubOptions) -> str | None:
    """The revision that the user named, whether or not it has been pinned since."""
    revision = hub.get("revision")
    return revision.initial if isinstance(revision, ResolvedRevision) else revision


def locate(source: str, name: str, hub: HubOptions) -> str | None:
    """The local path of one of the source's files, which is downloaded if need be. None if there is no such file."""
    path = str(PurePosixPath(hub.get("subfolder") or "", name))
    if os.path.exists(source):
        return os.path.join(source, path) if os.path.isfile(os.path.join(source, path)) else None
    with downloading(source, path):
        commit = commit_of(hub)
        if commit and not hub.get("force_download") and _is_in_cached_listing(source, path, hub) is False:
            return None
        bar = OneBar if name.endswith((".safetensors", ".bin")) else _NoBar
        try:
            return hf_hub_download(source, path, tqdm_class=bar, **_for_downloads(hub))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if _is_absent(source, path, hub, error):
                return None
            raise


def fetch(source: str, patterns: Iterable[str], hub: HubOptions, shows_progress: bool = False) -> Path:
    """A local folder that has those of the source's files which match. It stands for the root, not the subfolder."""
    if os.path.isdir(source):
        return Path(source)
    subfolder = hub.get("subfolder") or ""
    paths = [str(PurePosixPath(subfolder, pattern)) for pattern in patterns]
    bar = OneBar if shows_progress else _NoBar
    with downloading(source, "its files"):
        try:
            return Path(snapshot_download(source, allow_patterns=paths, tqdm_class=bar, **_for_downloads(hub)))
        except IncompleteSnapshotError as error:
            if not _is_offline(hub):
                raise
            return Path(error.snapshot_path)  # patterns also match files that no loader needs, and none has fetched


@contextmanager
def downloading(source: str, what: str) -> Iterator[None]:
    """Any failure becomes an OSError. For a mistyped folder, the Hub's speaks only of repositories and connections."""
    try:
        yield
    except Exception as error:  # those of the HTTP client have no common base with huggingface_hub's
        causes: list[BaseException] = [error]
        while causes[-1].__cause__ and not isinstance(causes[-1], HfHubHTTPError):
            causes.append(causes[-1].__cause__)
        reasons = " ".join(map(str, causes))
        raise OSError(f"{source} is not a folder here, and {what} could not be read from the hub. {reasons}") from error


def _is_absent(source: str, path: str, hub: HubOptions, error: LocalEntryNotFoundError) -> bool:
    """For a file that is not in the cache, and of which the Hub has not said that it is absent."""
    cause = error.__cause__
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
        return True  # a mirror, which sends no error code
    is_listed = _is_in_cached_listing(source, path, hub)
    if is_listed is not None:
        return not is_listed
    # Offline, the cache stands for a repository of which it has anything.
    return _is_offline(hub) and commit_of(pinned(source, hub)) is not None


def _is_in_cached_listing(source: str, path: str, hub: HubOptions) -> bool | None:
    """Whether the revision has the file, from what the cache has noted of it. None if it has noted nothing."""
    where = {"cache_dir": hub.get("cache_dir"), "revision": commit_of(hub) or hub.get("revision")}
    if (cached := try_to_load_from_cache(source, path, **where)) is not None:
        return isinstance(cached, str)
    try:
        return any(file.path == path for file in get_cached_repo_tree(source, **where))
    except CachedRepoTreeNotFoundError:
        return None


def _is_offline(hub: HubOptions) -> bool:
    return bool(hub.get("local_files_only")) or is_offline_mode()


def _for_downloads(hub: HubOptions) -> dict[str, Any]:
    return _only(hub, "cache_dir", "force_download", "revision", "token") | {"local_files_only": _is_offline(hub)}


def _only(hub: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: hub[name] for name in names if name in hub}
