"""The state that all requests of one app share."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyio import CapacityLimiter

from llama_cffi.errors import ArgumentError
from llama_cffi.server.catalog import ModelCatalog
from llama_cffi.server.errors import ApiError
from llama_cffi.server.metrics import ServerMetrics
from llama_cffi.server.registry import ModelRegistry
from llama_cffi.server.settings import Settings

# For blocking work. More threads would only contend for the GIL, and each has a malloc arena.
_WORKER_THREAD_COUNT = 6


class ServerState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalog = ModelCatalog(settings)
        self.registry = registry = ModelRegistry(settings, self.catalog)
        self.admitted_count = 0
        self.thread_limiter = CapacityLimiter(_WORKER_THREAD_COUNT)
        self.metrics = ServerMetrics()
        self.metrics.admitted_sequences.set_function(lambda: self.admitted_count)
        self.metrics.loaded_models.set_function(lambda: len(registry.loaded_models))
        self.metrics.loaded_bytes.set_function(
            lambda: sum(entry.get_memory_usage().total() for entry in registry.loaded_models)
        )

    @contextmanager
    def admit_sequences(self, sequence_count: int) -> Iterator[None]:
        """Reserve queue capacity for `sequence_count` sequences during the block."""
        limit = self.settings.max_requests
        if sequence_count > limit:
            raise ArgumentError(f"{sequence_count} completions exceed max_requests={limit}")
        if self.admitted_count + sequence_count > limit:
            raise ApiError(
                429, "overloaded", f"the queue is full (max_requests={limit}); retry later"
            )
        self.admitted_count += sequence_count
        try:
            yield
        finally:
            self.admitted_count -= sequence_count
