"""Prometheus metrics. Each app has its own registry, and no label contains request text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from llama_cffi.results import Timings, Usage

_TOKEN_KINDS = (
    *("prompt", "cached", "host_cached", "disk_cached", "recomputed"),
    *("completion", "drafted", "accepted"),
)
_LATENCY_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.request_count = self._create_counter(
            "requests", "Finished requests. 499 means a client disconnect.", "route", "status"
        )
        self.request_seconds = self._create_histogram(
            "request_seconds", "Request duration.", "route"
        )
        self.admitted_sequences = self._create_gauge("admitted", "Running or queued sequences.")
        self.loaded_models = self._create_gauge("loaded_models", "Models in memory.")
        self.loaded_bytes = self._create_gauge("loaded_bytes", "Memory of the loaded models.")
        self._token_count = self._create_counter(
            "tokens", "Tokens of finished generations.", "model", "kind"
        )
        self._queue_seconds = self._create_histogram(
            "queue_seconds", "Time until first scheduled.", "model"
        )
        self._first_token_seconds = self._create_histogram(
            "first_token_seconds", "Time to first token.", "model"
        )

    def record_generation(self, model: str, usage: Usage, timings: Timings) -> None:
        for kind in _TOKEN_KINDS:
            self._token_count.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))
        self._queue_seconds.labels(model).observe(timings.queued)
        self._first_token_seconds.labels(model).observe(timings.queued + timings.prompt)

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, "llama_cffi", registry=self.registry)

    def _create_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, (), "llama_cffi", registry=self.registry)

    def _create_histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            name,
            description,
            labels,
            "llama_cffi",
            registry=self.registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
