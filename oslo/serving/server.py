"""The server's life: bind, share the machine out among the replicas, load, answer, drain."""

import os
import socket
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
import uvicorn

from oslo.inference import generation_settings
from oslo.inference.cache_size import CacheLimits, size_cache
from oslo.inference.remote import RemoteEngine, share_memory
from oslo.modeling import hosted
from oslo.serving.app import Api, api_key_of
from oslo.serving.config import DeployConfig
from oslo.serving.dispatcher import Dispatcher
from oslo.serving.guards import is_loopback
from oslo.serving.served import Served
from oslo.workers.group import Group, interpreters, packed
from oslo.workers.signals import on_sigterm


class Server:
    """A port in use or a wrong config shows at once, before the weights are downloaded or loaded."""

    def __init__(self, config: DeployConfig) -> None:
        self._served = Served(config)
        self._limits = CacheLimits(
            config.max_batch_size, config.max_context, config.max_cache_tokens, self._served.is_encoder_decoder
        )
        size_cache(self._limits, self._served.context, affordable=None)  # refuses limits that disagree
        self._socket = _bound(config.host, config.port)
        try:
            load, ranks = self._served.loading_call()
            variables = _environments(config, ranks)
        except BaseException:
            self._socket.close()
            raise
        self._sharers = _workers_per_device(variables, ranks)
        groups = [Group(ranks, interpreters(own)) for own in variables]
        self._engines = [RemoteEngine(group, load, self._served.setup, config.max_batch_size) for group in groups]
        self.dispatcher = Dispatcher(self._engines, config.max_batch_size, config.max_queue)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}{config.endpoint_prefix}/v1"
        if not is_loopback(host) and not api_key_of(config):
            warnings.warn(f"Anyone who can reach {host} can use this model. Set OSLO_API_KEY.", stacklevel=1)
        app = Api(config, self._served, self.dispatcher).app()
        options: dict[str, Any] = {"timeout_graceful_shutdown": config.drain_seconds, "timeout_keep_alive": 75}
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", **options))

    def load(self) -> None:
        served = self._served
        dtype, generation_configs = self.dispatcher.load()
        if served.generates:
            for generation_config in generation_configs.values():
                generation_settings.check(generation_config, served.vocabulary)
            served.generation_configs = generation_configs
            served.context = share_memory(self._engines, self._limits, served.context, self._sharers)
        else:
            served.pads_embeddings = self._engines[0].ignores_padding(dtype, served.context)
        print(self._engines[0].group.run(packed(lambda: hosted.model().summary()))[0], flush=True)
        self.dispatcher.start()
        self._socket.listen(2048)

    def run(self) -> None:
        with on_sigterm():  # uvicorn drains, and then raises the signal again
            print(f"Serving {self._served.name} ({', '.join(sorted(self._served.routes))}) at {self.url}", flush=True)
            self._uvicorn.run([self._socket])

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
        server.load()
        server.run()
    finally:
        server.close()


def _environments(config: DeployConfig, ranks: int) -> list[dict[str, str]]:
    """The variables for each replica's workers."""
    workers = ranks * config.replicas
    gpus = torch.cuda.device_count()
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // workers)))}
    if "cpu" in (config.devices or ()) or not (config.devices or gpus):
        return [threads | {"CUDA_VISIBLE_DEVICES": ""}] * config.replicas

    chosen = list(map(int, config.devices)) if config.devices else list(range(workers))
    if len(chosen) != workers or max(chosen) >= gpus:
        raise ValueError(
            f"{config.replicas} x {ranks} workers need a GPU each, and would take {chosen} of the {gpus} here. "
            "Change the sizes or devices; devices=cpu runs without GPUs."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index].strip() if visible else str(index) for index in chosen]
    shares = [names[start : start + ranks] for start in range(0, workers, ranks)]
    if any(len({*share}) < ranks for share in shares):
        raise ValueError("The workers of one replica need different GPUs. Only replicas can share one.")
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def _workers_per_device(variables: list[dict[str, str]], ranks: int) -> int:
    """The most workers that share one device's memory. Takes the result of `_environments`."""
    gpus = Counter(name for one in variables for name in one["CUDA_VISIBLE_DEVICES"].split(",") if name)
    return max(gpus.values(), default=len(variables) * ranks)
