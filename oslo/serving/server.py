"""The server's life: bind, load, answer, drain."""

import socket
import warnings
from typing import Any

import numpy as np
import torch
import transformers
import uvicorn

from oslo.serving import worker
from oslo.serving.app import Api, api_key_of
from oslo.serving.config import DeployConfig
from oslo.serving.devices import environments, workers_per_device
from oslo.serving.dispatcher import Dispatcher
from oslo.serving.guards import is_loopback
from oslo.serving.memory import size_cache
from oslo.serving.served import Served
from oslo.workers.group import Group, packed
from oslo.workers.signals import on_sigterm


class Server:
    """A port in use or a wrong config shows at once, before the weights are downloaded or loaded."""

    def __init__(self, config: DeployConfig) -> None:
        self._config = config
        self._served = Served(config)
        self._sides = 2 if self._served.is_encoder_decoder else 1
        size_cache(config, self._served.context, self._sides, affordable=None)  # refuses limits that disagree
        self._socket = _bound(config.host, config.port)
        try:
            setup, self._ranks = self._served.workers_setup()
            self._environments = environments(config, self._ranks)
        except BaseException:
            self._socket.close()
            raise
        groups = [Group(self._ranks, variables) for variables in self._environments]
        for group in groups:
            group.setup += setup
        self.dispatcher = Dispatcher(groups, config.max_batch_size, config.max_queue)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}{config.endpoint_prefix}/v1"
        if not is_loopback(host) and not api_key_of(config):
            warnings.warn(f"Anyone who can reach {host} can use this model. Set OSLO_API_KEY.", stacklevel=1)
        app = Api(config, self._served, self.dispatcher).app()
        options: dict[str, Any] = {"timeout_graceful_shutdown": config.drain_seconds, "timeout_keep_alive": 75}
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", **options))

    def load(self) -> None:
        facts, generation_configs = self.dispatcher.load()
        if self._served.generates:
            self._served.generation_config = generation_configs.pop(None)
            self._served.adapter_generation_configs = generation_configs
            self._make_caches()
        else:
            self._served.pads_embeddings = self._ignores_padding(facts["dtype"])
        self.dispatcher.start()
        self._socket.listen(2048)

    def _make_caches(self) -> None:
        """All of one size, which a restart keeps, so that any replica can take any request."""
        served, replicas = self._served, self.dispatcher.replicas
        measure = packed(worker.affordable_tokens, workers_per_device(self._environments, self._ranks))
        limits = [tokens for replica in replicas for tokens in replica.group.run(measure) if tokens is not None]
        blocks, served.context = size_cache(self._config, served.context, self._sides, min(limits, default=None))
        allocate = packed(worker.allocate, blocks, served.context)
        for replica in replicas:
            replica.set_capacity(replica.group.run(allocate)[0])
            replica.group.setup.append(allocate)

    def _ignores_padding(self, dtype: torch.dtype) -> bool:
        """Whether a text has the same embedding beside a longer one. An encoder that convolves or has no mask fails."""
        short = [3, 4, 5, 6, 7, 8, 9, 10][: self._served.context]
        long = (short * 8)[: self._served.context]

        def embedded(*rows: list[int]) -> np.ndarray:
            results = self.dispatcher.replicas[0].group.run(packed(worker.embed, worker.Embedding(rows, "mean", None)))
            return next(result for result in results if result is not None)[0]

        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        return bool(np.linalg.norm(embedded(short) - embedded(short, long)) <= tolerance)

    def run(self) -> None:
        with on_sigterm():  # uvicorn drains, and then raises the signal again
            print(f"Serving {self._served.name} ({', '.join(sorted(self._served.routes))}) at {self.url}", flush=True)
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def close(self) -> None:
        self.dispatcher.close()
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
