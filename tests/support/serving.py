"""A server of the tests' own, on a free loopback port."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil

from oslo.serving.server import Server


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, pids))


@contextmanager
def running(config):
    server = Server(config)
    server.load()
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        pids = [pid for replica in server.dispatcher.replicas for pid in replica.group.pids]
        server._uvicorn.should_exit = True
        thread.join()
        server.close()
    assert have_ended(pids)


def send(url, path, body=None, headers=None):
    """Returns the connection, with the request sent. `path` is relative to the URL's unless it starts with a slash."""
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1"
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=200)
    content = json.dumps(body) if isinstance(body, dict) else body
    path = path if path.startswith("/") else f"{parts.path}/{path}"
    connection.request("GET" if body is None else "POST", path, content, headers or {})
    return connection


def call(url, path, body=None, headers=None):
    """The status, and the body as JSON if it is."""
    connection = send(url, path, body, headers)
    try:
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    return response.status, json.loads(text) if response.headers["content-type"] == "application/json" else text
