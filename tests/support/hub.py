"""A Hub on loopback that answers as huggingface.co does: its headers, error codes, redirects, revisions and gates."""

import hashlib
import json
import os
import re
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub
import transformers
from huggingface_hub import constants

TOKEN = "hf_may_read_the_gated_ones"
_NAME = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "info": rf"/api/models/{_NAME}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{_NAME}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?",
    "content": rf"/api/resolve-cache/models/{_NAME}/(?P<revision>[^/]+)/(?P<path>.+)",
    "resolve": rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}


@dataclass
class _Repository:
    is_gated: bool
    commits: dict = field(default_factory=dict)  # each has its files' contents by path
    refs: dict = field(default_factory=dict)


def _is_large(path):
    """Whether it is kept in LFS, and served by the CDN."""
    return path.endswith((".safetensors", ".bin"))


def _git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _error(status, code, message, **headers):
    return (
        status,
        {"X-Error-Code": code, "X-Error-Message": message, **headers},
        json.dumps({"error": message}).encode(),
    )


class Hub:
    """
    Attributes:
        downloads: how often the content of each (repository, path) has been sent.
        failing: for a path, the HTTP status with which any request for it fails.
        seconds_per_file: what the CDN takes to send one.
        is_mirror: whether a missing file gets a bare 404, as from a caching mirror.
        strange_requests: those that no loader has a reason to make.
    """

    def __init__(self):
        self._repositories = {}
        self._servers = [self._serve(self._answer), self._serve(self._answer_as_cdn)]
        self.endpoint, self._cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        self.reset()

    def reset(self):
        self.downloads = Counter()
        self.requests = 0
        self.failing = {}
        self.seconds_per_file = 0
        self.is_mirror = False
        self.strange_requests = []

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, name, folder, branch="main", is_gated=False):
        """Makes the folder's files the branch's next commit, and returns that."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr([(path, _git_id(content)) for path, content in files.items()]).encode()).hexdigest()
        repository = self._repositories.setdefault(name, _Repository(is_gated))
        repository.commits[commit] = files
        repository.refs[branch] = commit
        return commit

    def _answer(self, method, url, token):
        self.requests += 1
        if url == "/api/agent-harnesses":  # which huggingface_hub asks for its User-Agent
            return 200, {}, b"{}"
        if "kernels-community" in url:  # where bitsandbytes looks for a kernel when it is imported
            return 404, {}, b""
        matches = ((route, re.fullmatch(pattern, url)) for route, pattern in _ROUTES.items())
        route, found = next(((route, found) for route, found in matches if found), (None, None))
        if route is None or method not in ("GET", "HEAD"):
            self.strange_requests.append((method, url))
            return 404, {}, b""
        name, revision = found["name"], unquote(found["revision"] or "main")
        repository = self._repositories.get(name)
        if repository is None and token is None:
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        if repository is None:
            return _error(404, "RepoNotFound", "Repository not found")
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return _error(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = repository.commits[commit]
        if route == "info":
            siblings = [{"rfilename": path} for path in files]
            fields = {"id": name, "sha": commit, "gated": repository.is_gated and "manual", "siblings": siblings}
            return 200, {}, json.dumps(fields).encode()
        if route == "tree":
            folder = f"{unquote(found['path'])}/" if found["path"] else ""
            entries = [_tree_entry(path, content) for path, content in files.items() if path.startswith(folder)]
            if folder and not entries:
                return _error(404, "EntryNotFound", f"{folder} does not exist on {revision}")
            return 200, {}, json.dumps(entries).encode()
        if repository.is_gated and token != TOKEN:
            return _error(403 if token else 401, "GatedRepo", f"Access to model {name} is restricted.")
        return self._file(method, route, name, commit, unquote(found["path"]))

    def _file(self, method, route, name, commit, path):
        content = self._repositories[name].commits[commit].get(path)
        if path in self.failing:
            return self.failing[path], {}, b""
        if content is None and self.is_mirror:
            return 404, {}, b""
        if content is None:
            return _error(404, "EntryNotFound", "Entry not found", **{"X-Repo-Commit": commit})
        etag = f'"{hashlib.sha256(content).hexdigest() if _is_large(path) else _git_id(content)}"'
        place = f"{name}/{commit}/{quote(path)}"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag}
        if _is_large(path):
            return 302, headers | {"X-Linked-Size": len(content), "Location": f"{self._cdn}/{place}"}, b""
        if route == "resolve":
            return 307, headers | {"Location": f"/api/resolve-cache/models/{place}"}, b""
        self.downloads[name, path] += method == "GET"
        return 200, {"X-Repo-Commit": commit, "ETag": etag}, content

    def _answer_as_cdn(self, method, url, token):
        owner, model, commit, path = unquote(url).lstrip("/").split("/", 3)
        if token is not None:  # a signed address takes none
            self.strange_requests.append((method, url))
        time.sleep(self.seconds_per_file)
        self.downloads[f"{owner}/{model}", path] += method == "GET"
        return 200, {}, self._repositories[f"{owner}/{model}"].commits[commit][path]

    @staticmethod
    def _serve(answer):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
                status, headers, body = answer(self.command, urlsplit(self.path).path, token)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = respond

            def log_message(self, *args):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server


def _tree_entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _git_id(content)}
    if _is_large(path):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry


@dataclass(frozen=True)
class Client:
    """A machine's settings for a Hub. It can be sent to a rank."""

    endpoint: str
    home: Path
    is_offline: bool = False

    @property
    def environment(self):
        """For a new process."""
        settings = {"HF_ENDPOINT": self.endpoint, "HF_HOME": str(self.home), "HF_HUB_CACHE": str(self.home / "hub")}
        inherited = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
        return inherited | settings | {"HF_HUB_OFFLINE": str(int(self.is_offline))}

    @contextmanager
    def in_use(self):
        """For this process, whose libraries have read the environment already. They retry without a pause."""
        settings = {
            "ENDPOINT": self.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_OFFLINE": self.is_offline,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        with ExitStack() as stack:
            for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
                stack.enter_context(mock.patch.object(api, "endpoint", self.endpoint))
            stack.enter_context(mock.patch.multiple(constants, **settings))
            stack.enter_context(mock.patch("huggingface_hub.utils._http.time", clock))
            yield

    def call(self, function, *args, **kwargs):
        with self.in_use():
            return function(*args, **kwargs)
