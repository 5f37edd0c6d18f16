"""The server's life: bind, load, answer, drain."""

import socket
import warnings
from typing import Any

import transformers
import uvicorn

from oslo.serving.app import Api, api_key_of
from oslo.serving.config import DeployConfig
from oslo.serving.devices import environments
from oslo.serving.guards import is_loopback
from oslo.serving.scheduler import Scheduler
from oslo.serving.served import Served
from oslo.workers.group import Group
from oslo.workers.signals import on_sigterm


class Server:
    """Made before anything slow happens, so that a port in use or a wrong config shows at once."""

    def __init__(self, config: DeployConfig) -> None:
        self._config, self._served = config, Served(config)
        groups = [Group(self._served.ranks, variables) for variables in environments(config, self._served.ranks)]
        for group in groups:
            group.setup += self._served.setup
        self.scheduler = Scheduler(groups, config.max_batch_size, config.max_queue)
        self._socket = _bound(config.host, config.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}{config.endpoint_prefix}/v1"
        if not is_loopback(host) and not api_key_of(config):
            warnings.warn(f"Anyone who can reach {host} can use this model. Set OSLO_API_KEY.", stacklevel=1)
        app = Api(config, self._served, self.scheduler).app()
        options: dict[str, Any] = {"timeout_graceful_shutdown": config.drain_seconds, "timeout_keep_alive": 75}
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", **options))

    def load(self) -> None:
        self._served.generation_config = self.scheduler.start()["generation_config"]
        self._socket.listen(2048)

    def run(self) -> None:
        with on_sigterm():  # uvicorn drains, and then raises the signal again
            print(f"Serving {self._served.name} ({', '.join(sorted(self._served.routes))}) at {self.url}", flush=True)
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def close(self) -> None:
        self.scheduler.close()
        self._socket.close()


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    return bound


def run(config: DeployConfig) -> None:
    transformers.logging.disable_progress_bar()
    server = Server(config)
    try:
        print(f"Loading {config.model}...", flush=True)
        server.load()
        server.run()
    finally:
        server.close()
