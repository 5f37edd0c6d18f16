"""The figures at /metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from oslo.serving.scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        registry, replicas = CollectorRegistry(), scheduler.replicas
        self.registry = registry
        self.requests = Counter("oslo_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self.tokens = Counter("oslo_tokens", "Tokens of requests that have ended", ["kind"], registry=registry)
        self.seconds = Histogram(
            "oslo_request_seconds", "Until the end", ["route"], registry=registry, buckets=_SECONDS
        )
        self.first_token = Histogram(
            "oslo_first_token_seconds", "Until the first text", registry=registry, buckets=_SECONDS
        )
        gauges = {
            ("oslo_waiting", "Answers in the queue"): lambda: len(scheduler.waiting),
            ("oslo_running", "Answers under way"): lambda: sum(len(one.active) for one in replicas),
            ("oslo_replicas_ready", "Replicas that can answer"): lambda: sum(one.is_ready for one in replicas),
            ("oslo_worker_restarts", "Since the server began"): lambda: sum(one.group.starts - 1 for one in replicas),
        }
        for (name, meaning), read in gauges.items():
            Gauge(name, meaning, registry=registry).set_function(read)
