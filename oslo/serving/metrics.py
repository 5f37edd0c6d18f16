"""The figures at /metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from oslo.serving.dispatcher import Dispatcher, Replica

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("oslo_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self.tokens = Counter("oslo_tokens", "Tokens of requests that have ended", ["kind"], registry=registry)
        self.seconds = Histogram(
            "oslo_request_seconds", "Until the end", ["route"], registry=registry, buckets=_SECONDS
        )
        self.first_token = Histogram(
            "oslo_first_token_seconds", "Until the first text", registry=registry, buckets=_SECONDS
        )

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, registry=registry).set_function(read)

        def total(name: str, meaning: str, read: Callable[[Replica], float]) -> None:
            gauge(name, meaning, lambda: sum(map(read, dispatcher.replicas)))

        gauge("oslo_waiting", "Answers that wait for a place", lambda: dispatcher.waiting)
        gauge("oslo_running", "Answers under way", lambda: dispatcher.running)
        total("oslo_replicas_ready", "Replicas that can answer", lambda one: one.is_ready)
        total("oslo_worker_restarts", "Since the server began", lambda one: one.group.starts - 1)
        total("oslo_cache_tokens", "That the caches can hold", lambda one: one.scheduler.total_tokens)
        total("oslo_cache_free_tokens", "That no answer holds", lambda one: one.scheduler.free_tokens)
        total("oslo_reused_tokens", "Found in a cache, and so not read", lambda one: one.scheduler.reused_tokens)
        total("oslo_preemptions", "Answers that have made way for others", lambda one: one.scheduler.preemptions)
